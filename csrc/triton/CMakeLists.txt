# Compiles the Triton kernels into appliance/ops/cubins, for the same GPUs as the CUDA kernels.

# The compute capabilities for which the pinned Triton can compile. A cubin serves exactly one.
set(KNOWN_TARGETS 80 86 87 89 90 100 103 120 121)

set(architectures ${CMAKE_CUDA_ARCHITECTURES})
if(architectures MATCHES "^(native|all|all-major)$")
  string(MAKE_C_IDENTIFIER ${architectures} list_name)
  string(TOUPPER ${list_name} list_name)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES_${list_name}})
endif()
list(TRANSFORM architectures REPLACE "^([0-9]+).*" "\\1")
list(REMOVE_DUPLICATES architectures)
set(targets "")
foreach(architecture IN LISTS architectures)
  if(architecture IN_LIST KNOWN_TARGETS)
    list(APPEND targets ${architecture})
  else()
    message(WARNING "Triton cannot compile for sm_${architecture}, which gets only the CUDA kernels.")
  endif()
endforeach()
if(NOT targets)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.py)
set(folder ${CMAKE_CURRENT_BINARY_DIR}/cubins)
list(TRANSFORM targets REPLACE ".+" "${folder}/sm_\\0.zip" OUTPUT_VARIABLE archives)
add_custom_command(
  OUTPUT ${archives}
  COMMAND ${Python_EXECUTABLE} -B -m csrc.triton.build ${folder} ${targets}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  DEPENDS ${sources} ${PROJECT_SOURCE_DIR}/requirements/triton.txt
  COMMENT "Compiling the Triton kernels"
  VERBATIM)
add_custom_target(triton_kernels ALL DEPENDS ${archives})
install(FILES ${archives} DESTINATION appliance/ops/cubins)
