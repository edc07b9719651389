# One source, built once for each instruction set as a module of its own. Python picks among them,
# so no instruction that the processor lacks is ever loaded.

file(GLOB CPU_SOURCES CONFIGURE_DEPENDS *.cpp)

function(add_cpu_module isa)
  if(DEFINED APPLIANCE_CPU_MODULES AND NOT isa IN_LIST APPLIANCE_CPU_MODULES)
    return()
  endif()
  set(name _cpu_${isa})
  nanobind_add_module(${name} NB_STATIC NOMINSIZE NB_DOMAIN ${name} ${CPU_SOURCES})
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_compile_definitions(${name} PRIVATE MODULE_NAME=${name})
  target_compile_options(${name} PRIVATE ${ARGN} -O2 -ffp-contract=off -fno-math-errno -Wall)
  install(TARGETS ${name} LIBRARY DESTINATION appliance/ops)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_cpu_module(avx2 ${AVX2})
  add_cpu_module(avx512 ${AVX512})
  add_cpu_module(avx512_bf16 ${AVX512} -mavx512bf16 -mavx512vbmi)
  add_cpu_module(avx512_amx ${AVX512} -mavx512bf16 -mamx-tile -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_cpu_module(neon -march=armv8.2-a+dotprod)
else()
  message(FATAL_ERROR "appliance runs on x86-64 and AArch64, not on ${CMAKE_SYSTEM_PROCESSOR}")
endif()
