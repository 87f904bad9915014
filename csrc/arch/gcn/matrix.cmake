# Finds the builtin by which the compiler knows a chip's matrix instruction. Hygon's have
# changed names between releases. matrix.h spells them out.
set(builtins_for_mfma LT_BUILTIN_MFMA)
set(builtins_for_mmac LT_BUILTIN_HCU_LIT_LTS LT_BUILTIN_HCU LT_BUILTIN_MMAC)

# Sets `result` to the first with which a whole kernel compiles, or to nothing.
# `activations` is Float16 or Bfloat16.
function(find_matrix_builtin result activations)
  set(${result} "" PARENT_SCOPE)
  if(NOT LONGTAIL_HIP_MATRIX_INSTRUCTION)
    return()
  endif()
  get_filename_component(csrc ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../.. ABSOLUTE)
  separate_arguments(host_flags UNIX_COMMAND "${CMAKE_CXX_FLAGS}")
  set(log ${CMAKE_CURRENT_BINARY_DIR}/matrix_probe_${activations}.log)
  file(WRITE ${log} "")
  foreach(builtin IN LISTS builtins_for_${LONGTAIL_HIP_MATRIX_INSTRUCTION})
    execute_process(
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${CMAKE_CXX_COMPILER} ${host_flags}
              ${LONGTAIL_HIP_MATRIX_FLAGS} ${LONGTAIL_HIP_INLINE_ALL} -std=gnu++20 -O3 -I${csrc}
              -DLONGTAIL_ARCH_GCN -DLONGTAIL_MATRIX_BUILTIN=${builtin}
              -DLONGTAIL_PROBED_ACTIVATIONS=${activations}
              -c ${csrc}/quant/gcn/matrix_probe.cu -o matrix_probe.o
      WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
      TIMEOUT 300 RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE errors)
    if(status EQUAL 0)
      set(${result} ${builtin} PARENT_SCOPE)
      return()
    endif()
    file(APPEND ${log} "${builtin}: ${status}\n${errors}\n")
  endforeach()
endfunction()
