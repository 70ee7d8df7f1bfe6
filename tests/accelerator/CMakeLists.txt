# Loading the library makes the test accelerator the accelerator of the process, so its tests run in their own.
file(GLOB sources CONFIGURE_DEPENDS device/*.cpp)
add_library(test_accelerator SHARED ${sources})
target_link_libraries(test_accelerator PUBLIC slimgrad::torch)
slimgrad_configure(test_accelerator)

add_executable(accelerator_test accelerator_test.cpp)
target_link_libraries(accelerator_test PRIVATE slimgrad test_accelerator GTest::gtest_main)
slimgrad_configure(accelerator_test)
add_test(NAME accelerator COMMAND accelerator_test)
if(SLIMGRAD_SANITIZE)
  # At exit, autograd stops its device threads but doesn't join them. LeakSanitizer no longer scans a thread that is
  # ending, and reports its thread-specific data as leaked. With no time to wait, autograd leaves them running.
  set_tests_properties(accelerator PROPERTIES ENVIRONMENT TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT=0)
endif()
