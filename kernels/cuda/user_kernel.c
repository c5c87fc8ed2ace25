const char cuda_user_kernel_ops[256] = {0}, launch_family[256] = {0};
