find_program(PROTOC_C protoc-c REQUIRED)
# Static where the system has that, so that libgpuops needs libc alone.
find_library(PROTOBUF_C_LIBRARY NAMES libprotobuf-c.a protobuf-c REQUIRED)
message(STATUS "protobuf-c: ${PROTOBUF_C_LIBRARY}")

set(generated "${CMAKE_CURRENT_BINARY_DIR}/gpuops.pb-c")
add_custom_command(
    OUTPUT "${generated}.c" "${generated}.h"
    COMMAND "${PROTOC_C}" "--c_out=${CMAKE_CURRENT_BINARY_DIR}" gpuops.proto
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    DEPENDS gpuops.proto
    VERBATIM)

add_library(gpuops_common STATIC dtype.c error.c shape.c)

add_library(gpuops_wire STATIC "${generated}.c" arena.c compact.c frame.c)
target_include_directories(gpuops_wire SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(gpuops_wire PUBLIC gpuops_common "${PROTOBUF_C_LIBRARY}")

if(NOT GPUOPS_CLIENT_ONLY)
    install(FILES gpuops.proto DESTINATION "${CMAKE_INSTALL_DATADIR}/gpuops" COMPONENT client)
endif()
