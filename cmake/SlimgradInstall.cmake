# `cmake --install`: the library, its headers, and the files that find_package(slimgrad) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/slimgrad")
set_target_properties(slimgrad PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)  # LibTorch is rarely in a system folder
install(TARGETS slimgrad EXPORT slimgrad INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/slimgrad TYPE INCLUDE)
install(EXPORT slimgrad NAMESPACE slimgrad:: FILE slimgradTargets.cmake DESTINATION "${package_dir}")

configure_file(cmake/slimgradConfig.cmake.in slimgradConfig.cmake @ONLY)
write_basic_package_version_file(slimgradConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/SlimgradTorch.cmake "${PROJECT_BINARY_DIR}/slimgradConfig.cmake"
              "${PROJECT_BINARY_DIR}/slimgradConfigVersion.cmake"
        DESTINATION "${package_dir}")
