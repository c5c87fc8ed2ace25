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
/* Making a source costs microseconds, so a routine does not do so on every run. */
static const uint64_t ASK_EVERY_NS = 5 * MILLISECOND;
static const uint64_t FORGET_FAILURE_NS = 60 * SECOND;

/* A kernel that is being compiled, is waiting to be loaded, or has failed. */
struct order {
    struct link link, in_compiled;
    struct fusion *fusion;
    char *source;
    struct compilation *compilation;
    void *image;
    size_t image_size;
    uint64_t failed_ns;
    struct error failure;
};

struct fusion {
    struct engine *engine;
    struct compiler *compiler;
    struct link orders, compiled;
    size_t order_count;
};

struct fusion *fusion_new(struct engine *engine, struct compiler *compiler) {
    struct fusion *fusion = calloc(1, sizeof *fusion);
    if (fusion) {
        fusion->engine = engine;
        fusion->compiler = compiler;
        list_init(&fusion->orders);
        list_init(&fusion->compiled);
    }
    return fusion;
}

static void free_order(struct order *order) {
    if (order->compilation)
        compilation_abandon(order->compilation);
    order->fusion->order_count--;
    list_remove(&order->link);
    list_remove(&order->in_compiled);
    free(order->source);
    free(order->image);
    free(order);
}

void fusion_free(struct fusion *fusion) {
    if (!fusion)
        return;
    LIST_FOR_EACH (struct order, order, &fusion->orders, link)
        free_order(order);
    free(fusion);
}

static void give_up(struct order *order) {
    log_message(LOG_WARNING, "no fused kernel, so the interpreter serves: %s",
                order->failure.message);
    order->failed_ns = order->fusion->engine->now_ns;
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
    list_append(&order->fusion->compiled, &order->in_compiled);
}

bool fusion_has_images(const struct fusion *fusion) {
    return !list_is_empty(&fusion->compiled);
}

void fusion_load_one(struct fusion *fusion) {
    struct backend *backend = fusion->engine->backend;
    struct order *order = LIST_FIRST(&fusion->compiled, struct order, in_compiled);
    if (!backend->ops->load_fused(backend, order->source, order->image, order->image_size,
                                  &order->failure)) {
        give_up(order);
        return;
    }
    counters.fused_kernels_loaded++;
    free_order(order);
}

/* The order for the step's kernel; null if there is no room for one just now. */
static struct order *order_for(struct fusion *fusion, const struct prepared *prepared) {
    struct backend *backend = fusion->engine->backend;
    char *source = backend->ops->fused_source(backend, prepared);
    if (!source)
        return NULL;
    LIST_FOR_EACH (struct order, order, &fusion->orders, link) {
        if (order->failed_ns && fusion->engine->now_ns - order->failed_ns > FORGET_FAILURE_NS) {
            free_order(order);
        } else if (!strcmp(order->source, source)) {
            free(source);
            return order;
        }
    }
    struct order *order = fusion->order_count < MAX_ORDERS ? calloc(1, sizeof *order) : NULL;
    if (!order) {
        free(source);
        return NULL;
    }
    order->fusion = fusion;
    order->source = source;
    list_init(&order->in_compiled);
    list_append(&fusion->orders, &order->link);
    fusion->order_count++;
    struct compile_request request = {.fused_source = source, .arch = backend->device.arch};
    order->compilation =
        compiler_start(fusion->compiler, &request, on_compiled, order, &order->failure);
    if (!order->compilation)
        give_up(order);
    return order;
}

bool fusion_require(struct fusion *fusion, struct routine *routine, bool *ready,
                    struct error *error) {
    struct backend *backend = fusion->engine->backend;
    uint64_t now = fusion->engine->now_ns;
    bool may_ask = now - routine->fusion_asked_ns > ASK_EVERY_NS;
    *ready = true;
    for (uint32_t i = 0; i < routine->count; i++) {
        const struct prepared *prepared = routine->prepared[i];
        if (!prepared || !prepared->fusable || backend->ops->is_fused(backend, prepared))
            continue;
        *ready = false;
        if (!may_ask)
            break;
        routine->fusion_asked_ns = now;
        const struct order *order = order_for(fusion, prepared);
        if (order && order->failed_ns) {
            *error = order->failure;
            return false;
        }
    }
    return true;
}

void fusion_consider(struct fusion *fusion, struct routine *routine) {
    bool ready;
    struct error logged;
    if (++routine->runs >= HOT_RUNS || routine->estimate_ns >= LARGE_NS)
        fusion_require(fusion, routine, &ready, &logged);
}
