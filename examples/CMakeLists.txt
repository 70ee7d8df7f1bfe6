# Builds the program in the folder `name`. Further arguments are the libraries that it needs.
function(slimgrad_example name)
  file(GLOB sources CONFIGURE_DEPENDS "${name}/*.cpp")
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE slimgrad::slimgrad ${ARGN})
  slimgrad_configure(${name})
endfunction()

slimgrad_example(byte_gpt)  # `make demo` runs it, so it needs nothing but LibTorch

find_package(CLI11 2 QUIET)
find_package(ZLIB QUIET)
if(CLI11_FOUND AND ZLIB_FOUND)
  slimgrad_example(fashion_resnet CLI11::CLI11 ZLIB::ZLIB)
else()
  message(NOTICE "Skipping the example fashion_resnet, which needs CLI11 and zlib (libcli11-dev, zlib1g-dev).")
endif()
