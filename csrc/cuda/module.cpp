// Binds the functions of api.h as the Python module appliance.ops._cuda.
#include <nanobind/nanobind.h>

#include "api.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace appliance;

template <class T>
struct nb::detail::type_caster<Pointer<T>> {
  NB_TYPE_CASTER(Pointer<T>, const_name("int"))

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<uintptr_t> address;
    if (!address.from_python(source, flags, cleanup)) return false;
    value.raw = reinterpret_cast<T*>(address.value);
    return true;
  }
};

// The emulator adds its own controls.
void extend_module(nb::module_& module);

NB_MODULE(_cuda, m) {
  nb::set_leak_warnings(false);  // A process may end with its weights still loaded.
  using Ints = Pointer<const int>;
  using Floats = Pointer<const float>;
  using Bytes = Pointer<char>;

  m.attr("WORKSPACE_BYTES_PER_MULTIPROCESSOR") = kWorkspaceBytesPerMultiprocessor;
  m.attr("COUNTERS_PER_MULTIPROCESSOR") = kCountersPerMultiprocessor;

  nb::enum_<Type>(m, "Type")
      .value("bfloat16", Type::kBfloat16)
      .value("float16", Type::kFloat16)
      .value("float32", Type::kFloat32)
      .value("int32", Type::kInt32);
  nb::enum_<Format>(m, "Format")
      .value("dense", Format::kDense)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4)
      .value("fp8", Format::kFp8)
      .value("fp4", Format::kFp4);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("sigmoid", Activation::kSigmoid)
      .value("relu", Activation::kRelu)
      .value("relu2", Activation::kRelu2)
      .value("clamped_swiglu", Activation::kClampedSwiglu);
  nb::enum_<Product>(m, "Product")
      .value("tiled", Product::kTiled)
      .value("streamed", Product::kStreamed);

  nb::class_<Context>(m, "Context")
      .def(nb::init<uintptr_t, int, Bytes, size_t, Pointer<int>>(), "stream"_a, "multiprocessors"_a,
           "workspace"_a, "workspace_bytes"_a, "counters"_a);
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<Bytes, Type, int, int, int64_t>(), "data"_a, "dtype"_a, "rows"_a, "width"_a,
           "stride_bytes"_a);
  nb::class_<Norm>(m, "Norm").def(nb::init<Floats, float>(), "weight"_a, "eps"_a);
  nb::class_<Batch>(m, "Batch")
      .def(nb::init<int, Ints, Ints, Ints, Ints, Ints, Ints, Ints, Ints>(), "sequences"_a, "rows"_a,
           "offsets"_a, "lengths"_a, "token_rows"_a, "positions"_a, "drafted"_a, "rope_rows"_a,
           "visible_ends"_a);
  nb::class_<Cache>(m, "Cache")
      .def(nb::init<Bytes, int64_t, Matrix>(), "blocks"_a, "block_stride_bytes"_a, "table"_a);
  nb::class_<Attention>(m, "Attention")
      .def(nb::init<int, int, int, float, int, bool, float, float, Floats>(), "heads"_a,
           "kv_heads"_a, "head_size"_a, "scale"_a, "window"_a, "is_fp8"_a, "least_key_scale"_a,
           "least_value_scale"_a, "sinks"_a);
  nb::class_<ChunkTiles>(m, "ChunkTiles")
      .def(nb::init<int, int, int, int, int>(), "fewest_tokens"_a, "rows"_a, "keys"_a, "slices"_a,
           "resident"_a);
  nb::class_<ChunkPlan>(m, "ChunkPlan")
      .def_ro("item_count", &ChunkPlan::item_count)
      .def_ro("items", &ChunkPlan::items)
      .def_ro("partial_outputs", &ChunkPlan::partial_outputs)
      .def_ro("partial_log_sums", &ChunkPlan::partial_log_sums);
  nb::class_<Weights>(m, "Weights")
      .def(nb::init<Format, bool, int, int, int, Pointer<const char>, Pointer<const char>, Floats,
                    Floats>(),
           "form"_a, "by_rows"_a, "outputs"_a, "inputs"_a, "groups"_a, "codes"_a, "scales"_a,
           "output_scales"_a, "bias"_a);
  nb::class_<Rounded>(m, "Rounded")
      .def(nb::init<Bytes, Pointer<float>, int>(), "codes"_a, "scales"_a, "groups"_a);
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<Weights, Weights, int, int, Activation, bool, Floats, Floats>(), "gate_up"_a,
           "down"_a, "count"_a, "chosen"_a, "activation"_a, "normalize"_a, "scales"_a,
           "choice_bias"_a);
  nb::class_<RoutedExperts>(m, "RoutedExperts")
      .def_ro("inner", &RoutedExperts::inner)
      .def_ro("tiles", &RoutedExperts::tiles)
      .def_ro("order", &RoutedExperts::order)
      .def_ro("tile_count", &RoutedExperts::tile_count);
  nb::class_<DeltaNet>(m, "DeltaNet")
      .def(nb::init<int, int, int, int, Matrix, Floats, Floats, Norm>(), "key_heads"_a,
           "value_heads"_a, "key_size"_a, "value_size"_a, "taps"_a, "decay"_a, "decay_bias"_a,
           "norm"_a);
  nb::class_<Mamba>(m, "Mamba")
      .def(nb::init<int, int, int, int, Matrix, Floats, Floats, Floats, Floats, Norm>(), "heads"_a,
           "groups"_a, "head_size"_a, "state_size"_a, "taps"_a, "taps_bias"_a, "decay"_a,
           "step_bias"_a, "skip"_a, "norm"_a);
  nb::class_<Draws>(m, "Draws")
      .def(nb::init<Ints, Ints, Ints, Matrix, Matrix, Matrix>(), "rows"_a, "positions"_a,
           "mask_rows"_a, "masks"_a, "results"_a, "scratch"_a);
  nb::class_<Cubin>(m, "Cubin");

  m.def(
      "load_cubin",
      [](nb::bytes image, const char* name, int warps, int shared_bytes) {
        return load_cubin(image.c_str(), name, warps, shared_bytes);
      },
      "image"_a, "name"_a, "warps"_a, "shared_bytes"_a);
  m.def(
      "launch_cubin",
      [](const Context& context, const Cubin& cubin, unsigned x, unsigned y, unsigned z,
         nb::bytes arguments) {
        launch_cubin(context, cubin, x, y, z, arguments.c_str(), arguments.size());
      },
      "context"_a, "cubin"_a, "x"_a, "y"_a, "z"_a, "arguments"_a);

  m.def("use_device", use_device, "index"_a);
  m.def("forbid_dependent_launch", forbid_dependent_launch);
  m.def("pin", pin, "host"_a, "size_bytes"_a, nb::call_guard<nb::gil_scoped_release>());
  m.def("unpin", unpin, "host"_a);
  m.def("copy", copy, "stream"_a, "target"_a, "source"_a, "size_bytes"_a);
  m.def("copy_words", copy_words, "stream"_a, "target"_a, "source"_a, "size_bytes"_a);

  m.def("add_norm", add_norm, "context"_a, "out"_a, "residual"_a, "delta"_a, "norm"_a,
        "delta_norm"_a, "scale"_a, "rounded"_a);
  m.def("round_to_fp8", round_to_fp8, "context"_a, "rounded"_a, "x"_a, "activation"_a);
  m.def("gate", gate, "context"_a, "out"_a, "x"_a, "gates"_a, "activation"_a);
  m.def("gate_interleaved", gate_interleaved, "context"_a, "out"_a, "x"_a, "activation"_a);
  m.def("soft_cap", soft_cap, "context"_a, "logits"_a, "cap"_a);
  m.def("take", take, "context"_a, "out"_a, "x"_a, "index"_a);
  m.def("put_rows", put_rows, "context"_a, "target"_a, "index"_a, "x"_a);
  m.def("take_columns", take_columns, "context"_a, "out"_a, "x"_a, "index"_a);
  m.def("put", put, "context"_a, "target"_a, "index"_a, "values"_a, "count"_a);
  m.def("add_at", add_at, "context"_a, "words"_a, "table"_a, "index"_a, "count"_a);
  m.def("rope_store", rope_store, "context"_a, "qkv"_a, "layer"_a, "rope"_a, "query_scales"_a,
        "q_norm"_a, "k_norm"_a, "v_norm"_a, "stores"_a, "cache"_a, "batch"_a);
  m.def("gather", gather, "context"_a, "keys"_a, "values"_a, "query_offsets"_a, "key_offsets"_a,
        "layer"_a, "cache"_a, "batch"_a, "first_sequence"_a, "first_head"_a, "most_keys"_a);
  m.def("attend", attend, "context"_a, "out"_a, "qkv"_a, "layer"_a, "cache"_a, "batch"_a,
        "tokens"_a, "tiles"_a);
  m.def("plan_chunks", plan_chunks, "context"_a, "layer"_a, "cache"_a, "batch"_a, "tokens"_a,
        "tiles"_a);
  m.def("embed", embed, "context"_a, "out"_a, "table"_a, "dtype"_a, "history"_a, "batch"_a,
        "scale"_a);
  m.def("rescore", rescore, "context"_a, "logits"_a, "x"_a, "head"_a, "classes"_a);
  m.def("dequantize", dequantize, "context"_a, "out"_a, "weights"_a, "first_output"_a);
  m.def("linear", linear, "context"_a, "out"_a, "x"_a, "weights"_a, "activation"_a, "product"_a);
  m.def("experts_scratch_bytes", experts_scratch_bytes, "layer"_a, "tokens"_a);
  m.def("mix_experts", mix_experts, "context"_a, "out"_a, "x"_a, "scores"_a, "layer"_a, "shared"_a,
        "batch"_a, "scratch"_a, "scratch_bytes"_a, "product"_a);
  m.def("route_experts", route_experts, "context"_a, "scores"_a, "layer"_a, "batch"_a, "scratch"_a,
        "scratch_bytes"_a, "tile_tokens"_a);
  m.def("sum_experts", sum_experts, "context"_a, "out"_a, "scores"_a, "layer"_a, "shared"_a,
        "batch"_a, "scratch"_a, "scratch_bytes"_a);
  m.def("delta_net_scratch_bytes", delta_net_scratch_bytes, "layer"_a, "tokens"_a);
  m.def("delta_net", delta_net, "context"_a, "out"_a, "x"_a, "gates"_a, "layer"_a, "cache"_a,
        "batch"_a, "scratch"_a, "scratch_bytes"_a, "chunk_tokens"_a);
  m.def("delta_net_keep", delta_net_keep, "context"_a, "x"_a, "gates"_a, "layer"_a, "cache"_a,
        "batch"_a, "kept"_a, "scratch"_a, "scratch_bytes"_a);
  m.def("mamba_scratch_bytes", mamba_scratch_bytes, "layer"_a, "tokens"_a);
  m.def("mamba", mamba, "context"_a, "out"_a, "x"_a, "gates"_a, "layer"_a, "cache"_a, "batch"_a,
        "scratch"_a, "scratch_bytes"_a);
  m.def("mamba_keep", mamba_keep, "context"_a, "x"_a, "gates"_a, "layer"_a, "cache"_a, "batch"_a,
        "kept"_a, "scratch"_a, "scratch_bytes"_a);
  m.def("sample", sample, "context"_a, "logits"_a, "history"_a, "settings"_a, "draws"_a);
  m.def("accept", appliance::accept, "context"_a, "kept"_a, "draws"_a, "drafts"_a, "count"_a);

#ifdef APPLIANCE_EMULATED
  extend_module(m);
#endif
}
