# The target gpu_check makes the folder gpu-check, which can be moved to a machine with a GPU. It
# carries every library but the C library, and its programs find them from their own place.
set(gpu_check_folder ${CMAKE_BINARY_DIR}/gpu-check)
add_executable(gpu_check_taper EXCLUDE_FROM_ALL $<TARGET_OBJECTS:command_objects>)
add_executable(check_kernels EXCLUDE_FROM_ALL tests/c/tools/check_kernels.c)
add_executable(check_nccl EXCLUDE_FROM_ALL tests/c/tools/check_nccl.c)
add_executable(time_tiles EXCLUDE_FROM_ALL tests/c/tools/time_tiles.c)
target_link_libraries(time_tiles PRIVATE test_support)
target_link_libraries(gpu_check_taper PRIVATE internal)
target_link_libraries(check_kernels PRIVATE test_support)
target_link_libraries(check_nccl PRIVATE test_support)
set_target_properties(gpu_check_taper PROPERTIES OUTPUT_NAME taper)
set_target_properties(
  gpu_check_taper check_kernels time_tiles check_nccl
  PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${gpu_check_folder} BUILD_RPATH "$ORIGIN/lib"
             LINK_OPTIONS LINKER:--disable-new-dtags) # so that the path serves the libraries too

# The Python package, in python/taper, serves any Python from 3.11 on.
if(TARGET python_package)
  add_library(gpu_check_package MODULE EXCLUDE_FROM_ALL $<TARGET_OBJECTS:python_package>)
  target_link_libraries(gpu_check_package PRIVATE internal)
  set_target_properties(
    gpu_check_package
    PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so BUILD_RPATH "$ORIGIN/../../lib"
               LIBRARY_OUTPUT_DIRECTORY ${gpu_check_folder}/python/taper
               LINK_OPTIONS "LINKER:--disable-new-dtags;LINKER:--exclude-libs,ALL")
  add_dependencies(gpu_check_package python_package)
  add_dependencies(gpu_check_taper gpu_check_package)
endif()

add_custom_target(
  gpu_check
  COMMAND ${CMAKE_COMMAND} -E remove_directory lib
  COMMAND ${CMAKE_COMMAND} -DSOURCES=${CMAKE_SOURCE_DIR} -DFOLDER=${gpu_check_folder}
          -P ${CMAKE_SOURCE_DIR}/cmake/gpu_check_files.cmake
  WORKING_DIRECTORY ${gpu_check_folder}
  DEPENDS gpu_check_taper check_kernels time_tiles check_nccl)
