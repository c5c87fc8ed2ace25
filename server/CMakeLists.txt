# A folder's sources as the library gpuops_NAME, which may use only the libraries that follow.
function(gpuops_server_layer name)
    file(GLOB sources CONFIGURE_DEPENDS *.c)
    add_library(gpuops_${name} STATIC ${sources})
    target_link_libraries(gpuops_${name} PUBLIC ${ARGN})
endfunction()

foreach(layer base store sandbox expr engine catalog requests net service)
    add_subdirectory(${layer})
endforeach()

add_executable(gpuopsd main.c)
target_link_libraries(gpuopsd PRIVATE gpuops_service)
install(TARGETS gpuopsd COMPONENT daemon)
