gpuops_server_layer(requests gpuops_engine gpuops_expr gpuops_wire PkgConfig::JANSSON)
