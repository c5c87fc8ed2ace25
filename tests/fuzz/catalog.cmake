gpuops_fuzz_target(catalog SOURCES fuzz/catalog.c LIBRARIES gpuops_catalog)
