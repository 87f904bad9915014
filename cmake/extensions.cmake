# What the GPU targets share in building upstream's extensions. Given
# extensions_language, it sets upstream_extensions, <extension>_sources and
# sources_with_refusals, with paths relative to UPSTREAM_DIR.
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m tools.extensions.generate
          ${UPSTREAM_DIR} ${generated} ${CMAKE_COMMAND} --language ${extensions_language}
  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
  COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${UPSTREAM_DIR}/CMakeLists.txt ${CMAKE_SOURCE_DIR}/tools/${extensions_language}/exclusions.toml)
include(${generated}/sources.cmake)

set_source_files_properties(${UPSTREAM_DIR}/csrc/spinloop.cpp PROPERTIES
  COMPILE_OPTIONS -mmwaitx)

function(add_upstream_module extension)
  Python_add_library(${extension} MODULE USE_SABI 3.11 WITH_SOABI ${ARGN})
  # No search path is recorded: importing torch has loaded every library needed.
  set_target_properties(${extension} PROPERTIES
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON SKIP_BUILD_RPATH ON)
  target_include_directories(${extension} SYSTEM PRIVATE ${TORCH_DIR}/include)
  target_compile_definitions(${extension} PRIVATE
    TORCH_EXTENSION_NAME=${extension} TORCH_TARGET_VERSION=0x020B000000000000ULL ENABLE_FP8)
  # Warnings in upstream's files are not ours to fix.
  target_compile_options(${extension} PRIVATE -w)
  target_link_options(${extension} PRIVATE LINKER:--as-needed)
endfunction()

function(add_upstream_extension extension)
  add_upstream_module(${extension} ${ARGN})
  install(TARGETS ${extension} LIBRARY DESTINATION vllm)
endfunction()

# Makes the ops that these sources register raise, where exclusions.toml refuses them.
function(add_refusals)
  set_property(SOURCE ${ARGN} APPEND PROPERTY
    COMPILE_OPTIONS -include ${CMAKE_SOURCE_DIR}/tools/extensions/refuse_ops.h)
  set_property(SOURCE ${ARGN} APPEND PROPERTY INCLUDE_DIRECTORIES ${generated})
endfunction()
