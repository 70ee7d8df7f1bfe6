cmake_minimum_required(VERSION 3.24)
project(slimgrad VERSION 0.1.0 LANGUAGES CXX)

option(SLIMGRAD_PYTHON "Build the Python extension" OFF)
option(SLIMGRAD_PACKAGE "Build that extension for an installed package, and not into the source tree" OFF)
option(SLIMGRAD_DEVELOP "Build the tests, examples and benchmarks" OFF)
set(SLIMGRAD_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
endif()
if(SLIMGRAD_SANITIZE)
  add_compile_options(-fsanitize=${SLIMGRAD_SANITIZE} -fno-sanitize=vptr -fno-sanitize-recover=all -O0 -g1)
  add_link_options(-fsanitize=${SLIMGRAD_SANITIZE})
endif()

include(cmake/SlimgradTorch.cmake)

# Recording an operator makes hundreds of small calls, which a shared library would otherwise neither inline nor bind.
set(SLIMGRAD_DIRECT_CALLS -fno-semantic-interposition -fvisibility-inlines-hidden -fno-plt)

include(cmake/SlimgradBuildSpeed.cmake)

# Gives a target the project's warnings, its private headers and PyTorch's common headers.
function(slimgrad_configure target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off -fPIC
                                           ${SLIMGRAD_DIRECT_CALLS})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF DEFINE_SYMBOL "")  # one set of flags
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  slimgrad_use_torch_headers(${target})
endfunction()

if(TARGET slimgrad_pch)
  slimgrad_configure(slimgrad_pch)
endif()

# A package's sources lie wherever it is installed, and a pattern would take a bracket in that path for its own.
string(REGEX REPLACE "([[*?])" "[\\1]" SLIMGRAD_ROOT_PATTERN "${PROJECT_SOURCE_DIR}")

# The planner is built without PyTorch, so that it can't come to depend on it.
file(GLOB plan_sources CONFIGURE_DEPENDS "${SLIMGRAD_ROOT_PATTERN}/src/plan/*.cpp")
add_library(slimgrad_plan OBJECT ${plan_sources})
target_compile_features(slimgrad_plan PUBLIC cxx_std_20)
target_compile_options(slimgrad_plan PRIVATE -Wall -Wextra -Wno-missing-field-initializers ${SLIMGRAD_DIRECT_CALLS})
target_include_directories(slimgrad_plan PUBLIC src)

file(GLOB cold_sources CONFIGURE_DEPENDS "${SLIMGRAD_ROOT_PATTERN}/src/profile/*.cpp"
                                         "${SLIMGRAD_ROOT_PATTERN}/src/toolkit/*.cpp")
add_library(slimgrad_cold OBJECT ${cold_sources})
target_include_directories(slimgrad_cold PRIVATE include)
target_link_libraries(slimgrad_cold PRIVATE slimgrad::torch)
slimgrad_configure(slimgrad_cold)
slimgrad_optimize_lightly(slimgrad_cold)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${SLIMGRAD_ROOT_PATTERN}/src/*.cpp")
list(REMOVE_ITEM sources ${plan_sources} ${cold_sources})
add_library(slimgrad SHARED ${sources} $<TARGET_OBJECTS:slimgrad_plan> $<TARGET_OBJECTS:slimgrad_cold>)
add_library(slimgrad::slimgrad ALIAS slimgrad)
target_include_directories(slimgrad PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(slimgrad PUBLIC slimgrad::torch PRIVATE ${CMAKE_DL_LIBS})
slimgrad_configure(slimgrad)
slimgrad_share_among_jobs(slimgrad)
include(cmake/SlimgradXxHash.cmake)
include(cmake/SlimgradCuda.cmake)

if(NOT SLIMGRAD_PACKAGE)
  include(cmake/SlimgradInstall.cmake)
endif()
if(SLIMGRAD_PYTHON)
  add_subdirectory(python)
endif()
if(SLIMGRAD_DEVELOP)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
endif()
