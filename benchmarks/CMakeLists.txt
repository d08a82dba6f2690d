add_executable(dlrt_benchmarks checkpoint_benchmark.cpp ranks_benchmark.cpp training_benchmark.cpp)
target_include_directories(dlrt_benchmarks PRIVATE "${PROJECT_SOURCE_DIR}/cpp/src")
target_link_libraries(dlrt_benchmarks PRIVATE dlrt benchmark::benchmark_main)
target_compile_options(dlrt_benchmarks PRIVATE -O1)

if(DLRT_TESTS)
  # Only that each one still runs. No time is judged.
  add_test(NAME benchmarks_run COMMAND dlrt_benchmarks --benchmark_min_time=0.001
                                       "--benchmark_filter=-merge_ranks/[0-9]{4}")
endif()
