# Adds the CUDA kernels to the target slimgrad, if PyTorch has CUDA and an nvcc is found that can build them.
#
# nvcc is called directly: enable_language(CUDA) is fatal with an nvcc that doesn't suit the host compiler, and would
# reach into a project that has this one as a subdirectory.

set(SLIMGRAD_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (where they can be of use), ON (or fail) or OFF")
set(SLIMGRAD_CUDA_ARCH all-major CACHE STRING "nvcc's -arch, such as native or sm_90")

# Sets `obstacle`, or else `nvcc_command` and `runtime`.
function(slimgrad_find_nvcc)
  find_library(torch_cuda torch_cuda HINTS ${SLIMGRAD_TORCH_LIBRARY_HINTS} PATH_SUFFIXES lib NO_DEFAULT_PATH NO_CACHE)
  if(NOT torch_cuda AND SLIMGRAD_CUDA STREQUAL AUTO)
    set(obstacle "this PyTorch has no CUDA" PARENT_SCOPE)
    return()
  endif()

  file(GLOB from_pip "${SLIMGRAD_TORCH_INCLUDE_DIR}/../../nvidia/cu*")
  find_program(SLIMGRAD_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS ${from_pip} /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT SLIMGRAD_NVCC)
    set(obstacle "nvcc was not found" PARENT_SCOPE)
    return()
  endif()

  # A static runtime looks for the driver only at the first launch, so the library loads where there is none.
  file(REAL_PATH "${SLIMGRAD_NVCC}" nvcc)
  cmake_path(GET nvcc PARENT_PATH bin)
  find_library(cudart libcudart_static.a HINTS "${bin}/.." PATH_SUFFIXES lib64 lib NO_CACHE)
  if(NOT cudart)
    set(obstacle "${nvcc} has no libcudart_static.a" PARENT_SCOPE)
    return()
  endif()

  set(command "${nvcc}" -ccbin "${CMAKE_CXX_COMPILER}" -std=c++17 -O2 -Xcompiler=-fPIC -Wno-deprecated-gpu-targets
              "-arch=${SLIMGRAD_CUDA_ARCH}" "-I${PROJECT_SOURCE_DIR}/src")
  if(NOT "${command}" STREQUAL "${SLIMGRAD_NVCC_THAT_WORKS}")
    file(CONFIGURE OUTPUT nvcc_probe.cu CONTENT
         "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n__global__ void probe(__half*, __nv_bfloat16*) {}\n")
    execute_process(COMMAND ${command} -c nvcc_probe.cu WORKING_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}"
                    RESULT_VARIABLE failure OUTPUT_VARIABLE output ERROR_VARIABLE output)
    if(failure)
      set(obstacle "${nvcc} fails with ${CMAKE_CXX_COMPILER}: ${failure}\n${output}" PARENT_SCOPE)
      return()
    endif()
    set(SLIMGRAD_NVCC_THAT_WORKS "${command}" CACHE INTERNAL "")
  endif()
  set(nvcc_command ${command} PARENT_SCOPE)
  set(runtime "${cudart}" PARENT_SCOPE)
endfunction()

function(slimgrad_add_cuda_kernels)
  set(obstacle "")
  slimgrad_find_nvcc()
  if(obstacle AND SLIMGRAD_CUDA STREQUAL AUTO)
    message(NOTICE "slimgrad: building without CUDA kernels, since ${obstacle}")
    return()
  elseif(obstacle)
    message(FATAL_ERROR "slimgrad: SLIMGRAD_CUDA is ${SLIMGRAD_CUDA}, but ${obstacle}")
  endif()

  set(folder "${PROJECT_SOURCE_DIR}/src/kernels/cuda")
  add_custom_command(OUTPUT cuda_launch.o
    COMMAND ${nvcc_command} -c "${folder}/launch.cu" -o cuda_launch.o
    DEPENDS "${folder}/launch.cu" "${folder}/launch.h" "${folder}/job.h"
    COMMENT "Building CUDA object cuda_launch.o" VERBATIM)
  target_sources(slimgrad PRIVATE cuda_launch.o)
  target_link_libraries(slimgrad PRIVATE "${runtime}" ${CMAKE_DL_LIBS} rt pthread)
  target_link_options(slimgrad PRIVATE "LINKER:--exclude-libs,libcudart_static.a")  # PyTorch keeps its own runtime
  target_compile_definitions(slimgrad PRIVATE SLIMGRAD_WITH_CUDA)
endfunction()

if(SLIMGRAD_CUDA)
  slimgrad_add_cuda_kernels()
endif()
