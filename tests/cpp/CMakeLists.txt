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
if(SLIMGRAD_SANITIZE)  # unlike the rest, these are quick to compile and slow to run
  target_compile_options(slimgrad_plan PRIVATE -O1)
  target_compile_options(plan_test PRIVATE -O1)
endif()

file(GLOB_RECURSE tests CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM tests ${plan_tests})
find_package(Python REQUIRED COMPONENTS Interpreter)
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md"
                                  "${PROJECT_SOURCE_DIR}/docs/dev/*.md")
add_custom_command(OUTPUT docs_test.cpp
  COMMAND Python::Interpreter "${PROJECT_SOURCE_DIR}/tools/doc_snippets.py" docs_test.cpp
  DEPENDS ${pages} "${PROJECT_SOURCE_DIR}/tools/doc_snippets.py")
set_source_files_properties(docs_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -Wno-unused)
add_executable(slimgrad_test ${tests} docs_test.cpp)
target_include_directories(slimgrad_test PRIVATE .)
target_link_libraries(slimgrad_test PRIVATE slimgrad GTest::gtest_main)
slimgrad_configure(slimgrad_test)
add_test(NAME library COMMAND slimgrad_test)

add_subdirectory(../accelerator "${PROJECT_BINARY_DIR}/tests/accelerator")
