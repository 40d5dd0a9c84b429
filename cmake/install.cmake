# What `make install` and the .deb hold. The prefix may be chosen as late as `cmake --install`, so
# the package files find it from their own place.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS taper)
install(TARGETS taper_shared taper_static EXPORT taper INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/taper.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC RENAME copyright)
install(FILES README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)

file(RELATIVE_PATH libraries_to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/taper.pc.in taper.pc @ONLY)
install(FILES ${CMAKE_BINARY_DIR}/taper.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/taper)
set_target_properties(taper_shared PROPERTIES EXPORT_NAME taper)
set_target_properties(taper_static PROPERTIES EXPORT_NAME static)
install(EXPORT taper NAMESPACE taper:: FILE taper-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(taper-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/taper-config.cmake ${CMAKE_BINARY_DIR}/taper-config-version.cmake
        DESTINATION ${package_folder})

# A program writes these from the table of options, so it must be able to run here.
if(NOT CMAKE_CROSSCOMPILING OR CMAKE_CROSSCOMPILING_EMULATOR)
  add_executable(write_manuals packaging/write_manuals.c src/cli/help.c)
  target_link_libraries(write_manuals PRIVATE internal)
  add_custom_command(
    OUTPUT taper.1 taper.bash taper.zsh
    COMMAND write_manuals ${CMAKE_SOURCE_DIR}/packaging
    DEPENDS write_manuals packaging/taper.1 packaging/taper.bash packaging/taper.zsh)
  add_custom_target(manuals ALL DEPENDS taper.1 taper.bash taper.zsh)
  set(data ${CMAKE_INSTALL_DATADIR})
  install(FILES ${CMAKE_BINARY_DIR}/taper.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
  install(FILES ${CMAKE_BINARY_DIR}/taper.bash DESTINATION ${data}/bash-completion/completions RENAME taper)
  install(FILES ${CMAKE_BINARY_DIR}/taper.zsh DESTINATION ${data}/zsh/site-functions RENAME _taper)
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The taper developers" CACHE STRING "The .deb's maintainer")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Runs, trains and quantizes PyTorch models without Python")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "taper compiles the .pt2 files that torch.export writes to fused native kernels.\nThis package has the command, the C library and its header.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
# Kernels are compiled and linked when a model first runs, and taper.h includes DLPack's header.
# libtiff is opened at run time, so dpkg-shlibdeps does not see it.
set(CPACK_DEBIAN_PACKAGE_DEPENDS
    "gcc | clang | c-compiler, libc6-dev | libc-dev, libdlpack-dev, libtiff6")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS
    "libzip-dev, zlib1g-dev, libjpeg-dev, libpng-dev, libwebp-dev, libgif-dev, libstb-dev, libutf8proc-dev, libmd-dev")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
include(CPack)
