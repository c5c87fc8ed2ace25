gpuops_fuzz_target(bundle_header SOURCES fuzz/bundle_header.c LIBRARIES gpuops_plan)
