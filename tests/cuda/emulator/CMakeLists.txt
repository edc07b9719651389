# The CUDA kernels and their Python module, compiled for this processor against the emulator.
# tests/cuda/build.py runs this.
cmake_minimum_required(VERSION 3.25)
project(emulator LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(KERNELS ${CMAKE_CURRENT_SOURCE_DIR}/../../../csrc/cuda)
file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS ${KERNELS}/*.cu)
set_source_files_properties(${KERNEL_SOURCES} PROPERTIES LANGUAGE CXX)

# Triton's wheel has the driver's header, so the emulator needs no CUDA toolkit.
execute_process(
  COMMAND ${Python_EXECUTABLE} ${KERNELS}/find_triton.py
  OUTPUT_STRIP_TRAILING_WHITESPACE
  OUTPUT_VARIABLE triton_folder
  COMMAND_ERROR_IS_FATAL ANY)
include_directories(SYSTEM ${triton_folder}/triton/backends/nvidia/include)

# Triton's own launcher looks for the driver as libcuda.so.1.
add_library(driver SHARED driver.cpp)
set_target_properties(driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY driver-only)

# The bindings are compiled once, without optimization, and serve both modules.
nanobind_build_library(nanobind-static)
add_library(bindings OBJECT ${KERNELS}/module.cpp ${KERNELS}/gpu/cubin.cpp driver.cpp runtime.cpp)
target_compile_definitions(bindings PRIVATE APPLIANCE_EMULATED NB_DOMAIN=emulator)
target_include_directories(bindings PUBLIC . ${KERNELS})
target_link_libraries(bindings PUBLIC nanobind-static)
set_target_properties(bindings PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

function(add_emulator name)
  add_library(${name} MODULE ${KERNEL_SOURCES} machine.cpp)
  target_link_libraries(${name} PRIVATE bindings)
  target_compile_options(
    ${name} PRIVATE ${ARGN} -march=native -ffp-contract=off -fno-strict-aliasing -fno-stack-protector
                    -Wall -Wno-unknown-pragmas -Wno-parentheses)
  target_link_options(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_compile_options(-fcf-protection=none) # a shadow stack would not follow the fibers
endif()
add_emulator(plain -O2)
add_emulator(sanitized -O1 -g1 -fsanitize=address,signed-integer-overflow,alignment,bounds
             -fno-sanitize-recover=all)
