# Upstream's portable CPU kernels for AVX2, with the Triton-free model runner's ops.
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

# The source list is upstream's own, so a new release needs no edit here.
set(upstream_list ${UPSTREAM_DIR}/cmake/cpu_extension.cmake)
file(READ ${upstream_list} upstream_cmake)
string(REGEX MATCH "\nset\\(VLLM_EXT_SRC\n[^)]*" sources "${upstream_cmake}")
string(REGEX MATCHALL "csrc/[^\"]+" sources "${sources}")
if(NOT "csrc/cpu/torch_bindings.cpp" IN_LIST sources)
  message(FATAL_ERROR "${upstream_list} no longer lists the portable kernels in "
                      "VLLM_EXT_SRC. Update cmake/cpu.cmake.")
endif()
# x86 has a sampler of its own, outside that list.
list(APPEND sources csrc/cpu/topk_topp_exact.cpp)
list(TRANSFORM sources PREPEND ${UPSTREAM_DIR}/)

# Upstream's script would write this header into the staged tree.
set(generator ${UPSTREAM_DIR}/csrc/cpu/generate_cpu_attn_dispatch.py)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${generated}/cpu_attn_dispatch_generated.h
  COMMAND ${CMAKE_COMMAND} -E copy ${generator} ${generated}/generate.py
  COMMAND ${Python_EXECUTABLE} ${generated}/generate.py
  DEPENDS ${generator}
  VERBATIM)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${upstream_list})

Python_add_library(upstream_cpu MODULE USE_SABI 3.11 WITH_SOABI
  ${sources} ${generated}/cpu_attn_dispatch_generated.h)
set_target_properties(upstream_cpu PROPERTIES
  OUTPUT_NAME _C CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON SKIP_BUILD_RPATH ON)
target_include_directories(upstream_cpu PRIVATE
  ${UPSTREAM_DIR}/csrc ${UPSTREAM_DIR}/csrc/cpu ${generated})
target_include_directories(upstream_cpu SYSTEM PRIVATE
  ${TORCH_DIR}/include ${TORCH_DIR}/include/torch/csrc/api/include)
target_compile_definitions(upstream_cpu PRIVATE
  TORCH_EXTENSION_NAME=_C VLLM_CPU_EXTENSION VLLM_NUMA_DISABLED VLLM_STANDALONE_CPU_MRV2)
# Warnings in upstream's files are not ours to fix. The prefix map keeps this
# machine's paths out of error messages.
target_compile_options(upstream_cpu PRIVATE
  -fopenmp -w "-ffile-prefix-map=${CMAKE_SOURCE_DIR}/=")
target_link_options(upstream_cpu PRIVATE -fopenmp)
target_link_directories(upstream_cpu PRIVATE ${TORCH_DIR}/lib)
target_link_libraries(upstream_cpu PRIVATE torch_cpu c10)

# The bindings register the oneDNN ops only when compiled for AVX2, so leaving that
# one file without the flags drops oneDNN.
list(FILTER sources EXCLUDE REGEX "/torch_bindings\\.cpp$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")

install(TARGETS upstream_cpu LIBRARY DESTINATION vllm)

# The host executor's Boost.Context travels beside our kernels.
find_package(Boost CONFIG REQUIRED COMPONENTS context)
get_target_property(boost_context Boost::context LOCATION)
install(FILES ${boost_context} DESTINATION vllm/longtail)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
