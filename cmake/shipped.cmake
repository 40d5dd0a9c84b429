# The files of src/ that `taper compile` copies into every standalone library. They become the table
# shipped_files, and may need nothing but each other, libc, libm and threads.
set(shipped_patterns
    runtime/* execute/* standalone/shipped/*
    base/arena.* base/clock.h base/dtype.* base/error.* base/integer.h base/limits.h base/map.h
    base/tensor.* base/text.* graph/expr.h graph/expr_internal.h graph/expr_read.c
    graph/graph.h graph/ops.def graph/ops.h graph/signature.* graph/type.h graph/weight.h)

if(CMAKE_SCRIPT_MODE_FILE) # as the build runs it
  list(TRANSFORM shipped_patterns PREPEND ${SOURCES}/)
  file(GLOB paths RELATIVE ${SOURCES} ${shipped_patterns})
  set(source "#include \"standalone/writer.h\"\nconst ShippedFile shipped_files[] = {\n")
  foreach(path ${paths})
    file(READ ${SOURCES}/${path} hex HEX)
    string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${hex}")
    string(APPEND source "{\"${path}\", \"${bytes}\"},\n")
  endforeach()
  file(WRITE shipped.c "${source}{0}};\n")
  return()
endif()

list(TRANSFORM shipped_patterns PREPEND src/)
file(GLOB shipped CONFIGURE_DEPENDS ${shipped_patterns})
add_custom_command(
  OUTPUT shipped.c
  COMMAND ${CMAKE_COMMAND} -DSOURCES=${CMAKE_SOURCE_DIR}/src -P ${CMAKE_CURRENT_LIST_FILE}
  DEPENDS ${shipped} ${CMAKE_CURRENT_LIST_FILE})

if(TAPER_TESTS) # taper does not link these, but they get its warnings and its lint
  file(GLOB templates CONFIGURE_DEPENDS src/standalone/shipped/*.c)
  add_library(shipped_templates OBJECT ${templates} tests/c/tools/drive.c)
  target_include_directories(shipped_templates PRIVATE src/standalone/shipped)
endif()
