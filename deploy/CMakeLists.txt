# The units, the manual pages and the rest of what an operator gets.
set(unit_dir lib/systemd/system)

function(gpuops_units name)
    foreach(kind service socket)
        configure_file(systemd/gpuopsd.${kind}.in "${PROJECT_BINARY_DIR}/${unit_dir}/${name}.${kind}" @ONLY)
    endforeach()
endfunction()

set(unit_socket gpuopsd.socket)
set(socket_name gpuops)
set(own_folder gpuops)
gpuops_units(gpuopsd)

set(unit_socket "gpuopsd@%i.socket")
set(socket_name %i)
set(own_folder gpuops-%i)
set(for_gpu " for GPU %i")
set(device_flag " --device %i")
gpuops_units("gpuopsd@")

install(DIRECTORY "${PROJECT_BINARY_DIR}/${unit_dir}/" DESTINATION ${unit_dir} COMPONENT daemon)

# Also copies it into the build tree, which has the layout of an installed one.
function(gpuops_install_file component source destination)
    configure_file("${source}" "${PROJECT_BINARY_DIR}/${destination}" COPYONLY)
    cmake_path(GET destination PARENT_PATH folder)
    install(FILES "${PROJECT_BINARY_DIR}/${destination}" DESTINATION "${folder}" COMPONENT ${component})
endfunction()

gpuops_install_file(daemon systemd/gpuops-devices.service ${unit_dir}/gpuops-devices.service)
gpuops_install_file(daemon systemd/gpuopsd-tenant@.socket ${unit_dir}/gpuopsd-tenant@.socket)
gpuops_install_file(daemon systemd/gpuops.sysusers lib/sysusers.d/gpuops.conf)
gpuops_install_file(daemon gpuopsd.conf share/gpuops/gpuopsd.conf)
gpuops_install_file(daemon man/gpuopsd.8 share/man/man8/gpuopsd.8)
gpuops_install_file(client man/gpuopsctl.1 share/man/man1/gpuopsctl.1)
gpuops_install_file(client gpuopsctl.bash share/bash-completion/completions/gpuopsctl)

include(debian/packages.cmake)
