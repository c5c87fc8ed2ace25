pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)

file(GLOB cpu_sources CONFIGURE_DEPENDS *.c)
add_library(gpuops-cpu MODULE ${cpu_sources})
target_link_libraries(gpuops-cpu PRIVATE gpuops_kernels PkgConfig::OPENBLAS Threads::Threads)
# Neither changes a result. Both let loops with a comparison or a square root vectorise.
target_compile_options(gpuops-cpu PRIVATE -fno-math-errno -fno-trapping-math)
set_target_properties(gpuops-cpu PROPERTIES
    PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
install(TARGETS gpuops-cpu DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT daemon)

# Loaded at the first FFT. It has no sanitizer, since the C++ compiler's need not match the C compiler's.
enable_language(CXX)
find_path(KISSFFT_INCLUDE_DIR kissfft/kissfft.hh REQUIRED)
add_library(gpuops-kissfft MODULE kissfft/kissfft.cpp)
target_include_directories(gpuops-kissfft SYSTEM PRIVATE "${KISSFFT_INCLUDE_DIR}")
set_target_properties(gpuops-kissfft PROPERTIES
    PREFIX "" LINK_OPTIONS "" CXX_VISIBILITY_PRESET hidden
    LIBRARY_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
gpuops_install_notice(kissfft kissfft/kissfft.hh daemon)
install(TARGETS gpuops-kissfft DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT daemon)
