# Upstream's extensions for Volta. The sources are those that upstream's own CMake
# would compile for 7.0, less what tools/sm70/exclusions.toml leaves out.
set(CMAKE_CUDA_ARCHITECTURES 70-real)
# Our kernels too go without PTX: nothing else in this wheel runs on later cards.
set(LONGTAIL_CUDA_ARCHITECTURES 70-real)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

# Asserts and error messages name their source. These keep this machine's paths out.
foreach(folder IN ITEMS ${CMAKE_SOURCE_DIR} ${CUTLASS_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=>-ffile-prefix-map=${folder}/=")
endforeach()

set(extensions_language sm70)
include(${CMAKE_CURRENT_LIST_DIR}/extensions.cmake)

foreach(extension IN LISTS upstream_extensions)
  list(TRANSFORM ${extension}_sources PREPEND ${UPSTREAM_DIR}/ OUTPUT_VARIABLE sources)
  add_upstream_extension(${extension} ${sources})
  set_target_properties(${extension} PROPERTIES
    CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON CUDA_RUNTIME_LIBRARY None)
  target_include_directories(${extension} PRIVATE ${UPSTREAM_DIR}/csrc)
  target_include_directories(${extension} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  target_compile_definitions(${extension} PRIVATE USE_CUDA)
  # Upstream marks device code that Volta lacks with assert(false). Under NDEBUG that
  # code would vanish in silence, and the wheel check could not find it.
  target_compile_options(${extension} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-UNDEBUG;--extended-lambda;--expt-relaxed-constexpr>")
  target_link_directories(${extension} PRIVATE ${TORCH_DIR}/lib)
  # libstdc++ comes first, since some builds of torch export parts of it.
  target_link_libraries(${extension} PRIVATE
    stdc++ torch_cpu torch_cuda CUDA::cudart CUDA::cublas CUDA::cuda_driver)
endforeach()

list(TRANSFORM sources_with_refusals PREPEND ${UPSTREAM_DIR}/)
add_refusals(${sources_with_refusals})
