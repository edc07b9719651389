// Loads and launches the cubins that Triton has compiled, with the driver calls that Triton's own
// launcher makes. tests/cuda/test_triton_launcher.py compares the two.
#include <cuda.h>

#include <string>
#include <vector>

#include "api.h"

namespace appliance {
namespace {

// The module does not link the driver, so each function is looked up at its first use.
#define DRIVER(name)                                                                        \
  [] {                                                                                      \
    static const auto function = reinterpret_cast<decltype(&name)>(driver_function(#name)); \
    return function;                                                                        \
  }()

constexpr int kWarpThreads = 32;
constexpr int kDefaultSharedBytes = 48 << 10;  // A kernel gets more only if it asks for it.

void check(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  DRIVER(cuGetErrorString)(status, &text);
  throw std::runtime_error(std::string("CUDA error in ") + what + ": " + (text ? text : "unknown"));
}

}  // namespace

Cubin load_cubin(const char* image, const char* name, int warps, int shared_bytes) {
  CUmodule module;
  CUfunction function;
  check(DRIVER(cuModuleLoadData)(&module, image), name);
  check(DRIVER(cuModuleGetFunction)(&function, module, name), name);
  if (shared_bytes > kDefaultSharedBytes) {
    constexpr auto kLimit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    check(DRIVER(cuFuncSetCacheConfig)(function, CU_FUNC_CACHE_PREFER_SHARED), name);
    check(DRIVER(cuFuncSetAttribute)(function, kLimit, shared_bytes), name);
  }
  return {name, function, warps, shared_bytes};
}

void launch_cubin(const Context& context, const Cubin& cubin, unsigned x, unsigned y, unsigned z,
                  const char* arguments, size_t size_bytes) {
  if (x == 0 || y == 0 || z == 0) return;
  std::vector<void*> parameters;
  for (size_t at = 0; at < size_bytes; at += sizeof(uint64_t)) {
    parameters.push_back(const_cast<char*>(arguments) + at);
  }
  // Triton appends two pointers to scratch memory. The build refuses a kernel that uses them.
  CUdeviceptr no_scratch = 0;
  parameters.insert(parameters.end(), 2, &no_scratch);

  CUlaunchAttribute early{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early.value.programmaticStreamSerializationAllowed = 1;
  const unsigned threads = cubin.warps * kWarpThreads, shared_bytes = cubin.shared_bytes;
  const auto stream = reinterpret_cast<CUstream>(context.stream);
  const CUlaunchConfig config{
      x, y, z, threads, 1, 1, shared_bytes, stream, &early, kernels_follow()};
  const auto function = static_cast<CUfunction>(cubin.function);
  check(DRIVER(cuLaunchKernelEx)(&config, function, parameters.data(), nullptr),
        cubin.name.c_str());
}

}  // namespace appliance
