# Stand-ins for what other machines have. Not instrumented: they load before a sanitizer starts.
add_library(large-pages MODULE system/large_pages.c)
set(stand_ins large-pages)
if(GPUOPS_HAVE_CUDA)
    add_library(stand-in-driver MODULE system/stand_in_driver.c)
    target_include_directories(stand-in-driver SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
    list(APPEND stand_ins stand-in-driver)
endif()
foreach(target IN LISTS stand_ins)
    target_compile_options(${target} PRIVATE -fno-sanitize=all)
    set_target_properties(${target} PROPERTIES
        PREFIX "" C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
    install(TARGETS ${target} DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT tests)
endforeach()
