cmake_minimum_required(VERSION 3.24)
project(ferry VERSION 0.1.0 LANGUAGES CXX)

set(FERRY_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO (if nvcc is found)")
set(FERRY_UCX AUTO CACHE STRING "Reach other nodes: ON, OFF, or AUTO (if the headers of UCX are found)")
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
  src/core/descriptor.cc
  src/core/system.cc
  src/core/tensor.cc
  src/core/text.cc
  src/group/from_env.cc
  src/group/group.cc
  src/group/lobby.cc
  src/group/setup_wait.cc
  src/group/socket.cc
  src/group/star.cc
  src/group/tcp.cc
  src/group/ticket.cc
  src/network/inbox.cc
  src/network/nic.cc
  src/network/port.cc
  src/network/topology.cc
  src/window/arena.cc
  src/window/host_memory.cc
  src/backends/direct_rows.cc
  src/backends/gateway.cc
  src/backends/porter.cc
  src/backends/cpu/backend.cc
  src/backends/cpu/manifest_writer.cc
  src/backends/cpu/meeting.cc
  src/backends/cpu/plan.cc
  src/backends/cpu/ring_combine.cc
  src/backends/cpu/ring_dispatch.cc
  src/backends/cpu/row_math.cc
  src/backends/cpu/slot_combine.cc
  src/backends/cpu/slot_dispatch.cc
  src/exchange/arguments.cc
  src/exchange/boards.cc
  src/exchange/bulletin.cc
  src/exchange/calls.cc
  src/exchange/carrying_on.cc
  src/exchange/correspondent.cc
  src/exchange/diagnosis.cc
  src/exchange/docking.cc
  src/exchange/endpoint.cc
  src/exchange/exchange.cc
  src/exchange/extra_arguments.cc
  src/exchange/fabric.cc
  src/exchange/hooks.cc
  src/exchange/inspection.cc
  src/exchange/joining.cc
  src/exchange/membership.cc
  src/exchange/outputs.cc
  src/exchange/recorder.cc
  src/exchange/regrouping.cc
  src/exchange/route_checks.cc
  src/exchange/seats.cc
  src/exchange/shrinking.cc
  src/exchange/spanning.cc
  src/exchange/step_maker.cc
  src/exchange/tensor_checks.cc
  src/exchange/watchdog.cc)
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
set_source_files_properties(src/backends/cpu/row_math.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON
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
