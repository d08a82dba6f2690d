# Defines dlrt::torch from the torch that Python_EXECUTABLE imports.
# find_package(Torch) is avoided because, for a CUDA build, it demands a toolkit with nvcc.

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE DLRT_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT DLRT_TORCH_DIR)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install it there, or pass "
                      "-DPython_EXECUTABLE= an interpreter that has it.")
endif()

add_library(dlrt::torch INTERFACE IMPORTED)
target_include_directories(dlrt::torch INTERFACE
  "${DLRT_TORCH_DIR}/include" "${DLRT_TORCH_DIR}/include/torch/csrc/api/include")
target_link_libraries(dlrt::torch INTERFACE
  "${DLRT_TORCH_DIR}/lib/libtorch_cpu.so" "${DLRT_TORCH_DIR}/lib/libc10.so")
