gpuops_fuzz_target(expression SOURCES fuzz/expression.c unit/plan_rules.c LIBRARIES gpuops_plan)
