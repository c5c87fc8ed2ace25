gpuops_unit_test(test-expr SOURCES unit/expr.c unit/plan_rules.c LIBRARIES gpuops_language)
target_link_options(test-expr PRIVATE -Wl,--wrap=malloc)
