file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(_C NO_EXTRAS ${sources})
# The loader of Python datasets is built from the library's own parts.
target_include_directories(_C PRIVATE "${PROJECT_SOURCE_DIR}/cpp/src")
dlrt_find_torch_library(torch_python)
target_link_libraries(_C PRIVATE dlrt "${torch_python_path}")
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
# Conversions gain nothing from more, and compile in half the time.
target_compile_options(_C PRIVATE -O1)
install(TARGETS _C LIBRARY DESTINATION .)
