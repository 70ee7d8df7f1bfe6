# PyTorch's headers take most of each file's time, so files are compiled in batches, in one of two ways.
#
# A developer rebuilds often, and gets small batches and precompiled headers. A package is built once. There, nothing
# can run while the headers are precompiled, and each batch still spends seconds on their templates, so it gets about
# one large batch for each job and no precompiled headers. The headers and the flags are the same in both.

set(SLIMGRAD_JOBS 2 CACHE STRING "With SLIMGRAD_PACKAGE, how many compilers will run at once")
set(SLIMGRAD_TORCH_HEADERS torch/autograd.h torch/library.h torch/nn.h)

if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()

if(SLIMGRAD_PACKAGE)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)  # a target is one batch
else()
  file(CONFIGURE OUTPUT pch.cpp CONTENT "")
  add_library(slimgrad_pch OBJECT "${PROJECT_BINARY_DIR}/pch.cpp")
  target_link_libraries(slimgrad_pch PRIVATE slimgrad::torch)
endif()

function(slimgrad_use_torch_headers target)
  foreach(header ${SLIMGRAD_TORCH_HEADERS})
    if(SLIMGRAD_PACKAGE)
      target_compile_options(${target} PRIVATE "SHELL:-include ${header}")
    elseif(target STREQUAL slimgrad_pch)
      target_precompile_headers(${target} PRIVATE <${header}>)
    endif()
  endforeach()
  if(NOT SLIMGRAD_PACKAGE AND NOT target STREQUAL slimgrad_pch)
    target_precompile_headers(${target} REUSE_FROM slimgrad_pch)
  endif()
endfunction()

# For code that is mostly PyTorch's and pybind11's templates, and that has no inner loop. It compiles a quarter faster.
function(slimgrad_optimize_lightly target)
  if(NOT SLIMGRAD_SANITIZE)  # that build isn't optimised at all, and clang refuses headers that were precompiled so
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  endif()
endfunction()

# The two lightly optimised targets take a job each. A single batch would take too much memory.
function(slimgrad_share_among_jobs target)
  if(NOT SLIMGRAD_PACKAGE)
    return()
  endif()
  math(EXPR batches "${SLIMGRAD_JOBS} - 2")
  if(batches LESS 2)
    set(batches 2)
  endif()
  get_target_property(sources ${target} SOURCES)
  list(LENGTH sources count)
  math(EXPR size "(${count} + ${batches} - 1) / ${batches}")
  set_target_properties(${target} PROPERTIES UNITY_BUILD_BATCH_SIZE ${size})
endfunction()
