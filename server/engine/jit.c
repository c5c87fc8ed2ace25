/* Decides which steps deserve a fused kernel, and has those compiled in the background. */
#include "server/base/counters.h"
#include "server/base/log.h"
#include "server/compiler/compiler.h"
#include "server/engine/internal.h"

#include <string.h>

enum {
    MAX_ORDERS = 64,
    HOT_RUNS = 16,
};

static const uint64_t LARGE_NS = 20 * MICROSECOND;
static const uint64_t LARGE_STEP_NS = 8 * MICROSECOND;
/* Making a source costs microseconds, so an executable does so only now and then, and briefly. */
static const uint64_t ASKING_NS = 100 * MICROSECOND;
static const uint64_t ASK_EVERY_NS = 5 * MILLISECOND;
static const uint64_t FORGET_FAILURE_NS = 60 * SECOND;

/* A kernel that is being compiled, is waiting to be loaded, or has failed. */
struct order {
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
    struct link orders, compiled;
    size_t order_count;
    struct wait_queue order_ended;
};

struct jit *jit_new(struct engine *engine, struct compiler *compiler) {
    struct jit *jit = calloc(1, sizeof *jit);
    if (jit) {
        jit->engine = engine;
        jit->compiler = compiler;
        list_init(&jit->orders);
        list_init(&jit->compiled);
    }
    return jit;
}

static void free_order(struct order *order) {
    if (order->compilation)
        compilation_abandon(order->compilation);
    order->jit->order_count--;
    list_remove(&order->link);
    list_remove(&order->in_compiled);
    free(order->source);
    free(order->image);
    free(order);
}

void jit_free(struct jit *jit) {
    if (!jit)
        return;
    LIST_FOR_EACH (struct order, order, &jit->orders, link)
        free_order(order);
    free(jit);
}

static void give_up(struct order *order) {
    log_message(LOG_WARNING, "no fused kernel, so the interpreter serves: %s",
                order->failure.message);
    wait_queue_wake(&order->jit->order_ended);
    order->failed_ns = order->jit->engine->now_ns;
    list_remove(&order->in_compiled);
}

static void on_compiled(void *context, const struct compiled *compiled) {
    struct order *order = context;
    order->compilation = NULL;
    order->failure = compiled->error;
    if (!compiled->error.status && !(order->image = malloc(compiled->image_size)))
        (void)fail_no_memory(&order->failure);
    if (!order->image) {
        give_up(order);
        return;
    }
    memcpy(order->image, compiled->image, compiled->image_size);
    order->image_size = compiled->image_size;
    list_append(&order->jit->compiled, &order->in_compiled);
}

bool jit_has_images(const struct jit *jit) {
    return !list_is_empty(&jit->compiled);
}

void jit_load_one(struct jit *jit) {
    struct backend *backend = jit->engine->backend;
    struct order *order = LIST_FIRST(&jit->compiled, struct order, in_compiled);
    if (!backend->ops->load_fused(backend, order->source, order->image, order->image_size,
                                  &order->failure)) {
        give_up(order);
        return;
    }
    counters.fused_kernels_loaded++;
    wait_queue_wake(&jit->order_ended);
    free_order(order);
}

/* The order for the step's kernel; null if there is no room for one just now. */
static struct order *order_for(struct jit *jit, const struct prepared *prepared) {
    struct backend *backend = jit->engine->backend;
    char *source = backend->ops->fused_source(backend, prepared);
    if (!source)
        return NULL;
    LIST_FOR_EACH (struct order, order, &jit->orders, link) {
        if (order->failed_ns && jit->engine->now_ns - order->failed_ns > FORGET_FAILURE_NS) {
            free_order(order);
        } else if (!strcmp(order->source, source)) {
            free(source);
            return order;
        }
    }
    struct order *order = jit->order_count < MAX_ORDERS ? calloc(1, sizeof *order) : NULL;
    if (!order) {
        free(source);
        return NULL;
    }
    order->jit = jit;
    order->source = source;
    list_init(&order->in_compiled);
    list_append(&jit->orders, &order->link);
    jit->order_count++;
    struct compile_request request = {.fused_source = source, .arch = backend->device.arch};
    order->compilation =
        compiler_start(jit->compiler, &request, on_compiled, order, &order->failure);
    if (!order->compilation)
        give_up(order);
    return order;
}

static bool lacks_kernel(const struct jit *jit, const struct prepared *prepared) {
    struct backend *backend = jit->engine->backend;
    return prepared && prepared->fusable && !backend->ops->is_fused(backend, prepared);
}

static bool has_live_order(const struct jit *jit) {
    LIST_FOR_EACH (const struct order, order, &jit->orders, link)
        if (!order->failed_ns)
            return true;
    return false;
}

bool jit_require(struct jit *jit, struct executable *executable, struct wait_queue **compiled,
                 struct error *error) {
    *compiled = NULL;
    for (uint32_t at = 0; at < executable->count;) {
        const struct prepared *work = executable_take(executable, &at);
        if (!lacks_kernel(jit, work))
            continue;
        const struct order *order = order_for(jit, work);
        if (order && order->failed_ns) {
            *error = order->failure;
            return false;
        }
        if (!order && !has_live_order(jit))
            return fail(error, GPUOPS_NO_MEMORY, "there is no room to compile a fused kernel");
        *compiled = &jit->order_ended;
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
            order_for(jit, work);
    }
    executable->jit_next_step = at < executable->count ? at : 0;
}
