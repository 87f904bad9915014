# Asks upstream's own CMakeLists.txt which extensions it would build, and from
# which sources. It runs as a script: every command that would fetch, find or
# compile something is replaced by one that does nothing.
#
#   cmake -DUPSTREAM_DIR=<tree> -DLANGUAGE=<sm70 or hip> -DPython_EXECUTABLE=<python>
#         -P list_extensions.cmake
#
# prints one "-- source <extension> <path>" line for each source. Run it in a scratch
# folder: upstream generates ROCm's attention sources there.
cmake_minimum_required(VERSION 3.26)

include("${UPSTREAM_DIR}/cmake/utils.cmake")

foreach(command IN ITEMS
    include project install find_package find_program add_custom_target add_dependencies
    set_property
    enable_language include_directories find_library override_gpu_arches
    FetchContent_Declare FetchContent_MakeAvailable
    find_python_from_executable append_cmake_prefix_path get_torch_gpu_compiler_flags
    set_gencode_flags_for_srcs set_source_files_properties target_compile_definitions)
  function(${command})
  endfunction()
endforeach()

function(define_extension_target extension)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "WITH_SOABI" "DESTINATION;LANGUAGE;USE_SABI"
    "SOURCES;ARCHITECTURES;COMPILE_FLAGS;INCLUDE_DIRECTORIES;LIBRARIES")
  foreach(source IN LISTS ARG_SOURCES)
    message(STATUS "source ${extension} ${source}")
  endforeach()
  # What follows for HIP is _rocm_C, which no wheel has.
  if(LANGUAGE STREQUAL "hip" AND extension STREQUAL "_moe_C_stable_libtorch")
    set(VLLM_GPU_LANG "" PARENT_SCOPE)
  endif()
endfunction()

if(LANGUAGE STREQUAL "hip")
  set(HIP_FOUND TRUE)
  # Upstream compiles the same sources for every chip before gfx942.
  set(VLLM_GPU_ARCHES gfx906)
  file(GLOB generators "${UPSTREAM_DIR}/csrc/rocm/generate_*.py")
  file(COPY ${generators} DESTINATION csrc/rocm)
else()
  set(CUDA_FOUND TRUE)
  set(NVCC_EXECUTABLE nvcc)
  # Upstream drops 7.0 from its list from CUDA 12.8 on, though nvcc keeps it.
  set(CMAKE_CUDA_COMPILER_VERSION 12.6)
  set(CMAKE_CUDA_FLAGS "-gencode arch=compute_70,code=sm_70")
endif()
set(VLLM_PYTHON_EXECUTABLE python)
set(Torch_VERSION 2.14.0)
set(FETCHCONTENT_BASE_DIR "${UPSTREAM_DIR}")

# CMake keeps a replaced command under its name with a leading underscore.
_include("${UPSTREAM_DIR}/CMakeLists.txt")
