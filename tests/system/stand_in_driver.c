/* A libcuda.so.1 that describes one GPU as the environment says, and has no other calls. */
#include <cuda.h>
#include <stdlib.h>

static int setting(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : otherwise;
}

CUresult cuDriverGetVersion(int *driverVersion) {
    *driverVersion = setting("DRIVER_VERSION", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned Flags) {
    (void)Flags;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice dev) {
    *uuid = (CUuuid){{(char)dev}};
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    (void)dev;
    switch (attrib) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *pi = setting("DRIVER_CAPABILITY", 75) / 10;
        break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        *pi = setting("DRIVER_CAPABILITY", 75) % 10;
        break;
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
        *pi = setting("DRIVER_USES_HOST_POINTERS", 1);
        break;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
        *pi = setting("DRIVER_EXPORTS", 1);
        break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
        *pi = setting("DRIVER_IS_EXCLUSIVE", 0) ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS
                                                : CU_COMPUTEMODE_DEFAULT;
        break;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}
