include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  FIND_PACKAGE_ARGS)  # the system's copy, where there is one
FetchContent_MakeAvailable(GTest)

file(GLOB plan_tests CONFIGURE_DEPENDS plan/*.cpp)
add_executable(plan_test ${plan_tests})
target_link_libraries(plan_test PRIVATE slimgrad_plan GTest::gtest_main)
add_test(NAME plan COMMAND plan_test)

file(GLOB_RECURSE tests CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM tests ${plan_tests})
add_executable(slimgrad_test ${tests})
target_include_directories(slimgrad_test PRIVATE .)
target_link_libraries(slimgrad_test PRIVATE slimgrad GTest::gtest_main)
slimgrad_configure(slimgrad_test)
add_test(NAME library COMMAND slimgrad_test)
