pkg_check_modules(INIH REQUIRED IMPORTED_TARGET GLOBAL inih)
gpuops_server_layer(service gpuops_net gpuops_bundle_file PkgConfig::INIH)
