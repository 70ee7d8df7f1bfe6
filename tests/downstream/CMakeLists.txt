# A project that uses slimgrad: the installed one, or with -DFETCH_FROM=<git URL>, one that it builds itself.
cmake_minimum_required(VERSION 3.24)
project(downstream LANGUAGES CXX)

if(FETCH_FROM)
  include(FetchContent)
  FetchContent_Declare(slimgrad GIT_REPOSITORY "${FETCH_FROM}" GIT_TAG main)
  FetchContent_MakeAvailable(slimgrad)
else()
  find_package(slimgrad 0.1 REQUIRED)
endif()

add_executable(downstream main.cpp)
target_link_libraries(downstream PRIVATE slimgrad::slimgrad)
