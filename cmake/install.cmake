include(CMakePackageConfigHelpers)

set(ferry_config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ferry)
install(TARGETS ferry EXPORT ferry-targets)
install(DIRECTORY include/ferry TYPE INCLUDE)
install(EXPORT ferry-targets NAMESPACE ferry:: DESTINATION ${ferry_config_dir})

configure_package_config_file(cmake/ferry-config.cmake.in ferry-config.cmake
                              INSTALL_DESTINATION ${ferry_config_dir})
write_basic_package_version_file(ferry-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ferry-config.cmake ${PROJECT_BINARY_DIR}/ferry-config-version.cmake
        DESTINATION ${ferry_config_dir})
