gpuops_server_layer(requests gpuops_catalog gpuops_expr gpuops_wire PkgConfig::JANSSON)

set(generated "${CMAKE_CURRENT_BINARY_DIR}/saved.pb-c")
add_custom_command(
    OUTPUT "${generated}.c" "${generated}.h"
    COMMAND "${PROTOC_C}" -I. "-I${PROJECT_SOURCE_DIR}/proto"
            "--c_out=${CMAKE_CURRENT_BINARY_DIR}" saved.proto
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    DEPENDS saved.proto "${PROJECT_SOURCE_DIR}/proto/gpuops.proto"
    VERBATIM)
target_sources(gpuops_requests PRIVATE "${generated}.c")
target_include_directories(gpuops_requests SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
