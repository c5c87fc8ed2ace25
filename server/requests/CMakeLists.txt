gpuops_server_layer(requests gpuops_catalog gpuops_expr gpuops_wire PkgConfig::JANSSON)
