# The stand-ins for the CUDA and HIP libraries, in a folder for TAPER_GPU_LIBRARIES. They switch
# stacks and catch faults, so they are built without the sanitizers.
file(GLOB stand_in_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
set(stand_in_folder ${CMAKE_BINARY_DIR}/stand-in)
file(MAKE_DIRECTORY ${stand_in_folder})

function(add_stand_in name dialect)
  add_library(${name} MODULE ${stand_in_sources} src/base/dtype.c src/base/error.c)
  target_include_directories(${name} PRIVATE tests/c)
  target_compile_definitions(
    ${name} PRIVATE EMULATED_${dialect}
                    EMULATION_HEADER="${CMAKE_SOURCE_DIR}/tests/c/stand_in/emulation.hpp")
  target_compile_options(${name} PRIVATE -fno-sanitize=all)
  target_link_options(${name} PRIVATE -fno-sanitize=all LINKER:--no-undefined)
  target_link_libraries(${name} PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${stand_in_folder})
  add_dependencies(test_support ${name})
  foreach(alias ${ARGN})
    file(CREATE_LINK lib${name}.so ${stand_in_folder}/${alias} SYMBOLIC)
  endforeach()
endfunction()

add_stand_in(stand_in_cuda CUDA libcuda.so.1 libnvrtc.so.13 libnccl.so.2)
add_stand_in(stand_in_hip HIP libamdhip64.so.6 libhiprtc.so.6 librccl.so.1)
