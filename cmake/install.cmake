# A relocatable CMake package, and a CPack archive of it.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_DATADIR}/cmake/tileweld)
list(TRANSFORM tileweld_all_operators PREPEND tileweld_ OUTPUT_VARIABLE operator_targets)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/tileweld-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)

install(TARGETS tileweld_tileweld ${operator_targets} EXPORT tileweld-targets)
install(EXPORT tileweld-targets NAMESPACE tileweld:: DESTINATION ${package_folder})
install(FILES cmake/tileweld-config.cmake ${PROJECT_BINARY_DIR}/tileweld-config-version.cmake
        DESTINATION ${package_folder})
install(DIRECTORY include/tileweld TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/tileweld)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME tileweld-${PROJECT_VERSION})
  include(CPack)
endif()
