find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
slimgrad_find_torch_library(torch_python)

# pybind11 is the copy among PyTorch's headers: only that one is sure to share PyTorch's registered types.
file(GLOB sources CONFIGURE_DEPENDS "${SLIMGRAD_ROOT_PATTERN}/python/bindings/*.cpp")
Python_add_library(_C MODULE WITH_SOABI ${sources})
target_link_libraries(_C PRIVATE slimgrad "${SLIMGRAD_torch_python_LIBRARY}")
slimgrad_configure(_C)
slimgrad_optimize_lightly(_C)
target_compile_options(_C PRIVATE -Wno-attributes)  # pybind11's types are hidden, and ours may hold them

if(SLIMGRAD_PACKAGE)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS _C slimgrad LIBRARY DESTINATION . COMPONENT python)
else()  # into the source tree, with the name of its PyTorch, which slimgrad/_native.py reads before loading it
  set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/slimgrad")
  find_path(torch_package version.py PATHS ${SLIMGRAD_TORCH_LIBRARY_HINTS} NO_DEFAULT_PATH NO_CACHE REQUIRED)
  add_custom_command(TARGET _C POST_BUILD
    COMMAND Python::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/slimgrad/_build/identity.py" "${torch_package}"
            > "$<TARGET_FILE:_C>.txt"
    VERBATIM)
endif()
