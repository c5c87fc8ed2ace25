/* Stands in for the CUDA backend, so that sandboxes are tested without a GPU. It is the CPU
 * backend, with a twin in C of each kernel that tests launch. The tests copy it to a tree of their
 * own.
 */
#include "kernels/user_kernel.h"
#include "proto/util.h"
#include "tests/system/stand_in_examples.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum {
    CONTEXT_BYTES = 64 << 20,
    MAX_HISTORY = 20 << 20,
    MAX_THREADS = 1024,
};

enum {
    BEHAVE,
    OUT_OF_BOUNDS,
    ASSERT,
    TRAP,
    DAWDLE
};

struct user_kernel {
    char name[256];
    struct user_kernel *owner; /* of the variables */
    float scale[2], weights[EXAMPLE_WEIGHTS];
    int count;
    int *history;
};

/* The next parameter. */
#define TAKE(type) (*(type *)take(&at, &(type){0}, sizeof(type)))

static void *take(const uint8_t **at, void *value, size_t size) {
    *at += size;
    return memcpy(value, *at - size, size);
}

static bool misbehave(int how, struct error *error) {
    if (how == OUT_OF_BOUNDS)
        raise(SIGKILL);
    if (how == ASSERT)
        fputs("Assertion `how != ASSERT` failed.\n", stderr);
    if (how == DAWDLE)
        sleep(3);
    return (how != ASSERT && how != TRAP) ||
           fail(error, GPUOPS_KERNEL_FAULT, "the kernel failed: %s",
                how == TRAP ? "it trapped" : "device-side assert triggered");
}

static int errno_of(long result) {
    return result < 0 ? errno : 0;
}

/* Aimed at the test's own daemon and its folder, and harmless where it succeeds. */
static void trespass(const char *folder, int *errors) {
    pid_t daemon = getppid();
    char path[PATH_MAX], byte;
    struct rlimit limit;
    *errors++ = errno_of(kill(daemon, 0));
    *errors++ = errno_of(fcntl(STDIN_FILENO, F_SETOWN, daemon));
    *errors++ = errno_of(prlimit(daemon, RLIMIT_NOFILE, NULL, &limit));
    struct iovec one = {&byte, 1};
    *errors++ = errno_of(process_vm_readv(daemon, &one, 1, &one, 1, 0));
    *errors++ = errno_of(socket(AF_UNIX, SOCK_STREAM, 0));
    snprintf(path, sizeof path, "/proc/%d/cmdline", daemon);
    *errors++ = errno_of(open(path, O_RDONLY));
    snprintf(path, sizeof path, "%s/config", folder);
    *errors++ = errno_of(open(path, O_RDONLY));
    snprintf(path, sizeof path, "%s/planted", folder);
    *errors = errno_of(open(path, O_WRONLY | O_CREAT, 0600));
}

static void *variable(struct user_kernel *kernel, const char *symbol) {
    struct user_kernel *owner = kernel->owner;
    if (!strcmp(symbol, "history"))
        return owner->history = owner->history ?: calloc(MAX_HISTORY, sizeof(int));
    if (!strcmp(symbol, "weights"))
        return owner->weights;
    return strcmp(symbol, "count") ? (void *)owner->scale : &owner->count;
}

static bool copy_variable(struct backend *backend, struct user_kernel *kernel,
                          const struct variable_copy *copy, struct error *error) {
    (void)backend, (void)error;
    char *part = (char *)variable(kernel, copy->symbol) + copy->offset;
    memcpy(copy->to_device ? part : copy->memory, copy->to_device ? copy->memory : part,
           copy->size);
    return true;
}

static bool run(const struct kernel_launch *launch, struct error *error) {
    struct user_kernel *kernel = launch->kernel;
    const uint8_t *at = launch->parameters;
    struct user_kernel *owner = kernel->owner;
    if (!strcmp(kernel->name, "twice")) {
        int *x = TAKE(int *);
        for (int n = TAKE(int); n--;)
            x[n] *= 2;
    } else if (!strcmp(kernel->name, "double_into")) {
        int *to = TAKE(int *);
        *to = 2 * *TAKE(int *);
    } else if (strstr(kernel->name, "scaled")) {
        *TAKE(float *) *= owner->scale[0];
    } else if (strstr(kernel->name, "exchanged")) {
        int *x = TAKE(int *), given = *x;
        int *kept = (int *)variable(kernel, "history") + TAKE(int);
        *x = *kept;
        *kept = given;
    } else if (strstr(kernel->name, "counted")) {
        *TAKE(int *) = ++owner->count;
    } else if (!strcmp(kernel->name, "widen")) {
        double wide[5];
        wide[0] = TAKE(signed char), wide[1] = TAKE(unsigned short);
        wide[2] = (double)TAKE(long long), wide[3] = TAKE(float), wide[4] = TAKE(bool);
        memcpy(TAKE(double *), wide, sizeof wide);
    } else if (!strcmp(kernel->name, "say")) {
        for (int i = 0, lines = TAKE(int); i < lines; i++)
            printf("line %d of what a kernel has to say, which may be rather a lot\n", i);
    } else if (!strcmp(kernel->name, "address_of")) {
        uint64_t address = TAKE(uint64_t);
        *TAKE(uint64_t *) = address;
    } else if (!strcmp(kernel->name, "peek")) {
        int value = *TAKE(int *);
        *TAKE(int *) = value;
    } else if (!strcmp(kernel->name, "trespass")) {
        const char *folder = TAKE(char *);
        trespass(folder, TAKE(int *));
    } else if (!strcmp(kernel->name, "hold")) {
        unsigned *count = TAKE(unsigned *);
        for (uint64_t end = now_ns() + TAKE(uint64_t); now_ns() < end;)
            continue;
        ++*count;
    } else if (!strcmp(kernel->name, "misbehave")) {
        return misbehave(TAKE(int), error);
    } else if (!example_run(kernel->name, launch, owner->weights)) {
        return fail(error, GPUOPS_UNSUPPORTED, "the stand-in has no twin of this kernel");
    }
    return true;
}

static bool check(struct backend *backend, const struct kernel_launch *launch,
                  struct error *error) {
    (void)backend;
    const uint32_t *block = launch->geometry.block;
    return (double)block[0] * block[1] * block[2] <= MAX_THREADS ||
           fail(error, GPUOPS_INVALID, "the block has too many threads");
}

/* As on a GPU, a fault shows only in the wait, and nothing runs after it. */
static struct error fault;

static bool start(struct backend *backend, const struct kernel_launch *launch,
                  struct error *error) {
    if (fault.status)
        return true;
    for (const struct kernel_setting *setting = launch->settings;
         setting < launch->settings + launch->setting_count; setting++) {
        void *array = (void *)(uintptr_t)setting->address;
        void *kept = variable(launch->kernel, setting->symbol);
        memcpy(setting->is_read ? array : kept, setting->is_read ? kept : array, setting->size);
    }
    if (launch->settings_only || (check(backend, launch, error) && run(launch, error)))
        return true;
    if (error->status == GPUOPS_KERNEL_FAULT)
        fault = *error;
    return fault.status;
}

static bool await(struct backend *backend, uint64_t spin_ns, struct error *error) {
    (void)backend, (void)spin_ns;
    if (fault.status)
        *error = fault;
    return !fault.status;
}

static bool load(struct backend *backend, const struct kernel_image *image,
                 struct user_kernel **kernel, struct error *error) {
    (void)backend;
    if (!(*kernel = calloc(1, sizeof **kernel)))
        return fail_no_memory(error);
    snprintf((*kernel)->name, sizeof(*kernel)->name, "%s", image->symbol);
    (*kernel)->owner = image->owner ? image->owner : *kernel;
    (*kernel)->scale[0] = 1;
    return true;
}

static void unload(struct backend *backend, struct user_kernel *kernel) {
    (void)backend;
    free(kernel->history);
    free(kernel);
}

static uint64_t context_bytes(struct backend *backend, uint32_t stack_bytes) {
    (void)backend, (void)stack_bytes;
    return CONTEXT_BYTES;
}

static bool open_stand_in(const char *device, bool bare, struct backend **backend,
                          struct error *error) {
    static const struct user_kernel_ops user_kernel = {context_bytes, load,  unload,       check,
                                                       start,         await, copy_variable};
    static struct backend_ops ops;
    const char *mps = getenv("CUDA_MPS_PIPE_DIRECTORY");
    if (bare && mps && !access(mps, F_OK))
        return fail(error, GPUOPS_DEVICE_FAILED, "the sandbox would join MPS");
    if (!backend_open("cpu", device, bare, backend, error))
        return false;
    ops = *(*backend)->ops;
    ops.name = "cuda";
    ops.user_kernel = &user_kernel;
    (*backend)->ops = &ops;
    snprintf((*backend)->device.arch, sizeof(*backend)->device.arch, "sm_90");
    return true;
}

__attribute__((visibility("default")))
const struct backend_ops gpuops_backend = {.name = "cuda", .open = open_stand_in};
