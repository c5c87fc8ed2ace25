add_subdirectory(language)
    gpuops_server_layer(plan gpuops_language gpuops_engine gpuops_safetensors)
