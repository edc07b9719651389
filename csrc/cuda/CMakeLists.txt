# appliance.ops._cuda. It links the CUDA runtime statically and neither torch nor the driver, so it
# imports on any machine and serves every torch version.

file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS *.cu gpu/*.cu)

add_library(cuda_kernels OBJECT ${CUDA_SOURCES})
target_include_directories(cuda_kernels PRIVATE . gpu)
target_compile_features(cuda_kernels PRIVATE cuda_std_17)
set_target_properties(cuda_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON
                                              CUDA_VISIBILITY_PRESET hidden)
target_compile_options(cuda_kernels PRIVATE -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
if(APPLIANCE_STRICT) # for CI: elsewhere another compiler's spill must not fail an installation
  target_compile_options(cuda_kernels PRIVATE -Werror=all-warnings -Xptxas=--warning-as-error)
endif()

nanobind_add_module(_cuda NB_STATIC NB_DOMAIN _cuda module.cpp gpu/cubin.cpp)
target_include_directories(_cuda PRIVATE . ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_cuda PRIVATE cuda_kernels)
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
# Our runtime's symbols must not stand in for those of the one that torch loads, nor the reverse.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _cuda LIBRARY DESTINATION appliance/ops)
