# Copies into FOLDER the Python files that it takes from SOURCES, and the libraries that its programs need.
file(GET_RUNTIME_DEPENDENCIES
  EXECUTABLES ${FOLDER}/taper ${FOLDER}/check_kernels
  RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^(ld-linux|lib(c|m|dl|rt|pthread)\\.so)")
foreach(library ${libraries})
  get_filename_component(name ${library} NAME)
  configure_file(${library} ${FOLDER}/lib/${name} COPYONLY) # no links, which some copies lose
endforeach()
file(GLOB scripts ${SOURCES}/bench/gpu_check/*.py)
file(COPY ${scripts} DESTINATION ${FOLDER})
if(EXISTS ${FOLDER}/python/taper)
  file(GLOB modules ${SOURCES}/python/taper/*.py)
  file(COPY ${modules} DESTINATION ${FOLDER}/python/taper)
endif()
