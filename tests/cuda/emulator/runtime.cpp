// Stands in for csrc/cuda/gpu/runtime.cu, and adds the emulator's controls to the Python module.
#include <cuda.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <map>
#include <utility>

#include "simt.h"

extern "C" const char* take_cubin_launch();  // driver.cpp

namespace appliance {

// tests/cuda/double.py keeps track of devices and pinned memory.
void use_device(int) {}
void forbid_dependent_launch() { emulator::controls.dependent_launch = false; }
bool kernels_follow() { return emulator::controls.dependent_launch; }
uintptr_t pin(Pointer<void> host, size_t) { return reinterpret_cast<uintptr_t>(host.raw); }
void unpin(Pointer<void>) {}

void* driver_function(const char* name) {
#define ENTRY(function)                          \
  {                                              \
    #function, reinterpret_cast<void*>(function) \
  }
  static const std::map<std::string, void*> functions = {
      ENTRY(cuGetErrorString),     ENTRY(cuModuleLoadData),   ENTRY(cuModuleGetFunction),
      ENTRY(cuFuncSetCacheConfig), ENTRY(cuFuncSetAttribute), ENTRY(cuLaunchKernelEx)};
  return functions.at(name);
}

void copy(uintptr_t stream, Pointer<void> target, Pointer<const void> source, size_t size_bytes) {
  emulator::controls.submitted.push_back(
      {"copy", stream, {}, 0, 0, [=] { std::memcpy(target, source, size_bytes); }});
}

// Lets a test see that the count of bank conflicts can fail.
bool strided_read_conflicts(int stride) {
  using Cells = int[32 * 33];
  auto& controls = emulator::controls;
  controls.finds_conflicts = true;
  controls.conflicts.clear();
  emulator::run({"strided_read", 0, {}, 32, sizeof(Cells), [=] {
                   follow_earlier_kernels();
                   load_shared(shared_memory<Cells>()[threadIdx.x * stride]);
                 }});
  controls.finds_conflicts = false;
  return !controls.conflicts.empty();
}

}  // namespace appliance

void extend_module(nanobind::module_& module) {
  using emulator::Controls;
  using emulator::Launch;
  nanobind::class_<Launch>(module, "Launch")
      .def_ro("name", &Launch::name)
      .def_ro("stream", &Launch::stream)
      .def_prop_ro("blocks",
                   [](const Launch& self) { return self.grid.x * self.grid.y * self.grid.z; })
      .def_ro("threads", &Launch::threads)
      .def_ro("shared_bytes", &Launch::shared_bytes)
      .def("__call__", emulator::run);
  nanobind::class_<Controls>(module, "Controls")
      .def_rw("dependent_launch", &Controls::dependent_launch)
      .def_rw("order", &Controls::order)
      .def_rw("skipped_wait", &Controls::skipped_wait)
      .def_rw("finds_conflicts", &Controls::finds_conflicts)
      .def_rw("counts_busy_blocks", &Controls::counts_busy_blocks)
      .def_rw("busy_blocks", &Controls::busy_blocks)
      .def_rw("waits", &Controls::waits)
      .def_rw("conflicts", &Controls::conflicts);
  module.def("controls", [] { return &emulator::controls; }, nanobind::rv_policy::reference);
  module.def("take_launches", [] { return std::exchange(emulator::controls.submitted, {}); });
  module.def("take_cubin_launch", take_cubin_launch);
  module.def("strided_read_conflicts", appliance::strided_read_conflicts);
  nanobind::set_leak_warnings(false);
}
