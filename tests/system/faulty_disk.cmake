# Not instrumented: it is called before a sanitizer has started.
add_library(faulty-disk MODULE system/faulty_disk.c)
target_compile_options(faulty-disk PRIVATE -fno-sanitize=all -fno-builtin -U_FORTIFY_SOURCE)
set_target_properties(faulty-disk PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
install(TARGETS faulty-disk DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT tests)
