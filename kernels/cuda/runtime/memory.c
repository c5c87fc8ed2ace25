/* Slabs of device memory, which can outlive the process as descriptors, and host memory. */
#include "kernels/cuda/runtime/core.h"

static CUmemLocation location_of(struct backend *backend) {
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = cuda_of(backend)->device};
}

static CUmemAllocationProp slab_properties(struct backend *backend) {
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = location_of(backend),
    };
}

bool memory_check_grain(struct backend *backend, struct error *error) {
    CUmemAllocationProp properties = slab_properties(backend);
    size_t grain;
    return driver_ok(
               cuMemGetAllocationGranularity(&grain, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
               "ask how the GPU allocates memory", error) &&
           (SLAB_GRAIN % grain == 0 ||
            fail(error, GPUOPS_UNSUPPORTED,
                 "the GPU allocates multiples of %zu bytes, and gpuops needs multiples of %d",
                 grain, SLAB_GRAIN));
}

uint64_t memory_free_bytes(struct backend *backend) {
    (void)backend;
    size_t available, total;
    return cuMemGetInfo(&available, &total) == CUDA_SUCCESS ? available : 0;
}

bool memory_reserve(struct backend *backend, uint64_t size, uint64_t *address,
                    struct error *error) {
    (void)backend;
    CUdeviceptr start;
    if (!driver_ok(cuMemAddressReserve(&start, size, SLAB_GRAIN, 0, 0), "reserve device addresses",
                   error))
        return false;
    *address = start;
    return true;
}

void memory_unreserve(struct backend *backend, uint64_t address, uint64_t size) {
    (void)backend;
    cuMemAddressFree(address, size);
}

bool memory_slab_create(struct backend *backend, uint64_t size, uint64_t *slab,
                        struct error *error) {
    CUmemAllocationProp properties = slab_properties(backend);
    CUmemGenericAllocationHandle handle;
    if (!driver_ok(cuMemCreate(&handle, size, &properties, 0), "allocate device memory", error))
        return false;
    *slab = handle;
    return true;
}

bool memory_slab_export(struct backend *backend, uint64_t slab, int *fd, struct error *error) {
    (void)backend;
    return driver_ok(
        cuMemExportToShareableHandle(fd, slab, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
        "export device memory", error);
}

bool memory_slab_import(struct backend *backend, int fd, uint64_t *slab, struct error *error) {
    (void)backend;
    CUmemGenericAllocationHandle handle;
    if (!driver_ok(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)fd,
                                                  CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
                   "import device memory", error))
        return false;
    *slab = handle;
    return true;
}

void memory_slab_destroy(struct backend *backend, uint64_t slab) {
    (void)backend;
    cuMemRelease(slab);
}

bool memory_map(struct backend *backend, uint64_t address, uint64_t size, uint64_t slab,
                bool writable, struct error *error) {
    if (!driver_ok(cuMemMap(address, size, 0, slab, 0), "map device memory", error))
        return false;
    CUmemAccessDesc access = {
        .location = location_of(backend),
        .flags = writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ,
    };
    if (driver_ok(cuMemSetAccess(address, size, &access, 1), "map device memory", error))
        return true;
    cuMemUnmap(address, size);
    return false;
}

void memory_unmap(struct backend *backend, uint64_t address, uint64_t size) {
    (void)backend;
    cuMemUnmap(address, size);
}

/* The current context is a thread's own. */
void memory_enter_thread(struct backend *backend) {
    cudaSetDevice(cuda_of(backend)->device);
}

/* In pieces, since small jobs have the same priority and do not overtake a kernel that runs. */
bool memory_clear(struct backend *backend, uint64_t slab, uint64_t address, uint64_t size,
                  struct error *error) {
    (void)slab;
    const char *action = "clear device memory";
    const uint64_t piece = 256 << 20;
    cudaStream_t stream = cuda_of(backend)->clearing;
    for (uint64_t done = 0; done < size; done += piece) {
        launch_zeroing(address + done, MIN(size - done, piece), stream);
        if (!runtime_ok(cudaGetLastError(), action, error) ||
            !runtime_ok(cudaStreamSynchronize(stream), action, error))
            return false;
    }
    return true;
}

bool memory_host_register(struct backend *backend, void *memory, size_t size, struct error *error) {
    (void)backend;
    return driver_ok(cuMemHostRegister(memory, size, CU_MEMHOSTREGISTER_DEVICEMAP),
                     "pin host memory", error);
}

void memory_host_unregister(struct backend *backend, void *memory) {
    (void)backend;
    cuMemHostUnregister(memory);
}
