// Binds the CPU kernels to Python. It trusts its caller, appliance/ops/cpu, to check shapes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>

#include "attention.h"
#include "delta_net.h"
#include "elementwise.h"
#include "experts.h"
#include "mamba.h"
#include "matmul.h"
#include "packing.h"
#include "peak.h"
#include "rowwise.h"
#include "sample.h"

namespace nb = nanobind;
using namespace cpu;

// A tensor arrives as (address, count, width, stride), and an absent one as four zeros.
template <class T>
struct nb::detail::type_caster<Table<T>> {
  NB_TYPE_CASTER(Table<T>, const_name("tuple[int, int, int, int]"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    std::tuple<uintptr_t, int, int, int64_t> fields;
    if (!try_cast(source, fields)) return false;
    const auto [address, count, width, stride] = fields;
    value = {reinterpret_cast<T*>(address), count, width, stride};
    return true;
  }
};

namespace {

using Indices = Table<int32_t>;
using Bytes = Table<uint8_t>;

// Python takes these names and limits from here, so that each is defined once.
void bind_constants(nb::module_& m) {
  nb::enum_<Format>(m, "Format", nb::is_arithmetic())
      .value("bfloat16", Format::kBf16)
      .value("float16", Format::kFp16)
      .value("fp8", Format::kFp8)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4)
      .value("int4_zeros", Format::kInt4Zeros)
      .value("nvfp4", Format::kNvFp4)
      .value("mxfp4", Format::kMxFp4);
  nb::enum_<Activation>(m, "Activation", nb::is_arithmetic())
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("clamped_swiglu", Activation::kClampedSwiglu)
      .value("relu2", Activation::kRelu2)
      .value("none", Activation::kNone);
  nb::enum_<Gate>(m, "Gate", nb::is_arithmetic())
      .value("silu", Gate::kSilu)
      .value("gelu_tanh", Gate::kGeluTanh)
      .value("sigmoid", Gate::kSigmoid)
      .value("relu", Gate::kRelu);
  m.attr("CHUNK") = kChunk;
  m.attr("MAX_INPUTS") = kMaxInputs;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.attr("MAX_EXPERTS") = kMaxExperts;
  m.attr("MAX_CHOSEN") = kMaxChosen;
  m.attr("MAX_TAPS") = kMaxTaps;
}

void bind_arguments(nb::module_& m) {
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__",
           [](Matrix* self, int format, int outputs, int inputs, int group, bool gated,
              float scale) {
             new (self) Matrix{Format(format), outputs, inputs, group, gated, scale};
           })
      .def("size_bytes", &Matrix::size_bytes)
      .def("place", [](Matrix& self, Bytes data, Rows bias, Rows output_scales) {
        self.data = data.data;
        self.bias = bias.data;
        self.output_scales = output_scales.data;
      });
  nb::class_<Norm>(m, "Norm").def(
      "__init__", [](Norm* self, Rows weight, float eps) { new (self) Norm{weight.data, eps}; });
  nb::class_<Batch>(m, "Batch")
      .def("__init__",
           [](Batch* self, Indices rows, Indices offsets, Indices lengths, Indices token_rows,
              Indices positions, Indices drafted) {
             new (self) Batch{rows.width,      rows.data,      offsets.data, lengths.data,
                              token_rows.data, positions.data, drafted.data};
           })
      .def("set_image_fields", [](Batch& self, Indices rope_rows, Indices visible_ends) {
        self.rope_rows = rope_rows.data;
        self.visible_ends = visible_ends.data;
      });
  nb::class_<LayerCache>(m, "LayerCache").def(nb::init<Bytes, Indices>());
  nb::class_<Attention>(m, "Attention")
      .def(nb::init<int, int, int, float, int, Rows, Norm, Norm, Norm, bool, bool, float, float,
                    Rows, Rows>())
      .def_rw("bidirectional", &Attention::bidirectional);
  nb::class_<Convolution>(m, "Convolution")
      .def(nb::init<Rows, Rows>())
      .def("scratch_bytes", &Convolution::scratch_bytes);
  nb::class_<DeltaNet>(m, "DeltaNet")
      .def(nb::init<int, int, int, int, Convolution, Rows, Rows, Norm>());
  nb::class_<Mamba>(m, "Mamba")
      .def(nb::init<int, int, int, int, Convolution, Rows, Rows, Rows, Norm>());
  nb::class_<RecurrentPass>(m, "RecurrentPass")
      .def(nb::init<Rows, Rows, Rows, LayerCache, Batch, Indices, Bytes>());
  nb::class_<Stack>(m, "Stack")
      .def(nb::init<>())
      .def("append", [](Stack& self, const Matrix& matrix) { self.matrices.push_back(matrix); });
  nb::class_<Experts>(m, "Experts")
      .def("__init__",
           [](Experts* self, const Stack* gate_up, const Stack* down, int chosen, int activation,
              bool normalize, Rows scales, Rows choice_bias) {
             new (self) Experts{gate_up,   down,   chosen,     Activation(activation),
                                normalize, scales, choice_bias};
           })
      .def("scratch_bytes", &Experts::scratch_bytes);
}

void bind_program(nb::module_& m) {
  nb::class_<Program>(m, "Program")
      .def(nb::init<>())
      .def("pack",
           [](Program& self, const Matrix& matrix, Bytes weights, Bytes scales, Bytes zeros) {
             add_pack(self, matrix, {weights.data, scales.data, zeros.data});
           })
      .def("embed", add_embed)
      .def("add_norm", add_add_norm)
      .def("linear",
           [](Program& self, Rows out, Rows x, const Matrix& matrix, int activation) {
             add_linear(self, out, x, matrix, Activation(activation));
           })
      .def("rescore", add_rescore)
      .def("rope_store", add_rope_store)
      .def("attend", add_attend)
      .def("delta_net", add_delta_net)
      .def("mamba", add_mamba)
      .def("mix_experts", add_mix_experts)
      .def("gate", [](Program& self, Rows out, Rows x, Rows gates,
                      int gate) { add_gate(self, out, x, gates, Gate(gate)); })
      .def("peak_read", add_peak_read)
      .def("peak_multiply", add_peak_multiply)
      .def("soft_cap", add_soft_cap)
      .def("clear", add_clear)
      .def("take_columns", [](Program& self, Rows out, Rows x,
                              Indices index) { add_take_columns(self, out, x, index.data); })
      .def("take", [](Program& self, Rows out, Rows x,
                      Indices index) { add_take(self, out, x, index.data); })
      .def("put_rows", [](Program& self, Rows target, Indices index,
                          Rows x) { add_put_rows(self, target, index.data, x); })
      .def("add_at",
           [](Program& self, Indices words, Indices table, Indices index) {
             add_add_at(self, words.data, table.data, index.data, index.width);
           })
      .def("accept",
           [](Program& self, Indices kept, Indices rows, Table<Result> results, Indices drafts) {
             add_accept(self, kept.data, rows.data, results, drafts.data);
           })
      .def("put",
           [](Program& self, Indices target, Indices index, Indices values) {
             add_put(self, target.data, index.data, values.data, index.width);
           })
      .def("sample",
           [](Program& self, Rows logits, Indices history, Table<Settings> settings, Indices rows,
              Indices positions, Indices mask_rows, Indices masks, Table<Result> results) {
             add_sample(self, logits, history, settings.data,
                        {rows.data, positions.data, mask_rows.data, masks, results.data});
           });
}

}  // namespace

// Programs are built in place and never copied.
template <>
struct nb::detail::is_copy_constructible<Program> : std::false_type {};

NB_MODULE(MODULE_NAME, m) {
  nb::set_leak_warnings(false);  // a process may end with its weights still loaded
  bind_constants(m);
  bind_arguments(m);
  bind_program(m);
  nb::class_<Pool>(m, "Pool")
      .def(nb::init<int>())
      .def("run", &Pool::run, nb::call_guard<nb::gil_scoped_release>());
}
