# taper-mpi.so, which is loaded when mpirun or srun starts several copies. Nothing else links with MPI.
include(GNUInstallDirs)
option(TAPER_MPI "Build the MPI module, if mpicc is found" ON)

file(RELATIVE_PATH module_folder ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/taper)
set(module_places TAPER_MODULE_FOLDER="${module_folder}")
if(NOT SKBUILD) # whose prefix is a temporary folder, which anyone could make again
  list(APPEND module_places TAPER_INSTALLED_MODULE_FOLDER="${CMAKE_INSTALL_FULL_LIBDIR}/taper")
endif()
set_source_files_properties(src/ranks/launch.c PROPERTIES COMPILE_DEFINITIONS "${module_places}")

find_program(MPI_C_COMPILER mpicc)
if(TAPER_MPI AND MPI_C_COMPILER AND NOT CMAKE_CROSSCOMPILING)
  find_package(MPI COMPONENTS C)
  if(MPI_C_FOUND)
    add_library(taper_mpi MODULE src/ranks/mpi/module.c)
    target_link_libraries(taper_mpi PRIVATE MPI::MPI_C)
    # A cluster's MPI seldom lies where the loader looks.
    set_target_properties(taper_mpi PROPERTIES PREFIX "" OUTPUT_NAME taper-mpi
                                               INSTALL_RPATH_USE_LINK_PATH ON)
    foreach(user taper taper_shared taper_static)
      add_dependencies(${user} taper_mpi)
    endforeach()
    install(TARGETS taper_mpi DESTINATION ${CMAKE_INSTALL_LIBDIR}/taper)
  endif()
endif()
