# taper-mpi.so, which the command loads when mpirun or srun starts it. Nothing else links with MPI.
include(GNUInstallDirs)
option(TAPER_MPI "Build the MPI module, if mpicc is found" ON)

file(RELATIVE_PATH module_folder ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/taper)
set_source_files_properties(src/ranks/launch.c PROPERTIES COMPILE_DEFINITIONS
                                                          TAPER_MODULE_FOLDER="${module_folder}")

find_program(MPI_C_COMPILER mpicc)
if(TAPER_MPI AND MPI_C_COMPILER AND NOT CMAKE_CROSSCOMPILING AND NOT SKBUILD)
  find_package(MPI COMPONENTS C)
  if(MPI_C_FOUND)
    add_library(taper_mpi MODULE src/ranks/mpi/module.c)
    target_link_libraries(taper_mpi PRIVATE MPI::MPI_C)
    # A cluster's MPI seldom lies where the loader looks.
    set_target_properties(taper_mpi PROPERTIES PREFIX "" OUTPUT_NAME taper-mpi
                                               INSTALL_RPATH_USE_LINK_PATH ON)
    add_dependencies(taper taper_mpi)
    install(TARGETS taper_mpi DESTINATION ${CMAKE_INSTALL_LIBDIR}/taper)
  endif()
endif()
