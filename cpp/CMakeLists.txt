file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB heavy_sources src/c10d/*.cpp src/frontend/*.cpp)
list(REMOVE_ITEM sources ${heavy_sources})
if(DLRT_SANITIZE)
  set(heavy_sources) # No C++ test calls them, and they are slow to compile.
  set(link_options "LINKER:--allow-shlib-undefined")
endif()
add_library(dlrt SHARED ${sources} ${heavy_sources})
target_link_options(dlrt INTERFACE ${link_options})
add_library(dlrt::dlrt ALIAS dlrt)
target_include_directories(dlrt PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
                                       "$<INSTALL_INTERFACE:include>"
                                PRIVATE src)
target_compile_features(dlrt PUBLIC cxx_std_20)
target_compile_definitions(dlrt PRIVATE DLRT_VERSION="${PROJECT_VERSION}"
                                        DLRT_BUILD_PYTHON="${Python_EXECUTABLE}")
target_compile_options(dlrt PRIVATE -fno-semantic-interposition)
# Pixels must be the same on every processor, and only some would fuse a product with a sum. With no
# traps to keep, loops that compare floats are vectorised.
target_compile_options(dlrt PRIVATE -ffp-contract=off -fno-trapping-math)

# A folder is one batch, so a change recompiles only its own. The headers of c10d and torch::nn cost
# more than the rest of a batch, so their folders share one, as do the small folders.
foreach(source IN LISTS sources heavy_sources)
  string(REGEX REPLACE ".*/src/(.*)/[^/]*$" "\\1" batch "${source}")
  string(REGEX REPLACE "^(c10d|frontend)$" "heavy" batch "${batch}")
  string(REGEX REPLACE "^(host|storage|support)$" "base" batch "${batch}")
  string(REGEX REPLACE "^(meter|spot|tuning)$" "small" batch "${batch}")
  string(MAKE_C_IDENTIFIER "${batch}" batch)
  if(DLRT_SANITIZE)
    set(batch all) # That is quickest, and shows a clash of names.
  endif()
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${batch})
endforeach()
if(NOT DLRT_SANITIZE)
  # Beside all that its destructor can reach, clang-tidy's search for exceptions takes minutes.
  set_source_files_properties(src/checkpoint/manager/manager.cpp PROPERTIES UNITY_GROUP heavy)
endif()
set_target_properties(dlrt PROPERTIES UNITY_BUILD_MODE GROUP)
# gloo.cpp says why the headers that are made here can be empty.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(GENERATE OUTPUT empty/gloo/${header}.h CONTENT "")
endforeach()
target_include_directories(dlrt PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/empty")

# torch holds its own builds of fmt and cpp-httplib. Exporting only dlrt's names, and linking
# cpp-httplib ahead of torch, keeps the two from resolving to each other.
target_link_options(dlrt PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_libraries(dlrt PRIVATE dlrt::httplib dlrt::fmt dlrt::json dlrt::xxhash Threads::Threads
                                   JPEG::JPEG PNG::PNG dlrt::webp ${CMAKE_DL_LIBS}
                           PUBLIC dlrt::torch)

# A wheel lies beside torch, wherever it is installed. All else is sought where it was found.
set(libraries ${JPEG_LIBRARIES} ${PNG_LIBRARIES} ${WEBP_LIBRARY})
if(SKBUILD)
  set(rpath "$ORIGIN/../../torch/lib")
else()
  list(APPEND libraries "${torch_cpu_path}")
endif()
list(TRANSFORM libraries REPLACE "/[^/]*$" "")
list(REMOVE_ITEM libraries ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
list(APPEND rpath ${libraries})
set_target_properties(dlrt PROPERTIES INSTALL_RPATH "${rpath}")
install(TARGETS dlrt EXPORT dlrtTargets LIBRARY DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)

include(CMakePackageConfigHelpers)
configure_file(../cmake/dlrtConfig.cmake.in dlrtConfig.cmake @ONLY)
write_basic_package_version_file(dlrtConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT dlrtTargets NAMESPACE dlrt:: DESTINATION lib/cmake/dlrt)
install(FILES ../cmake/Torch.cmake ../cmake/Nccl.cmake nccl/backend.cpp
              "${CMAKE_CURRENT_BINARY_DIR}/dlrtConfig.cmake"
              "${CMAKE_CURRENT_BINARY_DIR}/dlrtConfigVersion.cmake" DESTINATION lib/cmake/dlrt)
