pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)

file(GLOB cpu_sources CONFIGURE_DEPENDS *.c)
add_library(gpuops-cpu MODULE ${cpu_sources})
target_link_libraries(gpuops-cpu PRIVATE gpuops_kernels PkgConfig::OPENBLAS Threads::Threads)
# Neither changes a result. Both let loops with a comparison or a square root vectorise.
target_compile_options(gpuops-cpu PRIVATE -fno-math-errno -fno-trapping-math)
set_target_properties(gpuops-cpu PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
install(TARGETS gpuops-cpu DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT daemon)
