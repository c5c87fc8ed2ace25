# A folder's sources as the library gpuops_NAME, which may use only the libraries that follow.
function(gpuops_server_layer name)
    file(GLOB sources CONFIGURE_DEPENDS *.c executors/*.c functions/*.c)
    add_library(gpuops_${name} STATIC ${sources})
    target_link_libraries(gpuops_${name} PUBLIC ${ARGN})
endfunction()

# Adds the messages of the folder's NAME.proto to a library.
function(gpuops_server_messages library name)
    set(generated "${CMAKE_CURRENT_BINARY_DIR}/${name}.pb-c")
    add_custom_command(
        OUTPUT "${generated}.c" "${generated}.h"
        COMMAND "${PROTOC_C}" -I. "-I${PROJECT_SOURCE_DIR}/proto"
                "--c_out=${CMAKE_CURRENT_BINARY_DIR}" ${name}.proto
        WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
        DEPENDS ${name}.proto "${PROJECT_SOURCE_DIR}/proto/gpuops.proto"
        VERBATIM)
    target_sources(${library} PRIVATE "${generated}.c")
    target_include_directories(${library} SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
endfunction()

# A confined program of the daemon's, from the folder program/.
function(gpuops_helper_program name)
    file(GLOB sources CONFIGURE_DEPENDS program/*.c)
    add_executable(${name} ${sources})
    target_link_libraries(${name} PRIVATE gpuops_module gpuops_confine ${ARGN})
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
    install(TARGETS ${name} DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT daemon)
endfunction()

foreach(layer base memory process compiler sandbox engine plan catalog requests net service)
    add_subdirectory(${layer})
endforeach()

add_executable(gpuopsd main.c)
target_link_libraries(gpuopsd PRIVATE gpuops_service)
install(TARGETS gpuopsd COMPONENT daemon)
