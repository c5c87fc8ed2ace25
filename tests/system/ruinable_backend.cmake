add_library(ruinable-backend MODULE system/ruinable_backend.c)
target_link_libraries(ruinable-backend PRIVATE gpuops_common ${CMAKE_DL_LIBS})
set_target_properties(ruinable-backend PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
install(TARGETS ruinable-backend DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT tests)
