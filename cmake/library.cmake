# libtaper.so and libtaper.a. Both are made from one object file that holds the API and whatever it
# reaches, with only taper_ symbols left global, so that names such as arena_create cannot collide
# with a user's.
set(abi_version 1) # Changes only if a program linked with an older release would break.

set(api_objects "$<FILTER:$<TARGET_OBJECTS:objects>,INCLUDE,/src/api/[^/]*[.]c[.]o>")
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
# Plain libraries, since the installed CMake package cannot refer to this build's imported targets.
target_link_libraries(taper_static INTERFACE ${LIBRARIES_LDFLAGS} m ${CMAKE_DL_LIBS} -pthread)
