# Defines the imported target slimgrad::torch.
#
# PyTorch's own find_package(Torch) fails on a CUDA wheel without a CUDA toolkit, which is what most users have.
# This looks in SLIMGRAD_TORCH_DIR, else at the torch that Python_EXECUTABLE imports, else in CMAKE_PREFIX_PATH,
# and knows the layouts of pip, conda and the LibTorch archives.

if(TARGET slimgrad::torch)
  return()
endif()

set(SLIMGRAD_TORCH_DIR "" CACHE PATH "The folder that holds LibTorch's include/ and lib/")
set(_torch_roots ${SLIMGRAD_TORCH_DIR})
if(NOT _torch_roots)
  find_package(Python QUIET COMPONENTS Interpreter)
  if(Python_EXECUTABLE)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u, sys; print(*u.find_spec('torch').submodule_search_locations, sys.base_prefix, sep=';')"
      OUTPUT_VARIABLE _torch_roots OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endif()

if(_torch_roots)
  find_path(SLIMGRAD_TORCH_INCLUDE_DIR ATen/ATen.h PATHS ${_torch_roots} PATH_SUFFIXES include NO_DEFAULT_PATH)
else()
  find_path(SLIMGRAD_TORCH_INCLUDE_DIR ATen/ATen.h)
endif()
if(NOT SLIMGRAD_TORCH_INCLUDE_DIR)
  message(FATAL_ERROR "slimgrad: LibTorch was not found. Set Python_EXECUTABLE to an interpreter that has torch, "
                      "or SLIMGRAD_TORCH_DIR to the folder that holds LibTorch's include/ and lib/.")
endif()

set(_torch_header "${SLIMGRAD_TORCH_INCLUDE_DIR}/torch/headeronly/version.h")
if(NOT EXISTS "${_torch_header}")
  set(_torch_header "${SLIMGRAD_TORCH_INCLUDE_DIR}/torch/csrc/api/include/torch/version.h")
endif()
file(STRINGS "${_torch_header}" SLIMGRAD_TORCH_VERSION REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM SLIMGRAD_TORCH_VERSION REPLACE "[^0-9]" "")
list(JOIN SLIMGRAD_TORCH_VERSION "." SLIMGRAD_TORCH_VERSION)
if(SLIMGRAD_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "slimgrad needs LibTorch 2.11 or later, but ${SLIMGRAD_TORCH_INCLUDE_DIR} has "
                      "${SLIMGRAD_TORCH_VERSION}.")
endif()

add_library(slimgrad::torch INTERFACE IMPORTED GLOBAL)
set_target_properties(slimgrad::torch PROPERTIES SLIMGRAD_TORCH_VERSION "${SLIMGRAD_TORCH_VERSION}")
target_include_directories(slimgrad::torch INTERFACE
  "${SLIMGRAD_TORCH_INCLUDE_DIR}" "${SLIMGRAD_TORCH_INCLUDE_DIR}/torch/csrc/api/include")
target_compile_features(slimgrad::torch INTERFACE cxx_std_20)
cmake_path(GET SLIMGRAD_TORCH_INCLUDE_DIR PARENT_PATH _torch_prefix)
set(SLIMGRAD_TORCH_LIBRARY_HINTS "${_torch_prefix}" ${_torch_roots})

# Looks only beside the headers. CMake's usual places, CMAKE_PREFIX_PATH first, may hold another PyTorch.
function(slimgrad_find_torch_library name)
  find_library(SLIMGRAD_${name}_LIBRARY ${name} PATHS ${SLIMGRAD_TORCH_LIBRARY_HINTS}
               PATH_SUFFIXES lib lib64 "lib/${CMAKE_LIBRARY_ARCHITECTURE}" NO_DEFAULT_PATH REQUIRED)
endfunction()

foreach(_name torch torch_cpu c10)
  slimgrad_find_torch_library(${_name})
endforeach()
# Nothing refers to libtorch by symbol, but loading it is what registers the accelerators.
target_link_libraries(slimgrad::torch INTERFACE
  "-Wl,--push-state,--no-as-needed" "${SLIMGRAD_torch_LIBRARY}" "-Wl,--pop-state"
  "${SLIMGRAD_torch_cpu_LIBRARY}" "${SLIMGRAD_c10_LIBRARY}")
# A CUDA wheel finds its own dependencies at run time; the linker needn't.
target_link_options(slimgrad::torch INTERFACE "-Wl,--allow-shlib-undefined")
