# Not instrumented: it is called before a sanitizer has started.
add_library(failing-allocations MODULE system/failing_allocations.c)
target_compile_options(failing-allocations PRIVATE -fno-sanitize=all -fno-builtin)
set_target_properties(failing-allocations PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
install(TARGETS failing-allocations DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT tests)
