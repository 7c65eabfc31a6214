cmake_minimum_required(VERSION 3.24)
project(ferry VERSION 0.1.0 LANGUAGES CXX)

set(FERRY_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO (if nvcc is found)")
set(FERRY_UCX AUTO CACHE STRING "Reach other nodes: ON, OFF, or AUTO (if the headers of UCX are found)")
set(FERRY_LINK_MODEL_NS 0 CACHE STRING "For benchmarks on one GPU: the round trip that a modelled link adds, in nanoseconds")
option(FERRY_PYTHON "Build the Python module" OFF)
option(FERRY_TESTS "Build the C++ tests and the example" OFF)
option(FERRY_CUDA_UNITY "Compile the kernels as two sources, which is quicker; needs CMake 3.31" OFF)
option(FERRY_SANITIZE "Build host code with ASan and UBSan" OFF)
option(FERRY_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(GNUInstallDirs)
find_package(Threads REQUIRED)

if(FERRY_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-g1>")
endif()

add_library(
  ferry STATIC
  src/bootstrap/bootstrap.cc
  src/bootstrap/from_env.cc
  src/bootstrap/group.cc
  src/bootstrap/listener.cc
  src/bootstrap/setup_wait.cc
  src/bootstrap/socket.cc
  src/bootstrap/tcp.cc
  src/bootstrap/ticket.cc
  src/comm/communicator.cc
  src/comm/cpu/backend.cc
  src/comm/cpu/step_context.cc
  src/comm/diagnosis.cc
  src/comm/health/control_blocks.cc
  src/comm/health/heartbeat.cc
  src/comm/health/inspection.cc
  src/comm/health/recorder.cc
  src/comm/health/remote_monitor.cc
  src/comm/health/watchdog.cc
  src/comm/hooks.cc
  src/comm/membership/fabric.cc
  src/comm/membership/gpudirect_setup.cc
  src/comm/membership/join.cc
  src/comm/membership/membership.cc
  src/comm/membership/net_setup.cc
  src/comm/membership/nic_setup.cc
  src/comm/membership/recovery.cc
  src/comm/membership/regroup.cc
  src/comm/membership/shrinking.cc
  src/comm/membership/sleep.cc
  src/core/descriptor.cc
  src/core/system.cc
  src/core/tensor.cc
  src/core/tensor_checks.cc
  src/core/text.cc
  src/device/cpu/row_math.cc
  src/memory/arena.cc
  src/memory/host_memory.cc
  src/ops/moe/calls.cc
  src/ops/moe/checks/arguments.cc
  src/ops/moe/checks/errors.cc
  src/ops/moe/compat/extra_arguments.cc
  src/ops/moe/compat/route_checks.cc
  src/ops/moe/exchange.cc
  src/ops/moe/latency/combine_cpu.cc
  src/ops/moe/latency/dispatch_cpu.cc
  src/ops/moe/latency/metadata_writer_cpu.cc
  src/ops/moe/moe.cc
  src/ops/moe/outputs.cc
  src/ops/moe/plan/plan_cpu.cc
  src/ops/moe/plan/seats.cc
  src/ops/moe/runner_cpu.cc
  src/ops/moe/source/calls.cc
  src/ops/moe/source/steps_cpu.cc
  src/ops/moe/step_maker.cc
  src/ops/moe/throughput/combine_cpu.cc
  src/ops/moe/throughput/dispatch_cpu.cc
  src/transport/net/endpoint.cc
  src/transport/net/gateway.cc
  src/transport/net/locked_memory.cc
  src/transport/net/message_handler.cc
  src/transport/net/nic.cc
  src/transport/net/rdma_ports.cc
  src/transport/net/rdma_puts.cc
  src/transport/net/send_proxy.cc
  src/transport/net/topology.cc)
add_library(ferry::ferry ALIAS ferry)
set_target_properties(ferry PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(ferry PUBLIC cxx_std_20)
target_include_directories(
  ferry
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_compile_definitions(ferry PRIVATE FERRY_VERSION="${PROJECT_VERSION}")
target_link_libraries(ferry PRIVATE Threads::Threads)
if(FERRY_SANITIZE)
  target_link_options(ferry INTERFACE -fsanitize=address,undefined)
endif()

# A multiply and an add that the compiler fused by itself would give other bits than the GPU's.
set(ferry_flags -ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${FERRY_WERROR}>:-Werror>)
target_compile_options(ferry PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${ferry_flags}>")
set_source_files_properties(src/device/cpu/row_math.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                            COMPILE_OPTIONS $<IF:$<BOOL:${FERRY_SANITIZE}>,-O1,-O3>)
foreach(header algorithm atomic chrono functional map memory mutex optional set span sstream string thread vector)
  target_precompile_headers(ferry PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
endforeach()

include(cmake/cuda.cmake)
include(cmake/ucx.cmake)

# A wheel takes the component "python", so one build tree can serve both it and a C++ install.
if(FERRY_PYTHON)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)
  add_subdirectory(bindings)
endif()
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
include(cmake/install.cmake)

if(FERRY_TESTS)
  enable_testing()
  add_subdirectory(examples/cpp)
  add_subdirectory(tests/cpp)
endif()
