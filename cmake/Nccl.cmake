# Defines dlrt::nccl, from DLRT_NCCL_SOURCE, if torch is a CUDA build and the headers are there.
# Otherwise DLRT_NCCL_MISSING says what is not. Needs Torch.cmake, and no nvcc.

# pip's CUDA packages lack crt/, which triton's copy of the toolkit's headers has.
file(GLOB dlrt_cuda_places "${DLRT_TORCH_DIR}/../nvidia/*/include" "${dlrt_conda_prefix}/targets/*/include")
list(APPEND dlrt_cuda_places "${CUDAToolkit_ROOT}/include" "$ENV{CUDA_HOME}/include"
     /usr/local/cuda/include "${DLRT_TORCH_DIR}/../triton/backends/nvidia/include")

set(DLRT_NCCL_MISSING "")
set(dlrt_cuda_includes "")
foreach(header cuda_runtime.h crt/host_config.h nv/target cublas_v2.h cusparse.h nccl.h)
  unset(dlrt_found)
  find_path(dlrt_found ${header} HINTS ${dlrt_cuda_places} NO_CACHE)
  list(APPEND dlrt_cuda_includes "${dlrt_found}")
  if(NOT dlrt_found)
    list(APPEND DLRT_NCCL_MISSING ${header})
  endif()
endforeach()
if(NOT EXISTS "${DLRT_TORCH_DIR}/lib/libtorch_cuda.so" AND
   NOT EXISTS "${dlrt_conda_prefix}/lib/libtorch_cuda.so")
  set(DLRT_NCCL_MISSING "a CUDA build of torch")
endif()

if(NOT DLRT_NCCL_MISSING)
  dlrt_find_torch_library(torch_cuda)
  dlrt_find_torch_library(c10_cuda)
  add_library(dlrt::nccl INTERFACE IMPORTED)
  target_sources(dlrt::nccl INTERFACE "${DLRT_NCCL_SOURCE}")
  target_include_directories(dlrt::nccl INTERFACE ${dlrt_cuda_includes})
  target_compile_definitions(dlrt::nccl INTERFACE USE_C10D_NCCL C10_CUDA_NO_CMAKE_CONFIGURE_FILE)
  target_link_libraries(dlrt::nccl INTERFACE dlrt::dlrt "${torch_cuda_path}" "${c10_cuda_path}")
endif()
