// The few calls to the CUDA runtime that are not launches.
#include <sys/mman.h>

#include <stdexcept>
#include <string>

#include "simt.h"

namespace appliance {

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next launch would report the error again.
  throw std::runtime_error(std::string("CUDA error in ") + what + ": " + cudaGetErrorName(status) +
                           ", " + cudaGetErrorString(status));
}

__global__ void probe() {}

static bool dependent_launch_allowed = true;

void forbid_dependent_launch() { dependent_launch_allowed = false; }

// This asks for the target of the loaded code, because a GPU may run code that was built for an
// older one.
bool kernels_follow() {
  static const bool follow = [] {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe), "cudaFuncGetAttributes");
    return attributes.ptxVersion >= 90;
  }();
  return follow && dependent_launch_allowed;
}

void* driver_function(const char* name) {
  constexpr unsigned kDriverVersion = 12000;  // The functions have the signatures of CUDA 12.0.
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kDriverVersion, cudaEnableDefault), name);
  if (!function) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return function;
}

void use_device(int index) { check(cudaSetDevice(index), "cudaSetDevice"); }

uintptr_t pin(Pointer<void> host, size_t size_bytes) {
  // The driver would fault the pages in itself, but while it holds a lock that launches need. This
  // call does that beforehand. It fails on Linux before 5.14, which only costs time.
  constexpr int kPopulateWrite = 23;
  madvise(host, size_bytes, kPopulateWrite);
  check(cudaHostRegister(host, size_bytes, cudaHostRegisterMapped), "cudaHostRegister");
  void* mapped = nullptr;
  check(cudaHostGetDevicePointer(&mapped, host, 0), "cudaHostGetDevicePointer");
  return reinterpret_cast<uintptr_t>(mapped);
}

void unpin(Pointer<void> host) { check(cudaHostUnregister(host), "cudaHostUnregister"); }

void copy(uintptr_t stream, Pointer<void> target, Pointer<const void> source, size_t size_bytes) {
  check(cudaMemcpyAsync(target, source, size_bytes, cudaMemcpyDefault,
                        reinterpret_cast<cudaStream_t>(stream)),
        "cudaMemcpyAsync");
}

}  // namespace appliance
