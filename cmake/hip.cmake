# Upstream's extensions for AMD cards and Hygon DCUs. The sources are those that
# upstream's own CMake would compile for gfx906, less what tools/hip/exclusions.toml
# leaves out. The C++ compiler is the toolkit's clang: see csrc/arch/gcn/hip.cmake.
set(extensions_language hip)
include(${CMAKE_CURRENT_LIST_DIR}/extensions.cmake)
include(${CMAKE_SOURCE_DIR}/csrc/arch/gcn/link_hip.cmake)

# Error messages name their source. These keep this machine's paths out of them.
add_compile_options(
  "-ffile-prefix-map=${CMAKE_SOURCE_DIR}/=" "-ffile-prefix-map=${LONGTAIL_HIP_HEADERS}/=")

set(cuda_sources "")
foreach(extension IN LISTS upstream_extensions)
  list(APPEND cuda_sources ${${extension}_sources})
endforeach()
list(FILTER cuda_sources INCLUDE REGEX "\\.cu$")
execute_process(
  COMMAND ${Python_EXECUTABLE} -m tools.hip.hipify
          ${UPSTREAM_DIR} ${TORCH_DIR} ${generated} ${cuda_sources}
  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
  COMMAND_ERROR_IS_FATAL ANY)
include(${generated}/hipified.cmake)
file(GLOB_RECURSE hipify_inputs ${UPSTREAM_DIR}/csrc/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${hipify_inputs} ${CMAKE_SOURCE_DIR}/tools/hip/hipify.py)

set(device_options
  ${LONGTAIL_HIP_FLAGS} -include${CMAKE_SOURCE_DIR}/tools/hip/include/compatibility.h)

# Replaces upstream's names in the list `variable` with the files to compile.
function(locate_sources variable)
  set(located "")
  foreach(source IN LISTS ${variable})
    if(DEFINED hipified_${source})
      list(APPEND located ${hipified_${source}})
      set_source_files_properties(${hipified_${source}} PROPERTIES
        LANGUAGE CXX COMPILE_OPTIONS "${device_options}")
    else()
      list(APPEND located ${UPSTREAM_DIR}/${source})
    endif()
  endforeach()
  set(${variable} ${located} PARENT_SCOPE)
endfunction()

function(use_hip extension)
  link_hip(${extension})
  target_include_directories(${extension} PRIVATE
    ${CMAKE_SOURCE_DIR}/tools/hip/include ${generated}/torch_headers ${generated}/csrc)
  # Newer releases of rocThrust and hipCUB need the headers in hipccl.
  target_include_directories(${extension} SYSTEM PRIVATE ${LONGTAIL_HIP_HEADERS}/hipccl)
  target_compile_definitions(${extension} PRIVATE
    TORCH_HIP_VERSION=${LONGTAIL_HIP_VERSION} HIPBLAS_V2 CUDA_HAS_FP16=1
    HIP_ENABLE_WARP_SYNC_BUILTINS=1 VLLM_TOPK_SOFTPLUS_SQRT_WAVE64_ONLY)
endfunction()

# Built first, so that a fault in the vendor's hipify, headers or torch shows in seconds.
set(probe_sources csrc/cuda_view.cu)
locate_sources(probe_sources)
set_source_files_properties(tools/hip/probe_libraries.hip PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "${device_options}")
add_upstream_module(hip_probe ${probe_sources} tools/hip/probe_libraries.hip)
use_hip(hip_probe)
# Ninja compiles a library's objects without waiting for the libraries that it depends on.
add_custom_target(hip_probe_passed DEPENDS hip_probe)

foreach(extension IN LISTS upstream_extensions)
  locate_sources(${extension}_sources)
  add_upstream_extension(${extension} ${${extension}_sources})
  use_hip(${extension})
  add_dependencies(${extension} hip_probe_passed)
endforeach()

locate_sources(sources_with_refusals)
add_refusals(${sources_with_refusals})
