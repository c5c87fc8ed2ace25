# Test and benchmark programs are installed beside the modules, so they run from an installed tree.
function(gpuops_test_program name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
    add_executable(${name} ${arg_SOURCES})
    target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
    set_target_properties(${name} PROPERTIES
        RUNTIME_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}"
        INSTALL_RPATH "$ORIGIN/../../${CMAKE_INSTALL_LIBDIR}")
    install(TARGETS ${name} DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT tests)
endfunction()

# A cmocka program, which ctest runs.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
function(gpuops_unit_test name)
    gpuops_test_program(${ARGV})
    target_link_libraries(${name} PRIVATE PkgConfig::CMOCKA)
    add_test(NAME ${name} COMMAND ${name})
endfunction()

# Each subject declares its programs in a .cmake file beside their sources.
file(GLOB subjects CONFIGURE_DEPENDS unit/*.cmake system/*.cmake bench/*.cmake fuzz/*.cmake)
foreach(subject IN LISTS subjects)
    include("${subject}")
endforeach()
