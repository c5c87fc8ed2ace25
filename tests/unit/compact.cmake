gpuops_unit_test(unit-compact SOURCES unit/compact.c LIBRARIES gpuops_wire)
