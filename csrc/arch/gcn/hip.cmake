# Compiles longtail_kernels as HIP. The C++ compiler is the toolkit's clang, and
# tools/hip/toolkit.py sets the LONGTAIL_HIP_ variables. CMake's own HIP language is
# not used, since it needs packages that a cross compiler lacks.
include(${CMAKE_CURRENT_LIST_DIR}/link_hip.cmake)

set_source_files_properties(${kernel_sources} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${LONGTAIL_HIP_FLAGS};${LONGTAIL_HIP_INLINE_ALL}")
# A torch for CUDA, which a compile check uses, declares its streams under USE_CUDA.
target_compile_definitions(longtail_kernels PRIVATE LONGTAIL_ARCH_GCN USE_CUDA)
link_hip(longtail_kernels)
