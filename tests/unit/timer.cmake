gpuops_unit_test(unit-timer SOURCES unit/timer.c LIBRARIES PkgConfig::LIBEVENT)
