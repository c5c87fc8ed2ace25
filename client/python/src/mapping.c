/* Maps a loan with mmap, or with the CUDA driver, which is loaded only for this. */
#include "client/python/src/mapping.h"

#include "proto/list.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

/* From cuda.h, which a client is built without. */
enum {
    HANDLE_TYPE_DESCRIPTOR = 1,
    LOCATION_DEVICE = 1,
    ACCESS_READ_WRITE = 3,
};

struct access {
    int location_type, location_id, flags;
};

#define DRIVER_CALLS(CALL)                                                    \
    CALL(cuInit, unsigned)                                                    \
    CALL(cuGetErrorString, int, const char **)                                \
    CALL(cuDeviceGet, int *, int)                                             \
    CALL(cuDeviceGetUuid_v2, uint8_t *, int)                                  \
    CALL(cuDevicePrimaryCtxRetain, void **, int)                              \
    CALL(cuCtxPushCurrent_v2, void *)                                         \
    CALL(cuCtxPopCurrent_v2, void **)                                         \
    CALL(cuCtxSynchronize, void)                                              \
    CALL(cuMemAddressReserve, uint64_t *, size_t, size_t, uint64_t, uint64_t) \
    CALL(cuMemAddressFree, uint64_t, size_t)                                  \
    CALL(cuMemImportFromShareableHandle, uint64_t *, void *, int)             \
    CALL(cuMemMap, uint64_t, size_t, size_t, uint64_t, uint64_t)              \
    CALL(cuMemSetAccess, uint64_t, size_t, const struct access *, size_t)     \
    CALL(cuMemUnmap, uint64_t, size_t)                                        \
    CALL(cuMemRelease, uint64_t)

static struct {
#define DECLARE(name, ...) int (*(name))(__VA_ARGS__);
    DRIVER_CALLS(DECLARE)
    char problem[200];
} driver;

struct mapping {
    struct link link;
    size_t references;
    gpuops_loan *loan;
    pid_t process;
    int ordinal;
    void *context;
    uint64_t address, size;
    size_t mapped_slabs;
    char daemon[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct link mappings = {&mappings, &mappings};

static void load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name, ...) &&(*(void **)&driver.name = dlsym(library, #name))
    if (!(library DRIVER_CALLS(FIND)))
        snprintf(driver.problem, sizeof driver.problem, "%s", dlerror());
}

static bool driver_ok(int result, const char *action, struct error *error) {
    const char *cause = "an unknown error";
    if (result)
        driver.cuGetErrorString(result, &cause);
    return !result || fail(error, GPUOPS_DEVICE_FAILED, "cannot %s in this process: %s", action,
                           cause ? cause : "an unknown error");
}

/* `text` is as nvidia-smi prints it. */
static bool has_uuid(int device, const char *text) {
    uint8_t uuid[16];
    char spelt[48] = "GPU", *end = spelt + strlen(spelt);
    if (driver.cuDeviceGetUuid_v2(uuid, device))
        return false;
    for (int i = 0; i < 16; i++)
        end +=
            sprintf(end, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", uuid[i]);
    return !strcmp(spelt, text);
}

bool cuda_ordinal(const char *uuid, int *ordinal, struct error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_driver);
    if (driver.problem[0])
        return fail(error, GPUOPS_UNSUPPORTED, "cannot load CUDA's driver: %s", driver.problem);
    if (!driver_ok(driver.cuInit(0), "start CUDA", error))
        return false;
    int device;
    for (*ordinal = 0; !driver.cuDeviceGet(&device, *ordinal); ++*ordinal)
        if (has_uuid(device, uuid))
            return true;
    return fail(error, GPUOPS_NOT_FOUND,
                "this process cannot see the daemon's GPU, %s: check CUDA_VISIBLE_DEVICES", uuid);
}

static bool map_slab_on_device(const struct mapping *mapping, int slab, uint64_t address,
                               uint64_t size, struct error *error) {
    const char *action = "map the array";
    uint64_t handle;
    if (!driver_ok(driver.cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)slab,
                                                         HANDLE_TYPE_DESCRIPTOR),
                   action, error))
        return false;
    bool mapped = driver_ok(driver.cuMemMap(address, size, 0, handle, 0), action, error);
    driver.cuMemRelease(handle);
    struct access access = {LOCATION_DEVICE, mapping->ordinal, ACCESS_READ_WRITE};
    if (!mapped || driver_ok(driver.cuMemSetAccess(address, size, &access, 1), action, error))
        return mapped;
    driver.cuMemUnmap(address, size);
    return false;
}

/* The primary context is the one that PyTorch, CuPy and JAX use. It is kept, as theirs is. */
static bool map_on_device(struct mapping *mapping, struct error *error) {
    const gpuops_loan *loan = mapping->loan;
    int device;
    if (!cuda_ordinal(loan->device, &mapping->ordinal, error) ||
        !driver_ok(driver.cuDeviceGet(&device, mapping->ordinal), "open the GPU", error) ||
        !driver_ok(driver.cuDevicePrimaryCtxRetain(&mapping->context, device), "open the GPU",
                   error))
        return false;
    if (!mapping->size)
        return true;
    driver.cuCtxPushCurrent_v2(mapping->context);
    bool mapped = driver_ok(driver.cuMemAddressReserve(&mapping->address, mapping->size, 0, 0, 0),
                            "reserve addresses", error);
    uint64_t address = mapping->address;
    for (size_t i = 0; mapped && i < loan->slab_count; address += loan->slab_sizes[i++]) {
        mapped = map_slab_on_device(mapping, loan->slabs[i], address, loan->slab_sizes[i], error);
        mapping->mapped_slabs += mapped;
    }
    driver.cuCtxPopCurrent_v2(&(void *){0});
    return mapped;
}

/* Like cudaFree, it waits first: a library frees a tensor that its kernels may still be using. */
static void unmap_from_device(const struct mapping *mapping) {
    driver.cuCtxPushCurrent_v2(mapping->context);
    driver.cuCtxSynchronize();
    uint64_t address = mapping->address;
    for (size_t i = 0; i < mapping->mapped_slabs; address += mapping->loan->slab_sizes[i++])
        driver.cuMemUnmap(address, mapping->loan->slab_sizes[i]);
    driver.cuMemAddressFree(mapping->address, mapping->size);
    driver.cuCtxPopCurrent_v2(&(void *){0});
}

static bool map_on_host(struct mapping *mapping, struct error *error) {
    const gpuops_loan *loan = mapping->loan;
    /* NumPy wants an address even for no elements. */
    mapping->size = MAX(mapping->size, 1);
    char *next = mmap(NULL, mapping->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    bool mapped = next != MAP_FAILED;
    mapping->address = mapped ? (uintptr_t)next : 0;
    for (size_t i = 0; mapped && i < loan->slab_count; next += loan->slab_sizes[i++])
        mapped = mmap(next, loan->slab_sizes[i], PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                      loan->slabs[i], 0) != MAP_FAILED;
    return mapped || fail(error, GPUOPS_NO_MEMORY, "cannot map the array: %s", strerror(errno));
}

static void destroy(struct mapping *mapping) {
    if (mapping->address && mapping->ordinal < 0)
        munmap(mapping_address(mapping), mapping->size);
    else if (mapping->address && mapping->process == getpid()) /* CUDA does not survive a fork. */
        unmap_from_device(mapping);
    gpuops_loan_end(mapping->loan);
    free(mapping);
}

static struct mapping *find(const char *daemon, const gpuops_loan *loan) {
    struct mapping *found = NULL;
    pid_t process = getpid();
    pthread_mutex_lock(&lock);
    LIST_FOR_EACH (struct mapping, mapping, &mappings, link)
        if (mapping->loan->id == loan->id && mapping->loan->slab_count == loan->slab_count &&
            mapping->process == process && !strcmp(mapping->daemon, daemon))
            found = mapping;
    if (found)
        found->references++;
    pthread_mutex_unlock(&lock);
    return found;
}

struct mapping *mapping_open(const char *daemon, gpuops_loan *loan, struct error *error) {
    struct mapping *mapping = find(daemon, loan);
    size_t length = strlen(daemon) + 1;
    if (mapping || !(mapping = malloc(sizeof *mapping + length))) {
        gpuops_loan_end(loan);
        if (!mapping)
            (void)fail_no_memory(error);
        return mapping;
    }
    *mapping = (struct mapping){.references = 1, .loan = loan, .process = getpid(), .ordinal = -1};
    memcpy(mapping->daemon, daemon, length);
    for (size_t i = 0; i < loan->slab_count; i++)
        mapping->size += loan->slab_sizes[i];
    if (!(loan->device[0] ? map_on_device(mapping, error) : map_on_host(mapping, error))) {
        destroy(mapping);
        return NULL;
    }
    pthread_mutex_lock(&lock);
    list_append(&mappings, &mapping->link);
    pthread_mutex_unlock(&lock);
    return mapping;
}

void mapping_drop(struct mapping *mapping) {
    pthread_mutex_lock(&lock);
    bool is_last = !--mapping->references;
    if (is_last)
        list_remove(&mapping->link);
    pthread_mutex_unlock(&lock);
    if (is_last)
        destroy(mapping);
}

char *mapping_address(const struct mapping *mapping) {
    return (char *)(uintptr_t)mapping->address;
}

int mapping_ordinal(const struct mapping *mapping) {
    return mapping->ordinal;
}
