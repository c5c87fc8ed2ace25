gpuops_fuzz_target(state_folder SOURCES fuzz/state_folder.c LIBRARIES gpuops_catalog)
