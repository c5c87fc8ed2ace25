/* The CPU backend with fatal (sticky) errors, like a GPU. A test installs this in the
 * backend's place. A scatter causes one if the file $FAULT_FILE exists, and removes that file.
 * With $POSTPONES it puts off one launch in three, as a GPU does while its library is busy. */
#include "kernels/backend.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

static const struct backend_ops *real;
static bool has_faulted;
static uint64_t last_passed[QUEUE_COUNT];

static bool launch(struct backend *backend, const struct prepared *prepared,
                   const struct launch *what, struct error *error) {
    static unsigned launches;
    if (getenv("POSTPONES") && ++launches % 3 == 0) {
        what->part->end_ns = what->part->begin_ns;
        return true;
    }
    const char *file = getenv("FAULT_FILE");
    has_faulted |= prepared->step->kind == STEP_SCATTER && file && !unlink(file);
    return has_faulted || real->launch(backend, prepared, what, error);
}

static uint64_t passed(struct backend *backend, enum queue queue) {
    if (!has_faulted)
        last_passed[queue] = real->passed(backend, queue);
    return last_passed[queue];
}

static bool check(struct backend *backend, struct error *error) {
    (void)backend;
    return !has_faulted || fail(error, GPUOPS_DEVICE_FAILED, "an illegal address, for the test");
}

static bool open_faulting(const char *device, bool bare, struct backend **backend,
                          struct error *error) {
    static struct backend_ops ops;
    void *module = dlopen(getenv("REAL_BACKEND"), RTLD_NOW | RTLD_LOCAL);
    if (!module || !(real = dlsym(module, "gpuops_backend")))
        return fail(error, GPUOPS_UNSUPPORTED, "%s", dlerror());
    if (!real->open(device, bare, backend, error))
        return false;
    ops = *real;
    ops.launch = launch;
    ops.passed = passed;
    ops.check = check;
    (*backend)->ops = &ops;
    return true;
}

__attribute__((visibility("default")))
const struct backend_ops gpuops_backend = {.open = open_faulting};
