find_package(GTest REQUIRED)
include(GoogleTest)

add_library(trial_collective STATIC collective/all_gather.cc collective/all_gather_cpu.cc)
target_include_directories(trial_collective PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(trial_collective PUBLIC ferry::ferry)
target_compile_options(trial_collective PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${ferry_flags}>")
if(FERRY_HAS_CUDA)
  ferry_add_step_kernels(trial_collective collective/all_gather.cu)
  target_include_directories(trial_collective_across_nodes PRIVATE .)
  target_compile_definitions(trial_collective PUBLIC FERRY_HAS_CUDA)
  target_link_libraries(trial_collective PUBLIC CUDA::toolkit)
endif()

add_executable(
  ferry_tests all_gather_test.cc decoding_test.cc endpoint_test.cc errors_test.cc large_group_test.cc membership_test.cc
  memory_test.cc network_test.cc nic_test.cc rdma_puts_test.cc round_trip_test.cc row_writer_test.cc)
target_precompile_headers(ferry_tests PRIVATE <gtest/gtest.h>)
target_link_libraries(ferry_tests PRIVATE trial_collective GTest::gtest_main Threads::Threads)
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
