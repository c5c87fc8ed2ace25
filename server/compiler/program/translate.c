/* CUDA C to PTX, and PTX to cubin. NVRTC is quick, and nvcc takes what it refuses: host code, and
 * the C library's headers. */
#include "server/compiler/program/translate.h"

#include "kernels/cuda/compile/toolkit.h"
#include "proto/util.h"
#include "server/compiler/compiler.h"
#include "server/compiler/program/signature.h"
#include "server/process/io.h"

#include <ctype.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>

/* Deep enough for headers that are included as "../../common/helper.h". */
#define WORK_FOLDER "_/_/_/_/_/_/_/_/"
#define SOURCE_FILE "gpuops-source.cu"
#define PTX_FILE "kernel.ptx"
#define CUBIN_FILE "kernel.cubin"
#define LOG_FILE "gpuops-messages"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum {
    MAX_PTX_BYTES = 128 << 20
};

struct translation {
    const Gpuops__CompileRequest *request;
    char *code;
    size_t code_size;
    char *name; /* the source's, fit for a #line */
    char arch[16];
    char *log;
    const char *epilogue; /* lines to follow the code */
    bool needs_nvcc;
    bool *compiled;
};

/* CUDA 13 no longer declares these, and old programs call them from host code, which never runs.
 * They are templates so that any other declaration wins. */
static const char removed_host_functions[] =
    "template <class = void> cudaError_t cudaThreadSynchronize();\n"
    "template <class = void> cudaError_t cudaThreadExit();\n"
    "template <class = void> cudaError_t cudaThreadSetLimit(cudaLimit, size_t);\n"
    "template <class = void> cudaError_t cudaThreadGetLimit(size_t *, cudaLimit);\n"
    "template <class = void> cudaError_t cudaThreadSetCacheConfig(cudaFuncCache);\n"
    "template <class = void> cudaError_t cudaThreadGetCacheConfig(cudaFuncCache *);\n";

static char *read_file(const char *path, size_t limit, size_t *size) {
    CLEANUP(close_fd) int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    return read_all(fd, limit, size);
}

static bool write_file(char *path, const void *bytes, size_t size, struct error *error) {
    for (char *slash = path; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    CLEANUP(close_fd) int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0 || !write_all(fd, bytes, size))
        return fail(error, errno == ENOSPC ? GPUOPS_LIMIT : GPUOPS_INVALID,
                    "cannot put '%.200s' in the compiler's folder: %s", path, strerror(errno));
    return true;
}

static char *terminated(const ProtobufCBinaryData *content) {
    char *text = calloc(content->len + 1, 1);
    return text && content->len ? memcpy(text, content->data, content->len) : text;
}

/* nvcc takes a lone CR for the end of a line, but NVRTC lets a // comment run past it. */
static void end_lines_with_lf(char *text, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (text[i] == '\r' && (i + 1 == size || text[i + 1] != '\n'))
            text[i] = '\n';
}

/* Runs one of the toolkit's programs, and adds what it prints to the log. */
static bool run_tool(struct translation *t, const char *argv[], struct error *error) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/bin/%s", toolkit_root(), argv[0]);
    const char *tool = argv[0];
    argv[0] = path;
    char *environment[] = {"PATH=/usr/bin:/bin", "TMPDIR=.", "LC_ALL=C", NULL};
    CLEANUP(close_fd) int log = open(LOG_FILE, O_RDWR | O_CREAT | O_TRUNC, 0600);
    if (dup2(log, STDOUT_FILENO) < 0 || dup2(log, STDERR_FILENO) < 0)
        return fail(error, GPUOPS_LIMIT, "cannot write the compiler's folder: %s", strerror(errno));
    pid_t pid;
    int status, problem = posix_spawn(&pid, path, NULL, NULL, (char **)argv, environment);
    if (problem)
        return fail(error, GPUOPS_UNSUPPORTED, "cannot run %.300s: %s", path, strerror(problem));
    bool succeeded = waitpid(pid, &status, 0) == pid && !status;

    static char printed[MAX_COMPILER_LOG_BYTES];
    int length = (int)MAX(pread(log, printed, sizeof printed, 0), 0);
    char *both;
    if (asprintf(&both, "%s%.*s", t->log, length, printed) < 0)
        return fail_no_memory(error);
    t->log = both;
    return succeeded ||
           fail(error, GPUOPS_COMPILE_FAILED, "%s cannot compile %.200s", tool, t->name);
}

/* The code, and after it lines that make the compiler show which kernel a name means and what its
 * type is: see signature.h. */
static char *source_text(const struct translation *t, bool for_nvcc, bool with_probe) {
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return NULL;
    if (for_nvcc)
        fputs(removed_host_functions, stream);
    /* Not as options, which nvcc would split at commas and hand to a shell. */
    for (size_t i = 0; for_nvcc && i < t->request->source->n_defines; i++) {
        const char *define = t->request->source->defines[i], *equals = strchrnul(define, '=');
        if (*define != '-')
            fprintf(stream, "#define %.*s %s\n", (int)(equals - define), define,
                    *equals ? equals + 1 : "1");
    }
    fprintf(stream, "#line 1 \"%s\"\n%s\n\n%s", t->name, t->code, t->epilogue);
    if (with_probe)
        fprintf(stream,
                "\n#line 1 \"the kernel's name\"\n"
                "__device__ auto " PROBE_VARIABLE " = &%s;\n"
                "template <class> __global__ void " PROBE_KERNEL "() {}\n"
                "template __global__ void " PROBE_KERNEL "<decltype(" PROBE_VARIABLE ")>();\n",
                t->request->kernel);
    return fclose(stream) ? NULL : text;
}

static const char *include_folder(const struct translation *t) {
    return *t->request->trusted_folder ? t->request->trusted_folder : ".";
}

/* As files, so that an #include looks beside its own file first. */
static bool write_headers(struct translation *t, struct error *error) {
    const Gpuops__Source *source = t->request->source;
    /* NVRTC does not see the system's headers, and would answer that they are missing. */
    const char *question = "__has_include";
    t->needs_nvcc = strstr(t->code, question);
    for (size_t i = 0; i < source->n_headers; i++) {
        const Gpuops__File *header = source->headers[i];
        const ProtobufCBinaryData *content = &header->content;
        end_lines_with_lf((char *)content->data, content->len);
        if (*header->name != '/' && !write_file(header->name, content->data, content->len, error))
            return false;
        if (content->len && memmem(content->data, content->len, question, strlen(question)))
            t->needs_nvcc = true;
    }
    return true;
}

static bool with_nvrtc(struct translation *t, bool with_probe, char **ptx, struct error *error) {
    const Gpuops__Source *source = t->request->source;
    const char **names = calloc(2 * source->n_headers + 1, sizeof *names);
    struct nvrtc_job job = {
        .name = t->name,
        .source = source_text(t, false, with_probe),
        .arch = t->arch,
        .header_names = names,
        .headers = names + source->n_headers,
        .defines = (const char *const *)source->defines,
        .define_count = source->n_defines,
        .include_folder = include_folder(t),
    };
    bool whole = names && job.source;
    for (size_t i = 0; whole && i < source->n_headers; i++) {
        const Gpuops__File *header = source->headers[i];
        /* The others are files. */
        if (*header->name != '/')
            continue;
        names[job.header_count] = header->name;
        whole = (names[source->n_headers + job.header_count++] = terminated(&header->content));
    }
    size_t size;
    bool done = whole ? nvrtc_compile(&job, ptx, &size, &t->log, error) : fail_no_memory(error);
    free(names);
    return done;
}

static bool with_nvcc(struct translation *t, bool with_probe, char **ptx, struct error *error) {
    const Gpuops__Source *source = t->request->source;
    for (size_t i = 0; i < source->n_headers; i++)
        if (*source->headers[i]->name == '/')
            return fail(error, GPUOPS_INVALID,
                        "cannot put '%.200s' in the compiler's folder: its name is absolute",
                        source->headers[i]->name);
    CLEANUP(free_pointer) char *text = source_text(t, true, with_probe);
    if (!text)
        return fail_no_memory(error);
    const char *argv[MAX_DEFINES + 10] = {"nvcc", "-ptx",   "-arch",    t->arch,
                                          "-o",   PTX_FILE, SOURCE_FILE};
    size_t count = 0;
    while (argv[count])
        count++;
    for (size_t i = 0; i < source->n_defines; i++)
        if (*source->defines[i] == '-')
            argv[count++] = source->defines[i];
    argv[count++] = "-I";
    argv[count] = include_folder(t);
    t->log = "";
    if (!write_file(SOURCE_FILE, text, strlen(text), error) || !run_tool(t, argv, error))
        return false;
    size_t size;
    *ptx = read_file(PTX_FILE, MAX_PTX_BYTES, &size);
    return *ptx || fail(error, GPUOPS_LIMIT, "the PTX is over %s", size_text(MAX_PTX_BYTES).text);
}

static bool with_either(struct translation *t, bool with_probe, char **ptx, struct error *error) {
    bool has_nvcc = !access("/usr/bin/g++", X_OK);
    *t->compiled = true;
    if (!(t->needs_nvcc && has_nvcc) && with_nvrtc(t, with_probe, ptx, error))
        return true;
    if (!has_nvcc)
        return fail(error, GPUOPS_COMPILE_FAILED,
                    "NVRTC cannot compile %.200s (host code and the C library's headers need g++ "
                    "on the daemon's machine)",
                    t->name);
    return with_nvcc(t, with_probe, ptx, error);
}

static bool make_cubin(struct translation *t, const char *ptx, ProtobufCBinaryData *cubin,
                       struct error *error) {
    char specific[32];
    snprintf(specific, sizeof specific, ".target %sa", t->request->arch);
    const char *arch = strstr(ptx, specific) ? specific + strlen(".target ") : t->request->arch;
    const char *argv[] = {"ptxas", "-arch", arch, "-o", CUBIN_FILE, PTX_FILE, NULL};
    if (!write_file(PTX_FILE, ptx, strlen(ptx), error) || !run_tool(t, argv, error))
        return false;
    cubin->data = (uint8_t *)read_file(CUBIN_FILE, SIZE_MAX, &cubin->len);
    return cubin->data || fail_no_memory(error);
}

static bool is_ptx(const char *text) {
    for (;;) {
        text += strspn(text, " \t\r\n");
        if (!strncmp(text, "//", 2))
            text = strchrnul(text, '\n');
        else if (!strncmp(text, "/*", 2) && strstr(text + 2, "*/"))
            text = strstr(text + 2, "*/") + 2;
        else
            return !strncmp(text, ".version", strlen(".version"));
    }
}

/* Where the probe does not compile, the types stay unknown, as they are in a cubin. */
static char *probe_types(const struct translation *t, const Gpuops__Signature *signature,
                         bool with_kernels) {
    CLEANUP(free_pointer) char *probe = type_probe(signature, with_kernels);
    struct translation again = *t;
    struct error unused;
    char *ptx;
    again.epilogue = probe;
    return !probe ? "" : with_either(&again, false, &ptx, &unused) ? ptx : NULL;
}

/* Compiles the source for the request's kernel alone, which the compiler looks up by its name. */
static bool load_by_probe(struct translation *t, Gpuops__Outcome *outcome, struct error *error) {
    char *ptx;
    if (!with_either(t, true, &ptx, error))
        return false;
    const char *probed = take_probe(ptx);
    if (!make_cubin(t, ptx, &outcome->image, error) ||
        !describe_kernel(t->request->kernel, probed, ptx, outcome, error))
        return false;
    apply_variable_probe(outcome->signature, probe_types(t, outcome->signature, false) ?: "");
    return true;
}

static bool describe(const struct translation *t, const char *ptx, Gpuops__Outcome *outcome,
                     struct error *error) {
    return t->request->as_module ? describe_module(ptx, outcome, error)
                                 : describe_kernel(t->request->kernel, NULL, ptx, outcome, error);
}

static bool load(struct translation *t, Gpuops__Translation *shared, Gpuops__Outcome *outcome,
                 struct error *error) {
    const char *kernel = t->request->kernel;
    bool is_cuda = !is_ptx(t->code), is_new = !shared->cubin.len;
    /* So that the instructions that only this very GPU has can be used. */
    if (strtol(t->arch + 3, NULL, 10) >= 90 && isdigit(t->arch[strlen(t->arch) - 1]))
        snprintf(t->arch, sizeof t->arch, "%sa", t->request->arch);
    bool can_probe = is_cuda && *kernel && !strchr(kernel, '(') && strncmp(kernel, "_Z", 2) != 0;
    if (can_probe && strchr(kernel, '<'))
        return load_by_probe(t, outcome, error);
    if (is_new) {
        shared->ptx = t->code;
        if ((is_cuda && !with_either(t, false, &shared->ptx, error)) ||
            !make_cubin(t, shared->ptx, &shared->cubin, error))
            return false;
        shared->log = t->log;
    }
    t->log = shared->log;
    outcome->image = shared->cubin;
    bool found = describe(t, shared->ptx, outcome, error);
    if (found && is_new && is_cuda)
        shared->type_probe_ptx = probe_types(t, outcome->signature, true)
                                     ?: probe_types(t, outcome->signature, false) ?: "";
    if (found) {
        apply_variable_probe(outcome->signature, shared->type_probe_ptx);
        if (apply_kernel_probe(outcome->signature, shared->type_probe_ptx))
            return true;
    } else if (is_new) {
        /* Its types were not probed, so no other kernel may use it. */
        shared->cubin.len = 0;
    }
    /* The symbol of an extern "C" kernel does not say which namespace it is in. */
    struct translation again = *t;
    struct error unused;
    if (can_probe && strstr(t->code, "extern \"C\"") && load_by_probe(&again, outcome, &unused))
        return true;
    if (!found || outcome->image.data == shared->cubin.data)
        return found;
    /* The probe named something that is no kernel, and has replaced the description. */
    outcome->image = shared->cubin;
    if (!describe_kernel(kernel, NULL, shared->ptx, outcome, error))
        return false;
    apply_variable_probe(outcome->signature, shared->type_probe_ptx);
    return true;
}

static bool read_code(struct translation *t, struct error *error) {
    const Gpuops__File *file = t->request->source->code;
    t->name = strdup(*file->name ? file->name : "kernel.cu");
    if (!t->name)
        return fail_no_memory(error);
    for (char *c = t->name; (c = strpbrk(c, "\"\\"));)
        *c = '_';
    if (!t->request->source->trusted) {
        t->code_size = file->content.len;
        return (t->code = terminated(&file->content)) || fail_no_memory(error);
    }
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", t->request->trusted_folder, file->name);
    t->code = read_file(path, MAX_IMAGE_BYTES, &t->code_size);
    return t->code || fail(error, GPUOPS_NOT_FOUND,
                           "the folder of trusted kernels has no readable file '%.200s'", t->name);
}

static bool make_image(struct translation *t, Gpuops__Translation *shared, Gpuops__Outcome *outcome,
                       struct error *error) {
    const Gpuops__CompileRequest *request = t->request;
    if (request->fused) {
        struct nvrtc_job job = {.name = t->name, .source = t->code, .arch = t->arch, .exact = true};
        return nvrtc_compile(&job, (char **)&outcome->image.data, &outcome->image.len, &t->log,
                             error);
    }
    bool is_load = *request->kernel || request->as_module;
    if (!strncmp(t->code, ELFMAG, SELFMAG)) {
        outcome->image = (ProtobufCBinaryData){t->code_size, (uint8_t *)t->code};
        if (!is_load)
            return fail(error, GPUOPS_INVALID, "%.200s is compiled already", t->name);
        return describe(t, NULL, outcome, error);
    }
    if (strlen(t->code) + 1 < t->code_size)
        return fail(error, GPUOPS_INVALID, "%.200s is not CUDA C, PTX or a cubin: it has NUL bytes",
                    t->name);
    if (!strncmp(t->code, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)))
        t->code += strlen(BYTE_ORDER_MARK);
    end_lines_with_lf(t->code, strlen(t->code));
    char folder[] = WORK_FOLDER LOG_FILE;
    if (!write_file(folder, "", 0, error) || chdir(WORK_FOLDER))
        return fail(error, GPUOPS_LIMIT, "cannot write the compiler's folder: %s", strerror(errno));

    char *ptx = t->code;
    if (is_ptx(ptx) && !request->cubin)
        return fail(error, GPUOPS_INVALID, "%.200s is PTX already", t->name);
    if (!write_headers(t, error))
        return false;
    if (is_load)
        return load(t, shared, outcome, error);
    if (!is_ptx(ptx) && !with_either(t, false, &ptx, error))
        return false;
    if (request->cubin)
        return make_cubin(t, ptx, &outcome->image, error);
    outcome->image = (ProtobufCBinaryData){strlen(ptx), (uint8_t *)ptx};
    return true;
}

bool translate(const Gpuops__CompileRequest *request, Gpuops__Translation *shared,
               Gpuops__Outcome *outcome, bool *compiled, struct error *error) {
    static struct translation t;
    t = (struct translation){.request = request, .log = "", .epilogue = "", .compiled = compiled};
    snprintf(t.arch, sizeof t.arch, "%s", request->arch);
    bool done = read_code(&t, error) && make_image(&t, shared, outcome, error);
    outcome->log = t.log;
    if (strlen(t.log) > MAX_COMPILER_LOG_BYTES)
        t.log[MAX_COMPILER_LOG_BYTES] = '\0';
    if (done && outcome->image.len > MAX_IMAGE_BYTES)
        return fail(error, GPUOPS_LIMIT, "the image has %s, over the limit of %s",
                    size_text(outcome->image.len).text, size_text(MAX_IMAGE_BYTES).text);
    return done;
}
