foreach(name requests lane)
    gpuops_fuzz_target(${name} SOURCES fuzz/${name}.c fuzz/live_daemon.c LIBRARIES gpuops_service)
    add_dependencies(fuzz-${name} gpuops-cpu)
endforeach()
