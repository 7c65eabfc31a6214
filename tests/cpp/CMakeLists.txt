find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(ferry_tests all_gather_test.cc decoding_test.cc errors_test.cc large_group_test.cc membership_test.cc
                           memory_test.cc network_test.cc rdma_puts_test.cc round_trip_test.cc row_writer_test.cc)
target_include_directories(ferry_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_precompile_headers(ferry_tests PRIVATE <gtest/gtest.h>)
target_link_libraries(ferry_tests PRIVATE ferry::ferry GTest::gtest_main Threads::Threads)
target_compile_options(ferry_tests PRIVATE ${ferry_flags} -O0)
target_compile_options(round_trip PRIVATE ${ferry_flags})
gtest_discover_tests(ferry_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)

add_test(
  NAME Package.ExampleBuildsAndRunsAgainstAnInstall
  COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp
          -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/package -DCOMPILER=${CMAKE_CXX_COMPILER} -P
          ${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake)
set_tests_properties(Package.ExampleBuildsAndRunsAgainstAnInstall PROPERTIES TIMEOUT 300)

# NVTX comes with the CUDA toolkit.
if(FERRY_HAS_CUDA)
  add_library(printing_profiler MODULE printing_profiler.cc)
  target_include_directories(printing_profiler SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  add_test(NAME Profiler.SeesARangeForEachCall
           COMMAND ${CMAKE_COMMAND} -E env NVTX_INJECTION64_PATH=$<TARGET_FILE:printing_profiler> $<TARGET_FILE:round_trip>)
  set_tests_properties(Profiler.SeesARangeForEachCall PROPERTIES PASS_REGULAR_EXPRESSION
                                                                 "Ferry: <dispatch><combine>.*<close>")
endif()
