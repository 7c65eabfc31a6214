find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(ferry_tests decoding_test.cc errors_test.cc memory_test.cc round_trip_test.cc)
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
