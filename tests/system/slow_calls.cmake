# Not instrumented: it is called before a sanitizer has started.
add_library(slow-calls MODULE system/slow_calls.c)
target_compile_options(slow-calls PRIVATE -fno-sanitize=all -fno-builtin)
set_target_properties(slow-calls PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
install(TARGETS slow-calls DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT tests)
