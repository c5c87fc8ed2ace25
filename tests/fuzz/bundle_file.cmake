gpuops_fuzz_target(bundle_file SOURCES fuzz/bundle_file.c LIBRARIES gpuops_bundle_file)
