# gpuops_fuzz_target(NAME SOURCES ... LIBRARIES ...) declares a libFuzzer target, which may have a
# dictionary NAME.dict and inputs in seeds/NAME/. This file's name sorts before those that use it.
add_custom_target(fuzzers)
function(gpuops_fuzz_target name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
    if(GPUOPS_SANITIZE MATCHES "fuzzer-no-link")
        gpuops_test_program(fuzz-${name} ${ARGN})
        target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
        add_dependencies(fuzzers fuzz-${name})
    else()
        # Only clang can link it. Compiling it everywhere keeps it from rotting.
        add_library(fuzz-${name} OBJECT ${arg_SOURCES})
        target_link_libraries(fuzz-${name} PRIVATE ${arg_LIBRARIES})
    endif()
endfunction()
