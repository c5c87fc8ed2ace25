gpuops_unit_test(unit-scalar SOURCES unit/scalar.c LIBRARIES m)
