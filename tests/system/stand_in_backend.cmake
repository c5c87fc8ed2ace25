add_library(stand-in-backend MODULE system/stand_in_backend.c system/stand_in_examples.c)
target_link_libraries(stand-in-backend PRIVATE gpuops_kernels Threads::Threads)
set_target_properties(stand-in-backend PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
install(TARGETS stand-in-backend DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT tests)
