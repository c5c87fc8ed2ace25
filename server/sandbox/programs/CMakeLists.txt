pkg_check_modules(SECCOMP REQUIRED IMPORTED_TARGET GLOBAL libseccomp)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET GLOBAL libcrypto)

add_library(gpuops_confine STATIC confine.c)
target_link_libraries(gpuops_confine PUBLIC gpuops_common PkgConfig::SECCOMP)

# libstdc++ is for its demangler.
add_executable(gpuops-compiler compiler_main.c cache.c translate.c signature.c cubin.c)
target_link_libraries(gpuops-compiler PRIVATE
    gpuops_process gpuops_confine gpuops_toolkit PkgConfig::CRYPTO stdc++)

add_executable(gpuops-sandbox sandbox_main.c mappings.c)
target_link_libraries(gpuops-sandbox PRIVATE gpuops_process gpuops_confine)

set(programs gpuops-compiler gpuops-sandbox)
set_target_properties(${programs} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${GPUOPS_PRIVATE_OUTPUT}")
install(TARGETS ${programs} DESTINATION "${GPUOPS_PRIVATE_DIR}" COMPONENT daemon)
