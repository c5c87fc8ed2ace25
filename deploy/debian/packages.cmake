# `cpack` in the build folder makes gpuops-daemon and gpuops-client, which needs no CUDA.
set(here "${CMAKE_CURRENT_LIST_DIR}")

# Only the packages have these, so that `cmake --install` stays inside its prefix.
install(FILES gpuopsd.conf DESTINATION /etc/gpuops COMPONENT daemon_extras EXCLUDE_FROM_ALL)
install(FILES "${here}/gpuops.pth" DESTINATION lib/python3/dist-packages
        COMPONENT client_extras EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR DEB)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_COMPONENTS_ALL client client_extras daemon daemon_extras)
set(CPACK_PACKAGE_CONTACT "The gpuops project")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
if(GPUOPS_HAVE_CUDA)
    # A build machine may have only the toolkit's stand-in for the driver's library.
    file(CREATE_LINK "${CUDA_cuda_driver_LIBRARY}" "${CMAKE_CURRENT_BINARY_DIR}/libcuda.so.1" SYMBOLIC)
    list(APPEND CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS "${CMAKE_CURRENT_BINARY_DIR}")
    set(CPACK_DEBIAN_DAEMON_PACKAGE_RECOMMENDS g++)
endif()

set(CPACK_DEBIAN_CLIENT_DESCRIPTION "libgpuops with its header, gpuopsctl and the Python package.")
set(CPACK_DEBIAN_CLIENT_PACKAGE_CONTROL_EXTRA "${here}/triggers")
set(CPACK_DEBIAN_DAEMON_DESCRIPTION "gpuopsd, with its backends and systemd units.")
set(CPACK_DEBIAN_DAEMON_PACKAGE_DEPENDS "gpuops-client (= ${PROJECT_VERSION}), systemd")
set(CPACK_DEBIAN_DAEMON_PACKAGE_CONTROL_EXTRA conffiles postinst prerm postrm)
list(TRANSFORM CPACK_DEBIAN_DAEMON_PACKAGE_CONTROL_EXTRA PREPEND "${here}/")

include(CPack)
foreach(package client daemon)
    cpack_add_component(${package} GROUP ${package})
    cpack_add_component(${package}_extras GROUP ${package})
endforeach()
