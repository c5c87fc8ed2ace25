/* Decides which steps deserve a fused kernel, and has those compiled in the background. */
#include "server/base/counters.h"
#include "server/base/log.h"
#include "server/compiler/compiler.h"
#include "server/engine/internal.h"

#include <string.h>

enum {
    MAX_BUILDS = 64,
    HOT_RUNS = 16,
};

static const uint64_t LARGE_NS = 20 * MICROSECOND;
static const uint64_t LARGE_STEP_NS = 8 * MICROSECOND;
/* Making a source costs microseconds, so an executable does so only now and then, and briefly. */
static const uint64_t ASKING_NS = 100 * MICROSECOND;
static const uint64_t ASK_EVERY_NS = 5 * MILLISECOND;
static const uint64_t FORGET_FAILURE_NS = 60 * SECOND;

/* A kernel that is being compiled, is waiting to be loaded, or has failed. */
struct build {
    struct link link, in_compiled;
    struct jit *jit;
    char *source;
    struct compilation *compilation;
    void *image;
    size_t image_size;
    uint64_t failed_ns;
    struct error failure;
};

struct jit {
    struct engine *engine;
    struct compiler *compiler;
    struct link builds, compiled;
    size_t build_count;
    struct wait_queue build_ended;
};

struct jit *jit_new(struct engine *engine, struct compiler *compiler) {
    struct jit *jit = calloc(1, sizeof *jit);
    if (jit) {
        jit->engine = engine;
        jit->compiler = compiler;
        list_init(&jit->builds);
        list_init(&jit->compiled);
    }
    return jit;
}

static void free_build(struct build *build) {
    if (build->compilation)
        compilation_abandon(build->compilation);
    build->jit->build_count--;
    list_remove(&build->link);
    list_remove(&build->in_compiled);
    free(build->source);
    free(build->image);
    free(build);
}

void jit_free(struct jit *jit) {
    if (!jit)
        return;
    LIST_FOR_EACH (struct build, build, &jit->builds, link)
        free_build(build);
    free(jit);
}

static void give_up(struct build *build) {
    log_message(LOG_WARNING, "no fused kernel, so the interpreter serves: %s",
                build->failure.message);
    wait_queue_wake(&build->jit->build_ended);
    build->failed_ns = build->jit->engine->now_ns;
    list_remove(&build->in_compiled);
}

static void on_compiled(void *context, const struct compiled *compiled) {
    struct build *build = context;
    build->compilation = NULL;
    build->failure = compiled->error;
    if (!compiled->error.status && !(build->image = malloc(compiled->image_size)))
        (void)fail_no_memory(&build->failure);
    if (!build->image) {
        give_up(build);
        return;
    }
    memcpy(build->image, compiled->image, compiled->image_size);
    build->image_size = compiled->image_size;
    list_append(&build->jit->compiled, &build->in_compiled);
}

bool jit_has_images(const struct jit *jit) {
    return !list_is_empty(&jit->compiled);
}

void jit_load_one(struct jit *jit) {
    struct backend *backend = jit->engine->backend;
    struct build *build = LIST_FIRST(&jit->compiled, struct build, in_compiled);
    if (!backend->ops->load_fused(backend, build->source, build->image, build->image_size,
                                  &build->failure)) {
        give_up(build);
        return;
    }
    counters.fused_kernels_loaded++;
    wait_queue_wake(&jit->build_ended);
    free_build(build);
}

/* The build for the step's kernel; null if there is no room for one just now. */
static struct build *build_for(struct jit *jit, const struct prepared *prepared) {
    struct backend *backend = jit->engine->backend;
    char *source = backend->ops->fused_source(backend, prepared);
    if (!source)
        return NULL;
    LIST_FOR_EACH (struct build, build, &jit->builds, link) {
        if (build->failed_ns && jit->engine->now_ns - build->failed_ns > FORGET_FAILURE_NS) {
            free_build(build);
        } else if (!strcmp(build->source, source)) {
            free(source);
            return build;
        }
    }
    struct build *build = jit->build_count < MAX_BUILDS ? calloc(1, sizeof *build) : NULL;
    if (!build) {
        free(source);
        return NULL;
    }
    build->jit = jit;
    build->source = source;
    list_init(&build->in_compiled);
    list_append(&jit->builds, &build->link);
    jit->build_count++;
    struct compile_request request = {.fused_source = source, .arch = backend->device.arch};
    build->compilation =
        compiler_start(jit->compiler, &request, on_compiled, build, &build->failure);
    if (!build->compilation)
        give_up(build);
    return build;
}

static bool lacks_kernel(const struct jit *jit, const struct prepared *prepared) {
    struct backend *backend = jit->engine->backend;
    return prepared && prepared->fusable && !backend->ops->is_fused(backend, prepared);
}

size_t engine_pending_kernels(const struct engine *engine) {
    size_t count = 0;
    LIST_FOR_EACH (const struct build, build, &engine->jit->builds, link)
        count += !build->failed_ns;
    return count;
}

bool jit_require(struct jit *jit, struct executable *executable, struct wait_queue **compiled,
                 struct error *error) {
    *compiled = NULL;
    for (uint32_t at = 0; at < executable->count;) {
        const struct prepared *work = executable_take(executable, &at);
        if (!lacks_kernel(jit, work))
            continue;
        const struct build *build = build_for(jit, work);
        if (build && build->failed_ns) {
            *error = build->failure;
            return false;
        }
        if (!build && !engine_pending_kernels(jit->engine))
            return fail(error, GPUOPS_NO_MEMORY, "there is no room to compile a fused kernel");
        *compiled = &jit->build_ended;
    }
    return true;
}

void jit_consider(struct jit *jit, struct executable *executable) {
    uint64_t now = jit->engine->now_ns;
    bool is_hot = ++executable->runs >= HOT_RUNS;
    if ((!is_hot && executable->estimate_ns < LARGE_NS) ||
        now - executable->jit_asked_ns <= ASK_EVERY_NS)
        return;
    executable->jit_asked_ns = now;
    uint64_t end = now_ns() + ASKING_NS;
    uint32_t at = executable->jit_next_step;
    while (at < executable->count && now_ns() < end) {
        const struct prepared *work = executable_take(executable, &at);
        if (work && (is_hot || work->estimate_ns >= LARGE_STEP_NS) && lacks_kernel(jit, work))
            build_for(jit, work);
    }
    executable->jit_next_step = at < executable->count ? at : 0;
}
