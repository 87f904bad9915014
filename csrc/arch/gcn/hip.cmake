# Compiles longtail_kernels as HIP. The C++ compiler is the toolkit's clang, and
# tools/hip/toolkit.py sets the LONGTAIL_HIP_ variables. CMake's own HIP language is
# not used, since it needs packages that a cross compiler lacks.
include(${CMAKE_CURRENT_LIST_DIR}/link_hip.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/matrix.cmake)

set_source_files_properties(${kernel_sources} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${LONGTAIL_HIP_FLAGS};${LONGTAIL_HIP_INLINE_ALL}")
# With no builtin for the matrix instruction, the dot products serve alone.
foreach(activations Float16 Bfloat16)
  find_matrix_builtin(builtin ${activations})
  if(builtin)
    add_matrix_kernels(longtail_kernels ${activations}
      ${LONGTAIL_HIP_MATRIX_FLAGS} ${LONGTAIL_HIP_INLINE_ALL} -DLONGTAIL_MATRIX_BUILTIN=${builtin})
  elseif(LONGTAIL_HIP_MATRIX_INSTRUCTION)
    add_custom_command(TARGET longtail_kernels POST_BUILD VERBATIM COMMAND ${CMAKE_COMMAND} -E echo
      "No ${activations} kernel for the matrix cores compiles, so dot products will serve."
      "Please report ${CMAKE_CURRENT_BINARY_DIR}/matrix_probe_${activations}.log.")
  endif()
endforeach()
# A torch for CUDA, which a compile check uses, declares its streams under USE_CUDA.
target_compile_definitions(longtail_kernels PRIVATE LONGTAIL_ARCH_GCN USE_CUDA)
link_hip(longtail_kernels)
