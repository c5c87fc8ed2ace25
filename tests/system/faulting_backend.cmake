add_library(faulting-backend MODULE system/faulting_backend.c)
target_link_libraries(faulting-backend PRIVATE gpuops_common ${CMAKE_DL_LIBS})
set_target_properties(faulting-backend PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
install(TARGETS faulting-backend DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT tests)
