foreach(name requests lane state_folder)
    gpuops_fuzz_target(${name} SOURCES fuzz/${name}.c fuzz/live_daemon.c LIBRARIES gpuops_service)
    add_dependencies(fuzz-${name} gpuops-cpu)
endforeach()
