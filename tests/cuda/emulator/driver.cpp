// A stand-in for the few functions of the CUDA driver that launch a cubin. It runs nothing, and
// describes the last launch in JSON. Both our launcher and Triton's can be linked against it.
//
// Its images are text: a digit for each parameter's size in bytes, a space, and then any label.
#include <cuda.h>

#include <cctype>
#include <cstdint>
#include <cstring>
#include <deque>
#include <sstream>
#include <string>
#include <utility>

struct CUfunc_st {
  std::string image;
  unsigned most_shared_bytes = 48 << 10;
};

static std::deque<CUfunc_st> functions;
static std::string last_launch;

extern "C" {

// Returns the empty string if there has been no launch since the last call.
const char* take_cubin_launch() {
  static std::string taken;
  taken = std::exchange(last_launch, "");
  return taken.c_str();
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "refused by the emulated driver";
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (!std::isdigit(*static_cast<const unsigned char*>(image))) return CUDA_ERROR_INVALID_IMAGE;
  functions.push_back({static_cast<const char*>(image)});
  *module = reinterpret_cast<CUmodule>(&functions.back());
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  function->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  const auto& c = *config;
  if (extra || c.sharedMemBytes > function->most_shared_bytes || c.gridDimX > INT32_MAX ||
      c.gridDimY > UINT16_MAX || c.gridDimZ > UINT16_MAX) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const std::string& image = function->image;
  const size_t count = image.find(' ');
  std::ostringstream out;
  out << R"({"label": ")" << image.substr(count + 1) << R"(", "grid": [)" << c.gridDimX << ","
      << c.gridDimY << "," << c.gridDimZ << R"(], "block": [)" << c.blockDimX << "," << c.blockDimY
      << "," << c.blockDimZ << R"(], "shared_bytes": )" << c.sharedMemBytes << R"(, "stream": )"
      << reinterpret_cast<uintptr_t>(c.hStream) << R"(, "attributes": [)";
  for (unsigned i = 0; i < c.numAttrs; ++i) {
    out << (i ? ",[" : "[") << c.attrs[i].id << ","
        << c.attrs[i].value.programmaticStreamSerializationAllowed << "]";
  }
  out << R"(], "arguments": [)";
  for (size_t i = 0; i < count; ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, parameters[i], image[i] - '0');
    out << (i ? "," : "") << bits;
  }
  last_launch = out.str() + "]}";
  return CUDA_SUCCESS;
}

// Only Triton's launcher calls these.

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&functions);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDeviceGet(CUdevice*, int) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuPointerGetAttribute(void*, CUpointer_attribute, CUdeviceptr) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

}  // extern "C"
