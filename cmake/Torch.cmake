# Defines dlrt::torch and DLRT_TORCH_VERSION (major.minor) from DLRT_TORCH_DIR, which is the folder
# of Python's torch package. find_package(Torch) is avoided because, for a CUDA build, it demands a
# toolkit with nvcc.

# conda keeps torch's headers and libraries under the prefix, outside the package.
cmake_path(SET dlrt_conda_prefix NORMALIZE "${DLRT_TORCH_DIR}/../../../..")

macro(dlrt_find_torch_library name)
  find_library(${name}_path ${name} PATHS "${dlrt_conda_prefix}/lib" HINTS "${DLRT_TORCH_DIR}/lib"
               NO_DEFAULT_PATH NO_CACHE REQUIRED)
  file(REAL_PATH "${${name}_path}" ${name}_path)
endmacro()

find_path(DLRT_TORCH_INCLUDE torch/headeronly/version.h NO_DEFAULT_PATH NO_CACHE REQUIRED
          HINTS "${DLRT_TORCH_DIR}/include" PATHS "${dlrt_conda_prefix}/include")
file(READ "${DLRT_TORCH_INCLUDE}/torch/headeronly/version.h" dlrt_text)
string(REGEX MATCH "VERSION_MAJOR ([0-9]+).*VERSION_MINOR ([0-9]+)" dlrt_text "${dlrt_text}")
set(DLRT_TORCH_VERSION "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")

dlrt_find_torch_library(torch_cpu)
dlrt_find_torch_library(c10)
add_library(dlrt::torch INTERFACE IMPORTED)
target_include_directories(dlrt::torch INTERFACE
  "${DLRT_TORCH_INCLUDE}" "${DLRT_TORCH_INCLUDE}/torch/csrc/api/include")
target_link_libraries(dlrt::torch INTERFACE "${torch_cpu_path}" "${c10_path}")
