# One program for each folder that has a main.cpp.
file(GLOB mains CONFIGURE_DEPENDS */main.cpp)
foreach(main ${mains})
  cmake_path(GET main PARENT_PATH folder)
  cmake_path(GET folder FILENAME name)
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.cpp")
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE slimgrad::slimgrad)
  slimgrad_configure(${name})
endforeach()

# Without zlib, the data set must be unpacked first.
find_package(ZLIB QUIET)
if(ZLIB_FOUND)
  target_link_libraries(fashion_resnet PRIVATE ZLIB::ZLIB)
  set_source_files_properties(fashion_resnet/idx.cpp PROPERTIES COMPILE_DEFINITIONS HAVE_ZLIB SKIP_PRECOMPILE_HEADERS ON)
endif()
