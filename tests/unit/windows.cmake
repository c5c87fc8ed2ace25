gpuops_unit_test(unit-windows SOURCES unit/windows.c LIBRARIES gpuops_engine)
