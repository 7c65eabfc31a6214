cmake_minimum_required(VERSION 3.24)
project(ferry_example LANGUAGES CXX)

# Inside Ferry's own build the target exists already.
if(NOT TARGET ferry::ferry)
  find_package(ferry REQUIRED)
endif()

add_executable(round_trip round_trip.cc)
target_link_libraries(round_trip PRIVATE ferry::ferry)
