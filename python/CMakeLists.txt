find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_library(SLIMGRAD_torch_python_LIBRARY torch_python HINTS ${SLIMGRAD_TORCH_LIBRARY_HINTS} PATH_SUFFIXES lib REQUIRED)

# pybind11 is the copy among PyTorch's headers: only that one is sure to share PyTorch's registered types.
file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
Python_add_library(_C MODULE WITH_SOABI ${sources})
target_link_libraries(_C PRIVATE slimgrad "${SLIMGRAD_torch_python_LIBRARY}")
slimgrad_configure(_C)
target_compile_options(_C PRIVATE -Wno-attributes)  # pybind11's types are hidden, and ours may hold them

if(NOT SKBUILD)  # into the source tree, unless pip is making a wheel
  set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/slimgrad")
endif()
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS _C slimgrad LIBRARY DESTINATION slimgrad COMPONENT python EXCLUDE_FROM_ALL)
