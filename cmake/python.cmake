# The Python package. The build folder's python/ holds one that can be imported, and the component
# "wheel" is what scikit-build-core adds to the sources in python/taper.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
set(package ${CMAKE_BINARY_DIR}/python/taper)

add_library(python_package MODULE python/native/calls.c python/native/module.c
                                  python/native/tensors.c python/native/workflows.c)
target_compile_definitions(python_package PRIVATE Py_LIMITED_API=0x030B0000) # 3.11 and all later
target_link_libraries(python_package PRIVATE taper_static Python::Module)
# It exports no taper_ function, so a libtaper.so of another version may be in the same process.
target_link_options(python_package PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
set_target_properties(python_package PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so
                                                LIBRARY_OUTPUT_DIRECTORY ${package})

file(MAKE_DIRECTORY ${package})
file(GLOB package_sources CONFIGURE_DEPENDS python/taper/*.py)
foreach(source ${package_sources})
  get_filename_component(name ${source} NAME)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
if(TARGET taper_mpi)
  file(CREATE_LINK ${CMAKE_BINARY_DIR}/taper-mpi.so ${package}/taper-mpi.so SYMBOLIC)
endif()

if(SKBUILD)
  install(TARGETS python_package DESTINATION taper COMPONENT wheel)
  install(TARGETS taper DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel)
  if(TARGET taper_mpi)
    # Twice, since the way from the command to the package depends on Python's version.
    install(TARGETS taper_mpi DESTINATION taper COMPONENT wheel)
    install(TARGETS taper_mpi DESTINATION ${SKBUILD_DATA_DIR}/${CMAKE_INSTALL_LIBDIR}/taper
            COMPONENT wheel)
  endif()
endif()
