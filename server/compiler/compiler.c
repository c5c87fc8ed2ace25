/* The daemon's side of the compiler service: checks requests, takes turns, and reads outcomes.
 *
 * Each compilation has a socket of its own to a process that gpuops-compiler forks for it. The
 * request goes there in a memfd, and the outcome replaces it. Closing the socket ends the work. */
#include "server/compiler/compiler.h"

#include "proto/arena.h"
#include "proto/list.h"
#include "server/base/counters.h"
#include "server/base/log.h"
#include "server/compiler/kernel_names.h"
#include "server/process/io.h"
#include "server/process/process.h"

#include <compile.pb-c.h>
#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum {
    MAX_RUNNING_FOR_USERS = 4,
    MAX_RUNNING_FOR_UID = 2,
    /* A model has dozens of fused kernels, and is several times slower until they are all there. */
    MAX_RUNNING_FOR_DAEMON = 4,
    MAX_HEADERS = 256,
    MAX_WORD_BYTES = 4096, /* a define, or the name of a file */
};

#define THE_DAEMON ((uid_t)-1)

struct compiler {
    struct event_base *events;
    struct compiler_settings settings;
    struct event *turn; /* starts those that may start */
    struct link waiting, running;
    pid_t pid;
    int socket;
};

struct compilation {
    struct compiler *compiler;
    struct link link;
    uid_t owner;
    int memfd, socket;
    struct event *ended;
    compile_callback *done;
    void *context;
};

static void stop_program(struct compiler *compiler) {
    if (compiler->socket < 0)
        return;
    close_fd(&compiler->socket);
    kill(compiler->pid, SIGKILL);
    waitpid(compiler->pid, NULL, 0);
}

static bool start_program(struct compiler *compiler, struct error *error) {
    char cache_bytes[24], memory_bytes[24];
    snprintf(cache_bytes, sizeof cache_bytes, "%" PRIu64, compiler->settings.cache_bytes);
    snprintf(memory_bytes, sizeof memory_bytes, "%" PRIu64, compiler->settings.memory_bytes);
    const char *argv[] = {"gpuops-compiler", compiler->settings.cache_folder, cache_bytes,
                          memory_bytes, NULL};
    stop_program(compiler);
    return process_start(argv, STDERR_FILENO, &compiler->pid, &compiler->socket, error);
}

void compilation_abandon(struct compilation *compilation) {
    list_remove(&compilation->link);
    if (compilation->ended)
        event_free(compilation->ended);
    close_fd(&compilation->memfd);
    close_fd(&compilation->socket);
    event_active(compilation->compiler->turn, 0, 0);
    free(compilation);
}

static void finish(struct compilation *compilation, const struct compiled *compiled) {
    compile_callback *done = compilation->done;
    void *context = compilation->context;
    compilation_abandon(compilation);
    done(context, compiled);
}

/* The outcome was written by a process that has read a user's source. */
static void take_outcome(Gpuops__Outcome *outcome, struct compiled *compiled) {
    if (strlen(outcome->log) > MAX_COMPILER_LOG_BYTES)
        outcome->log[MAX_COMPILER_LOG_BYTES] = '\0';
    text_make_plain(outcome->log, "\n\t");
    compiled->log = outcome->log;
    if (outcome->status == GPUOPS__STATUS__OK && outcome->image.len <= MAX_IMAGE_BYTES) {
        compiled->error.status = GPUOPS_OK;
        compiled->image = outcome->image.data;
        compiled->image_size = outcome->image.len;
        return;
    }
    gpuops_status status = (gpuops_status)outcome->status;
    if (status < GPUOPS_INVALID || status > GPUOPS_UNSUPPORTED)
        status = GPUOPS_COMPILE_FAILED;
    error_format(&compiled->error, status, "%s", outcome->message);
    text_make_plain(compiled->error.message, "");
}

static void on_ended(evutil_socket_t socket, short what, void *context) {
    struct compilation *compilation = context;
    const struct compiler_settings *settings = &compilation->compiler->settings;
    struct compiled compiled = {.log = ""};
    CLEANUP(arena_free) struct arena arena;
    uint64_t first[128];
    arena_init(&arena, first, sizeof first, 2 * MAX_IMAGE_BYTES);

    bool cached = false;
    bool answered = recv(socket, &cached, sizeof cached, MSG_DONTWAIT) == sizeof cached;
    *(cached ? &counters.compile_cache_hits : &counters.compiles) += 1;
    size_t size = 0;
    CLEANUP(free_pointer)
    char *bytes = answered ? read_all(compilation->memfd, MAX_OUTCOME_BYTES, &size) : NULL;
    Gpuops__Outcome *outcome =
        bytes ? gpuops__outcome__unpack(&arena.allocator, size, (uint8_t *)bytes) : NULL;
    compiled.packed = bytes;
    compiled.packed_size = size;
    if (outcome)
        take_outcome(outcome, &compiled);
    else if (what & EV_TIMEOUT)
        error_format(&compiled.error, GPUOPS_LIMIT, "compiling took longer than the limit of %g s",
                     (double)settings->time_limit_ns / SECOND);
    else
        error_format(&compiled.error, GPUOPS_COMPILE_FAILED,
                     "the compiler crashed, or needed more than its limit of %s of memory",
                     size_text(settings->memory_bytes).text);
    finish(compilation, &compiled);
}

static bool run(struct compilation *compilation, struct error *error) {
    struct compiler *compiler = compilation->compiler;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return fail(error, GPUOPS_LIMIT, "cannot start a compiler: %s", strerror(errno));
    compilation->socket = ends[0];
    CLEANUP(close_fd) int theirs = ends[1];
    if (!descriptor_send(compilation->socket, compilation->memfd))
        return fail(error, GPUOPS_LIMIT, "cannot start a compiler: %s", strerror(errno));
    if (!descriptor_send(compiler->socket, theirs)) {
        if (!start_program(compiler, error))
            return false;
        if (!descriptor_send(compiler->socket, theirs))
            return fail(error, GPUOPS_LIMIT, "cannot reach the compiler: %s", strerror(errno));
    }
    uint64_t ns = compiler->settings.time_limit_ns;
    struct timeval limit = {(time_t)(ns / SECOND), (suseconds_t)(ns % SECOND / MICROSECOND)};
    compilation->ended = event_new(compiler->events, ends[0], EV_READ, on_ended, compilation);
    return (compilation->ended && !event_add(compilation->ended, &limit)) || fail_no_memory(error);
}

/* The oldest of those whose owner has the fewest running. */
static struct compilation *choose_next(struct compiler *compiler) {
    struct compilation *best = NULL;
    int fewest = INT_MAX;
    LIST_FOR_EACH (struct compilation, candidate, &compiler->waiting, link) {
        int own = 0, users = 0;
        LIST_FOR_EACH (struct compilation, other, &compiler->running, link) {
            own += other->owner == candidate->owner;
            users += other->owner != THE_DAEMON;
        }
        bool has_room = candidate->owner == THE_DAEMON
                            ? own < MAX_RUNNING_FOR_DAEMON
                            : own < MAX_RUNNING_FOR_UID && users < MAX_RUNNING_FOR_USERS;
        if (has_room && own < fewest) {
            best = candidate;
            fewest = own;
        }
    }
    return best;
}

static void on_turn(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct compiler *compiler = context;
    struct compilation *next = choose_next(compiler);
    if (!next)
        return;
    event_active(compiler->turn, 0, 0);
    list_remove(&next->link);
    list_append(&compiler->running, &next->link);
    struct compiled compiled = {.log = ""};
    if (!run(next, &compiled.error))
        finish(next, &compiled);
}

static bool check_arch(const char *arch, struct error *error) {
    size_t digits = strncmp(arch, "sm_", 3) ? 0 : strspn(arch + 3, "0123456789");
    const char *suffix = digits == 2 || digits == 3 ? arch + 3 + digits : "?";
    if (*suffix && (!strchr("af", *suffix) || suffix[1]))
        return fail(error, GPUOPS_INVALID, "'%.32s' is not an architecture such as sm_90", arch);
    return true;
}

static bool is_one_line(const char *word) {
    size_t length = strcspn(word, "\n\r");
    return !word[length] && length <= MAX_WORD_BYTES && (!length || word[length - 1] != '\\');
}

/* nvcc hands its options to a shell, and many of them run programs or write files. */
static bool check_option(const char *option, struct error *error) {
    static const char *const safe[] = {
        "std=c++14",
        "std=c++17",
        "std=c++20",
        "use_fast_math",
        "expt-relaxed-constexpr",
        "extended-lambda",
        "fmad=true",
        "fmad=false",
        "ftz=true",
        "ftz=false",
        "prec-div=true",
        "prec-div=false",
        "prec-sqrt=true",
        "prec-sqrt=false",
    };
    for (size_t i = 0; i < COUNT_OF(safe); i++)
        if (!strcmp(option + 1 + (option[1] == '-'), safe[i]))
            return true;
    size_t folder = option[1] == 'I' && option[2] != '/' && option[2] != '-'
                        ? strspn(option + 2, IDENTIFIER "-/")
                        : 0;
    if (!strcmp(option, "-I.") || (folder && folder <= MAX_WORD_BYTES && !option[2 + folder]))
        return true;
    return fail(
        error, GPUOPS_INVALID,
        "'%.64s' is not one of the compiler options that can be given: --std=c++14, 17 or 20, "
        "--use_fast_math, --expt-relaxed-constexpr, --extended-lambda; --fmad, --ftz, "
        "--prec-div and --prec-sqrt with =true or =false; -I with a folder of the sent headers",
        option);
}

static bool check_source(const Gpuops__Source *source, struct error *error) {
    if (!source || !source->code)
        return fail(error, GPUOPS_INVALID, "the request has no source");
    if (source->n_headers > MAX_HEADERS || source->n_defines > MAX_DEFINES)
        return fail(error, GPUOPS_LIMIT, "a source may have at most %d headers and %d defines",
                    MAX_HEADERS, MAX_DEFINES);
    const char *name = source->code->name;
    if (!is_one_line(name))
        return fail(error, GPUOPS_INVALID, "the source's name is not one short line");
    if (source->trusted && (source->n_headers || source->n_defines || source->code->content.len))
        return fail(error, GPUOPS_INVALID,
                    "a trusted kernel takes no code, header or define from the client");
    if (source->trusted && (!*name || *name == '.' || strchr(name, '/')))
        return fail(error, GPUOPS_INVALID,
                    "a trusted kernel is named by its file alone, with no folder: not '%.64s'",
                    name);
    for (size_t i = 0; i < source->n_headers; i++)
        if (!*source->headers[i]->name || !is_one_line(source->headers[i]->name))
            return fail(error, GPUOPS_INVALID, "header %zu needs a name of one short line", i + 1);
    for (size_t i = 0; i < source->n_defines; i++) {
        const char *define = source->defines[i];
        if (*define == '-') {
            if (!check_option(define, error))
                return false;
            continue;
        }
        size_t length = strspn(define, IDENTIFIER);
        if (!length || !strchr("=(", define[length]) || !is_one_line(define))
            return fail(error, GPUOPS_INVALID, "define %zu is not NAME or NAME=VALUE, on one line",
                        i + 1);
    }
    return true;
}

static bool write_request(const struct compile_request *request, int fd) {
    Gpuops__File code = GPUOPS__FILE__INIT;
    Gpuops__Source fused = GPUOPS__SOURCE__INIT;
    Gpuops__CompileRequest message = GPUOPS__COMPILE_REQUEST__INIT;
    message.arch = (char *)request->arch;
    if (request->fused_source) {
        code.name = "fused.cu";
        code.content.data = (uint8_t *)request->fused_source;
        code.content.len = strlen(request->fused_source);
        fused.code = &code;
        message.source = &fused;
        message.fused = true;
    } else {
        message.source = (Gpuops__Source *)request->source;
        message.kernel = (char *)request->kernel;
        message.as_module = request->as_module;
        message.cubin = request->kernel || request->as_module || request->format == GPUOPS_CUBIN;
        message.uid = request->uid;
        message.trusted_folder = request->source->trusted ? (char *)request->trusted_folder : NULL;
    }
    return message_write(fd, &message.base);
}

struct compilation *compiler_start(struct compiler *compiler, const struct compile_request *request,
                                   compile_callback *done, void *context, struct error *error) {
    if ((compiler->socket < 0 && !start_program(compiler, error)) ||
        !check_arch(request->arch, error) ||
        (!request->fused_source && !check_source(request->source, error)) ||
        (request->kernel && !kernel_name_check(request->kernel, error)))
        return NULL;
    struct compilation *compilation = malloc(sizeof *compilation);
    if (!compilation) {
        (void)fail_no_memory(error);
        return NULL;
    }
    *compilation = (struct compilation){
        .compiler = compiler,
        .owner = request->fused_source ? THE_DAEMON : request->uid,
        .memfd = memfd_create("gpuops-compilation", MFD_CLOEXEC),
        .socket = -1,
        .done = done,
        .context = context,
    };
    list_append(&compiler->waiting, &compilation->link);
    if (compilation->memfd < 0 || !write_request(request, compilation->memfd)) {
        error_format(error, GPUOPS_NO_MEMORY, "cannot queue a compilation: %s", strerror(errno));
        compilation_abandon(compilation);
        return NULL;
    }
    event_active(compiler->turn, 0, 0);
    return compilation;
}

struct compiler *compiler_new(struct event_base *events, const struct compiler_settings *settings) {
    struct compiler *compiler = malloc(sizeof *compiler);
    if (!compiler)
        return NULL;
    *compiler = (struct compiler){.events = events, .settings = *settings, .socket = -1};
    list_init(&compiler->waiting);
    list_init(&compiler->running);
    compiler->settings.cache_folder = strdup(settings->cache_folder ? settings->cache_folder : "");
    compiler->turn = event_new(events, -1, 0, on_turn, compiler);
    if (!compiler->settings.cache_folder || !compiler->turn) {
        compiler_free(compiler);
        return NULL;
    }
    return compiler;
}

bool compiler_is_busy(const struct compiler *compiler) {
    return !list_is_empty(&compiler->waiting) || !list_is_empty(&compiler->running);
}

void compiler_end_process(struct compiler *compiler) {
    stop_program(compiler);
}

void compiler_free(struct compiler *compiler) {
    if (!compiler)
        return;
    LIST_FOR_EACH (struct compilation, compilation, &compiler->waiting, link)
        compilation_abandon(compilation);
    LIST_FOR_EACH (struct compilation, compilation, &compiler->running, link)
        compilation_abandon(compilation);
    stop_program(compiler);
    if (compiler->turn)
        event_free(compiler->turn);
    free((char *)compiler->settings.cache_folder);
    free(compiler);
}
