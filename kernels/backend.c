/* Finds a backend's module and opens it. */
#include "kernels/backend.h"

#include <dlfcn.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool private_path(const char *file, char *path, size_t size) {
    char program[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", program, sizeof program - 1);
    if (length <= 0)
        return false;
    program[length] = '\0';
    *strrchr(program, '/') = '\0';
    /* Programs live in PREFIX/bin, or beside the modules in PREFIX/lib/gpuops. */
    const char *way = strcmp(basename(program), "gpuops") ? "/../lib/gpuops" : "";
    return (size_t)snprintf(path, size, "%s%s/%s", program, way, file) < size;
}

bool backend_open(const char *name, const char *device, bool bare, struct backend **backend,
                  struct error *error) {
    char file[64], path[PATH_MAX];
    snprintf(file, sizeof file, "gpuops-%s.so", name);
    if (!private_path(file, path, sizeof path) || access(path, F_OK))
        return fail(error, GPUOPS_UNSUPPORTED, "this build has no %s backend (%s is missing)", name,
                    file);
    /* Else OpenBLAS starts spinning threads as it loads; the CPU backend has its own. */
    setenv("OPENBLAS_NUM_THREADS", "1", 1);
    /* Never closed: the libraries behind a backend keep threads and exit handlers. Lazy, so that
     * a backend can check their versions before it needs a function that an old one lacks. */
    void *module = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    const struct backend_ops *ops = module ? dlsym(module, "gpuops_backend") : NULL;
    if (!ops)
        return fail(error, GPUOPS_UNSUPPORTED, "the %s backend does not load: %s", name, dlerror());
    return ops->open(device, bare, backend, error);
}

const void *module_symbol(const char *name, const char *symbol, struct error *error) {
    char file[64], path[PATH_MAX] = "";
    snprintf(file, sizeof file, "gpuops-%s.so", name);
    void *module =
        dlopen(private_path(file, path, sizeof path) ? path : file, RTLD_NOW | RTLD_LOCAL);
    const void *address = module ? dlsym(module, symbol) : NULL;
    if (!address)
        error_format(error, GPUOPS_UNSUPPORTED, "the %s module does not load: %s", name, dlerror());
    return address;
}

bool check_library_call(double ns, struct error *error) {
    return ns / 1e9 <= MAX_LIBRARY_CALL_SECONDS ||
           fail(error, GPUOPS_LIMIT,
                "one transform or matrix would take about %.0f s on this device, and the limit is "
                "%d s",
                ceil(ns / 1e9), MAX_LIBRARY_CALL_SECONDS);
}
