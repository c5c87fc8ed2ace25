gpuops_server_layer(sandbox gpuops_module gpuops_memory)
if(GPUOPS_HAVE_CUDA)
    gpuops_helper_program(gpuops-sandbox)
endif()
