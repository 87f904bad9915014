# Our kernels, as one library on libtorch's stable ABI. Part of the wheel's
# build, and a project of its own for tools/kernels/build.py.
cmake_minimum_required(VERSION 3.22)
project(longtail_kernels LANGUAGES CXX)

if(NOT LONGTAIL_ARCH MATCHES "^(host|sm70|gcn)$" OR NOT TORCH_DIR)
  message(FATAL_ERROR "Set LONGTAIL_ARCH to host, sm70 or gcn, and TORCH_DIR to torch's folder.")
endif()

set(kernel_sources
  attention/sizes/head80_to_128.cu attention/sizes/head256.cu attention/sizes/head64.cu
  attention/sizes/head512_and_latent.cu attention/launch.cu quant/launch.cu)
set(volta_kernel_sources gated_delta/launch.cu)
set(volta_sources ${volta_kernel_sources} ops/gated_delta.cpp)

if(LONGTAIL_ARCH STREQUAL "sm70")
  # With PTX as well, so that the kernel tests also run on later cards.
  set(LONGTAIL_CUDA_ARCHITECTURES 70 CACHE STRING "What nvcc compiles our kernels for")
  set(CMAKE_CUDA_ARCHITECTURES ${LONGTAIL_CUDA_ARCHITECTURES})
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
endif()

# Further arguments are the sources that only this library has.
function(add_kernel_library library file_name)
  add_library(${library} MODULE
    ${kernel_sources} ops/attention.cpp ops/library.cpp ops/quant.cpp ${ARGN})
  set_target_properties(${library} PROPERTIES
    PREFIX "" OUTPUT_NAME ${file_name}
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden
    CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY None)
  target_include_directories(${library} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_include_directories(${library} SYSTEM PRIVATE ${TORCH_DIR}/include)
  target_compile_definitions(${library} PRIVATE TORCH_TARGET_VERSION=0x020B000000000000ULL)
  target_compile_options(${library} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
  target_link_directories(${library} PRIVATE ${TORCH_DIR}/lib)
  target_link_libraries(${library} PRIVATE torch_cpu)
  install(TARGETS ${library} LIBRARY DESTINATION vllm/longtail)
endfunction()

# `activations` is Float16 or Bfloat16. Further arguments are the source's compile options.
function(add_matrix_kernels library activations)
  string(TOLOWER ${activations} lower)
  string(TOUPPER ${activations} upper)
  target_sources(${library} PRIVATE quant/gcn/matrix_${lower}.cu)
  set_source_files_properties(quant/gcn/matrix_${lower}.cu PROPERTIES
    LANGUAGE CXX COMPILE_OPTIONS "${ARGN}")
  set_property(SOURCE quant/launch.cu APPEND PROPERTY
    COMPILE_DEFINITIONS LONGTAIL_HAS_${upper}_MATRIX)
endfunction()

if(LONGTAIL_ARCH STREQUAL "sm70")
  add_kernel_library(longtail_kernels _C ${volta_sources})
  target_compile_definitions(longtail_kernels PRIVATE LONGTAIL_ARCH_SM70 USE_CUDA)
  target_link_libraries(longtail_kernels PRIVATE torch_cuda CUDA::cudart)
elseif(LONGTAIL_ARCH STREQUAL "gcn")
  add_kernel_library(longtail_kernels _C)
  include(arch/gcn/hip.cmake)
else()
  include(arch/host/executor.cmake)
  set(LONGTAIL_HOST_FAMILIES "volta;gcn" CACHE STRING "Whose kernels the executor gets")
  set(LONGTAIL_HOST_OPTIMIZATION -O2 CACHE STRING "For the kernels; tests lower it")
  set_source_files_properties(${kernel_sources} ${volta_kernel_sources} PROPERTIES
    LANGUAGE CXX COMPILE_OPTIONS "${LONGTAIL_HOST_OPTIMIZATION}")
  if("volta" IN_LIST LONGTAIL_HOST_FAMILIES)
    add_kernel_library(longtail_kernels _C ${volta_sources})
    target_link_libraries(longtail_kernels PRIVATE longtail_executor)
  endif()
  if("gcn" IN_LIST LONGTAIL_HOST_FAMILIES)
    add_kernel_library(longtail_gcn_kernels _C_gcn)
    target_compile_definitions(longtail_gcn_kernels PRIVATE LONGTAIL_HOST_WARP_SIZE=64)
    target_link_libraries(longtail_gcn_kernels PRIVATE longtail_executor)
    foreach(activations Float16 Bfloat16)
      add_matrix_kernels(longtail_gcn_kernels ${activations} ${LONGTAIL_HOST_OPTIMIZATION})
    endforeach()
  endif()
endif()
