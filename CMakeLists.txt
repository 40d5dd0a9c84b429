cmake_minimum_required(VERSION 3.16)
project(taper VERSION 0.1.0 LANGUAGES C)

option(TAPER_TESTS "Build the C tests (needs cmocka)" OFF)
option(TAPER_PYTHON_PACKAGE "Build the Python package in python/ of the build folder" OFF)
option(TAPER_WERROR "Treat warnings as errors" OFF)
set(TAPER_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")
set(TAPER_TEST_CACHE ${CMAKE_BINARY_DIR}/cache CACHE PATH "Where the C tests keep their kernels")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes
                    -ffp-contract=off $<$<BOOL:${TAPER_WERROR}>:-Werror>)
add_compile_definitions(_GNU_SOURCE TAPER_VERSION="${PROJECT_VERSION}")
include_directories(include src)
if(TAPER_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${TAPER_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${TAPER_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET libzip zlib libjpeg libpng libwebpdemux
                  libwebp libgif stb libutf8proc libmd)
pkg_check_modules(TIFF REQUIRED libtiff-4) # only its headers: src/data/tiff.c opens it
include_directories(SYSTEM ${TIFF_INCLUDE_DIRS})
set(dependencies PkgConfig::LIBRARIES Threads::Threads m ${CMAKE_DL_LIBS})

# The fixed text of generated code, src/codegen/prelude/NAME.h, becomes the string prelude_NAME.
file(GLOB preludes CONFIGURE_DEPENDS src/codegen/prelude/*.h)
add_custom_command(
  OUTPUT preludes.c
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_SOURCE_DIR}/src/codegen/prelude -DOUTPUT=preludes.c
          -P ${CMAKE_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${preludes} cmake/embed.cmake)

include(cmake/shipped.cmake)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/(cli|ranks/mpi|standalone/shipped)/[^/]*$")
add_library(objects OBJECT ${library_sources} ${CMAKE_BINARY_DIR}/preludes.c
                           ${CMAKE_BINARY_DIR}/shipped.c)
target_link_libraries(objects PRIVATE ${dependencies})

# With every symbol, since the tests use private headers.
add_library(internal STATIC $<TARGET_OBJECTS:objects>)
target_link_libraries(internal PUBLIC ${dependencies})

file(GLOB command_sources CONFIGURE_DEPENDS src/cli/*.c)
if(command_sources)
  add_library(command_objects OBJECT ${command_sources})
  target_link_libraries(command_objects PRIVATE ${dependencies})
  add_executable(taper $<TARGET_OBJECTS:command_objects>)
  target_link_libraries(taper PRIVATE internal)
endif()

include(cmake/library.cmake)
include(cmake/mpi.cmake)
include(cmake/install.cmake)
if(TAPER_PYTHON_PACKAGE)
  include(cmake/python.cmake)
endif()

if(TAPER_TESTS)
  enable_testing()
  pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
  file(GLOB support_sources CONFIGURE_DEPENDS tests/c/support/*.c)
  add_library(test_support STATIC ${support_sources})
  target_include_directories(test_support PUBLIC tests/c)
  target_compile_definitions(test_support PUBLIC TEST_ROOT="${CMAKE_SOURCE_DIR}/tests"
                                                 STAND_IN_FOLDER="${CMAKE_BINARY_DIR}/stand-in")
  target_link_libraries(test_support PUBLIC internal PkgConfig::CMOCKA)
  foreach(tool rank_jobs rewrite step_binary tile_binary)
    add_executable(${tool} tests/c/tools/${tool}.c)
    target_link_libraries(${tool} PRIVATE test_support)
  endforeach()
  include(tests/c/stand_in/stand_in.cmake)
  include(cmake/gpu_check.cmake)
  include(tests/fuzz/fuzz.cmake)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/c/test_*.c)
  foreach(source ${test_sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE test_support)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT TAPER_CACHE=${TAPER_TEST_CACHE})
  endforeach()
  target_link_libraries(test_fuzz_corpus PRIVATE fuzz_targets)
endif()
