if(GPUOPS_HAVE_CUDA)
    add_executable(filtered-truncate system/filtered_truncate.c)
    target_link_libraries(filtered-truncate PRIVATE gpuops_confine)
    set_target_properties(filtered-truncate PROPERTIES
        RUNTIME_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
    install(TARGETS filtered-truncate DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT tests)
endif()
