# The host executor. Linking longtail_executor also selects the host back end.
find_package(Boost CONFIG REQUIRED COMPONENTS context)

set(executor_sources executor.cpp matrix_core.cpp runtime.cpp tensor_core.cpp traffic.cpp)
list(TRANSFORM executor_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
add_library(longtail_executor OBJECT ${executor_sources})
set_target_properties(longtail_executor PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(longtail_executor PUBLIC cxx_std_20)
target_compile_definitions(longtail_executor PUBLIC LONGTAIL_ARCH_HOST)
target_compile_options(longtail_executor PUBLIC -mavx2 -mfma -mf16c -Wall -Wextra)
target_include_directories(longtail_executor PUBLIC ${CMAKE_CURRENT_LIST_DIR}/../..)
target_link_libraries(longtail_executor PUBLIC Boost::context)
