# Adds the CUDA backend to the target `ferry`, or what stands in for it. Sets FERRY_HAS_CUDA.

set(FERRY_HAS_CUDA OFF)
if(FERRY_CUDA)
  find_package(CUDAToolkit 12.5 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    set(FERRY_HAS_CUDA ON)
  elseif(NOT FERRY_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "FERRY_CUDA is ON, but nvcc 12.5 or later was not found; put it on PATH")
  endif()
endif()

if(NOT FERRY_HAS_CUDA)
  message(STATUS "Ferry: building for CPUs only")
  target_sources(ferry PRIVATE src/comm/no_cuda.cc)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # "90" brings PTX too, which the driver compiles for any later card.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
enable_language(CUDA)

# Adds kernels that take steps to `target`. They are compiled twice, so that one node pays nothing for the network.
function(ferry_add_step_kernels target)
  add_library(${target}_across_nodes OBJECT ${ARGN})
  target_compile_definitions(${target}_across_nodes PRIVATE FERRY_ACROSS_NODES)
  target_sources(${target} PRIVATE ${ARGN} $<TARGET_OBJECTS:${target}_across_nodes>)
  set(flags -std=c++20 $<$<BOOL:${FERRY_WERROR}>:-Werror=all-warnings>)
  foreach(each ${target} ${target}_across_nodes)
    target_include_directories(${each} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
    target_compile_definitions(${each} PRIVATE FERRY_LINK_MODEL_NS=${FERRY_LINK_MODEL_NS})
    target_compile_features(${each} PRIVATE cxx_std_20)
    target_compile_options(${each} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
    set_target_properties(${each} PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" POSITION_INDEPENDENT_CODE ON)
  endforeach()
endfunction()

set(ferry_step_kernels
    src/comm/cuda/barrier.cu
    src/ops/moe/compat/shrink.cu
    src/ops/moe/latency/combine.cu
    src/ops/moe/latency/dispatch.cu
    src/ops/moe/throughput/combine.cu
    src/ops/moe/throughput/dispatch.cu)
set(ferry_other_kernels src/ops/moe/latency/fast/launch.cu src/ops/moe/compat/survey.cu src/ops/moe/reduce.cu
                        src/ops/moe/source/launch.cu)
ferry_add_step_kernels(ferry ${ferry_step_kernels})
target_sources(ferry PRIVATE src/memory/cuda_driver.cc src/comm/cuda/backend.cc src/device/cuda/probe.cc
                             src/ops/moe/runner_cuda.cc ${ferry_other_kernels})
if(FERRY_CUDA_UNITY)
  set_target_properties(ferry ferry_across_nodes PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${ferry_step_kernels} ${ferry_other_kernels} PROPERTIES UNITY_GROUP kernels)
endif()

list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^([0-9]+).*" "sm_\\1" OUTPUT_VARIABLE ferry_architectures)
list(JOIN ferry_architectures " " ferry_architectures)
target_compile_definitions(ferry PRIVATE FERRY_HAS_CUDA FERRY_CUDA_ARCHITECTURES="${ferry_architectures}")

# NVTX is only headers. It loads a profiler's library if one is attached.
target_compile_definitions(ferry PRIVATE FERRY_NVTX)
target_link_libraries(ferry PRIVATE ${CMAKE_DL_LIBS})

# Static, so that the library loads with no toolkit and no driver installed.
target_link_libraries(ferry PRIVATE CUDA::cudart_static)
