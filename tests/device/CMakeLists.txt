# A process with the fake device has no other accelerator, so these tests have a program of their own.
add_library(dlrt_fake_device SHARED fake/operators.cpp fake/pool.cpp fake/streams.cpp)
target_link_libraries(dlrt_fake_device PRIVATE dlrt::torch Threads::Threads)
target_compile_options(dlrt_fake_device PRIVATE -O0)

add_executable(dlrt_device_tests checkpoint_test.cpp feed_test.cpp)
target_include_directories(dlrt_device_tests PRIVATE ../cpp "${PROJECT_SOURCE_DIR}/cpp/src")
target_link_libraries(dlrt_device_tests PRIVATE dlrt dlrt_fake_device dlrt::fmt GTest::gmock_main)
target_compile_options(dlrt_device_tests PRIVATE -O0)

add_test(NAME cpp_fake_device COMMAND dlrt_device_tests --gtest_brief=1)
set_tests_properties(cpp_fake_device PROPERTIES TIMEOUT 600
                     ENVIRONMENT "AWS_EC2_METADATA_DISABLED=true")
