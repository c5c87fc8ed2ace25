/* Loads NVRTC from the toolkit, and compiles with it. */
#include "kernels/cuda/compile/toolkit.h"

#include "proto/util.h"

#include <dlfcn.h>
#include <limits.h>
#include <nvrtc.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

// clang-format off
#define NVRTC_FUNCTIONS(X)                                                                  \
    X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcDestroyProgram)     \
    X(nvrtcCompileProgram) X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog)                  \
    X(nvrtcGetPTXSize) X(nvrtcGetPTX) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN)
// clang-format on

static struct {
#define DECLARE(function) __typeof__(function) *(function);
    NVRTC_FUNCTIONS(DECLARE)
#undef DECLARE
} library;

static char root[PATH_MAX], version[64];
static bool has_cache;

const char *toolkit_root(void) {
    return root;
}

const char *toolkit_version(void) {
    return version;
}

struct options {
    char **texts;
    int count;
    bool failed;
};

__attribute__((format(printf, 2, 3))) static void add_option(struct options *options,
                                                             const char *format, ...) {
    va_list args;
    va_start(args, format);
    if (vasprintf(&options->texts[options->count], format, args) < 0)
        options->failed = true;
    else
        options->count++;
    va_end(args);
}

/* NVRTC has no host code, and does not know these options. */
static bool is_for_host_code(const char *option) {
    option += strspn(option, "-");
    return !strcmp(option, "expt-relaxed-constexpr") || !strcmp(option, "extended-lambda");
}

static nvrtcResult compile_program(nvrtcProgram program, const struct nvrtc_job *job) {
    struct options options = {.texts = calloc(job->define_count + 8, sizeof(char *))};
    if (!options.texts)
        return NVRTC_ERROR_OUT_OF_MEMORY;
    add_option(&options, "-arch=%s%s", job->exact ? "sm" : "compute", job->arch + strlen("sm"));
    if (job->exact)
        add_option(&options, "--fmad=false");
    /* Otherwise it opens the driver, for the driver's cache. */
    if (has_cache)
        add_option(&options, "--no-cache");
    for (size_t i = 0; i < job->define_count; i++) {
        const char *define = job->defines[i];
        if (*define != '-')
            add_option(&options, "-D%s", define);
        else if (!is_for_host_code(define))
            add_option(&options, "%s", define);
    }
    if (job->include_folder && *job->include_folder)
        add_option(&options, "-I%s", job->include_folder);
    add_option(&options, "-I%s/include", root);
    add_option(&options, "-I%s/include/cccl", root);
    nvrtcResult result = NVRTC_ERROR_OUT_OF_MEMORY;
    if (!options.failed)
        result = library.nvrtcCompileProgram(program, options.count, (const char **)options.texts);
    while (options.count)
        free(options.texts[--options.count]);
    free(options.texts);
    return result;
}

static char *fetch(nvrtcProgram program, nvrtcResult (*get_size)(nvrtcProgram, size_t *),
                   nvrtcResult (*get)(nvrtcProgram, char *), size_t *size) {
    char *bytes = get_size(program, size) || *size <= 1 ? NULL : malloc(*size);
    if (bytes && get(program, bytes)) {
        free(bytes);
        return NULL;
    }
    return bytes;
}

bool nvrtc_compile(const struct nvrtc_job *job, char **image, size_t *size, char **log,
                   struct error *error) {
    nvrtcProgram program;
    nvrtcResult result = library.nvrtcCreateProgram(
        &program, job->source, job->name, (int)job->header_count, job->headers, job->header_names);
    if (!result) {
        result = compile_program(program, job);
        *log = fetch(program, library.nvrtcGetProgramLogSize, library.nvrtcGetProgramLog, size)
                   ?: *log;
        if (!result)
            *image = job->exact
                         ? fetch(program, library.nvrtcGetCUBINSize, library.nvrtcGetCUBIN, size)
                         : fetch(program, library.nvrtcGetPTXSize, library.nvrtcGetPTX, size);
        library.nvrtcDestroyProgram(&program);
    }
    if (result)
        return fail(error, GPUOPS_COMPILE_FAILED, "NVRTC cannot compile %.200s: %s", job->name,
                    library.nvrtcGetErrorString(result));
    return *image || fail_no_memory(error);
}

static bool load_from(const char *folder, const char *library_folder) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/libnvrtc.so.%d", folder, library_folder, TOOLKIT_MAJOR);
    struct stat status;
    void *handle = stat(path, &status) ? NULL : dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle || !realpath(folder, root))
        return false;
#define FIND(function)                                  \
    if (!(library.function = dlsym(handle, #function))) \
        return false;
    NVRTC_FUNCTIONS(FIND)
#undef FIND
    int major_version, minor_version;
    library.nvrtcVersion(&major_version, &minor_version);
    has_cache = major_version > 12 || minor_version >= 9;
    /* NVRTC gives no patch number, so the library's size stands in for it. */
    snprintf(version, sizeof version, "%d.%d+%lld", major_version, minor_version,
             (long long)status.st_size);
    /* NVRTC asks for this by name alone, and the folder need not be one that the loader knows. */
    snprintf(path, sizeof path, "%s/%s/libnvrtc-builtins.so.%d.%d", folder, library_folder,
             major_version, minor_version);
    dlopen(path, RTLD_NOW | RTLD_LOCAL);
    return true;
}

static bool warm_up(struct error *error) {
    struct nvrtc_job job = {.name = "warm.cu",
                            .source = "__global__ void warm(float *x) { *x = tanhf(*x); }",
                            .arch = "sm_80",
                            .exact = true};
    CLEANUP(free_pointer) char *image = NULL;
    CLEANUP(free_pointer) char *log = NULL;
    size_t size;
    return nvrtc_compile(&job, &image, &size, &log, error);
}

bool toolkit_load(struct error *error) {
    const char *const roots[] = {getenv("CUDA_HOME"), TOOLKIT_ROOT};
    const char *const library_folders[] = {"lib64", "lib", TOOLKIT_LIBRARY_FOLDER};
    for (size_t i = 0; i < COUNT_OF(roots); i++)
        for (size_t j = 0; roots[i] && j < COUNT_OF(library_folders); j++)
            if (load_from(roots[i], library_folders[j]))
                return warm_up(error);
    return fail(error, GPUOPS_UNSUPPORTED,
                "the daemon finds no CUDA Toolkit %d (libnvrtc.so.%d) in $CUDA_HOME or in %s",
                TOOLKIT_MAJOR, TOOLKIT_MAJOR, TOOLKIT_ROOT);
}
