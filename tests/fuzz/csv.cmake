gpuops_fuzz_target(csv SOURCES fuzz/csv.c LIBRARIES gpuops_table)
