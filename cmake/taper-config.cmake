# find_package(taper) gives taper::taper, the shared library, and taper::static.
find_path(taper_DLPACK_INCLUDE_DIR dlpack/dlpack.h)
if(NOT taper_DLPACK_INCLUDE_DIR)
  set(taper_FOUND FALSE)
  set(taper_NOT_FOUND_MESSAGE "taper.h needs dlpack/dlpack.h (Debian's libdlpack-dev)")
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/taper-targets.cmake)
set_property(TARGET taper::taper taper::static
             APPEND PROPERTY INTERFACE_INCLUDE_DIRECTORIES ${taper_DLPACK_INCLUDE_DIR})
