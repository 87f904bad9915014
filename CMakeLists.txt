# Compiles one target's binary code. tools/packaging/compile.py sets the variables below.
cmake_minimum_required(VERSION 3.26)
project(vllm_longtail LANGUAGES CXX)

foreach(variable LONGTAIL_TARGET LONGTAIL_ARCH UPSTREAM_DIR TORCH_DIR Python_EXECUTABLE)
  if(NOT ${variable})
    message(FATAL_ERROR "${variable} is not set. Build with `make wheel` or pip.")
  endif()
endforeach()

# Upstream's extensions, installed to vllm/.
if(LONGTAIL_ARCH STREQUAL "gcn")
  include(cmake/hip.cmake)
else()
  include(cmake/${LONGTAIL_TARGET}.cmake)
endif()

# Our kernels, installed to vllm/longtail/.
add_subdirectory(csrc)
