# libtaper.so and libtaper.a, and their installation. Both are made from one object file that holds
# the API and whatever it reaches, with only taper_ symbols left global, so that names such as
# arena_create cannot collide with a user's.
include(GNUInstallDirs)
set(abi_version 1) # Changes only if a program linked with an older release would break.

set(api_objects "$<FILTER:$<TARGET_OBJECTS:objects>,INCLUDE,objects.dir/src/api/>")
add_custom_command(
  OUTPUT library.o
  COMMAND ${CMAKE_LINKER} -r -o library-open.o "${api_objects}" $<TARGET_FILE:internal>
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=taper_* library-open.o library.o
  DEPENDS internal
  COMMAND_EXPAND_LISTS VERBATIM)
add_custom_target(library_object DEPENDS library.o) # or both libraries would race to make it

add_library(taper_shared SHARED library.o)
add_library(taper_static STATIC library.o)
add_dependencies(taper_shared library_object)
add_dependencies(taper_static library_object)
set_target_properties(taper_shared taper_static PROPERTIES OUTPUT_NAME taper LINKER_LANGUAGE C)
set_target_properties(taper_shared PROPERTIES SOVERSION ${abi_version}
                                              VERSION ${abi_version}.${PROJECT_VERSION})
target_link_options(taper_shared PRIVATE LINKER:--as-needed)
target_link_libraries(taper_shared PRIVATE ${dependencies})

# The prefix may be chosen as late as `cmake --install`, so the file finds it from its own place.
file(RELATIVE_PATH libraries_to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/taper.pc.in taper.pc @ONLY)
install(TARGETS taper_shared taper_static)
install(FILES include/taper.h TYPE INCLUDE)
install(FILES ${CMAKE_BINARY_DIR}/taper.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
if(TARGET taper)
  install(TARGETS taper)
endif()
