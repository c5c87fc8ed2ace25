pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET GLOBAL libsystemd)
pkg_check_modules(LIBEVENT REQUIRED IMPORTED_TARGET GLOBAL libevent_core)

gpuops_server_layer(base gpuops_common PkgConfig::SYSTEMD PkgConfig::LIBEVENT Threads::Threads)
target_compile_definitions(gpuops_base PUBLIC HASH_NONFATAL_OOM=1)
