cmake_minimum_required(VERSION 3.25)
project(appliance LANGUAGES CXX)

set(APPLIANCE_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for if there is nvcc")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE
  OUTPUT_VARIABLE nanobind_ROOT
  COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc/cpu)

# A compiler that was named must work, or show its own error.
if(APPLIANCE_CUDA STREQUAL "AUTO" AND "$ENV{CUDACXX}" STREQUAL "")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE) # so that the next build looks again
    set(APPLIANCE_CUDA OFF)
  endif()
endif()
if(APPLIANCE_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
    # The driver compiles 80's or 120's PTX for a GPU that has no code here, such as 8.7 or 11.0.
    set(CMAKE_CUDA_ARCHITECTURES 80 86-real 89-real 90-real 100-real 120)
  endif()
  enable_language(CUDA)
  add_subdirectory(csrc/cuda)
  add_subdirectory(csrc/triton)
else()
  message(WARNING "This build is CPU-only. For the CUDA kernels, put nvcc on PATH or in CUDACXX.")
endif()
