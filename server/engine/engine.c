/* The engine's turn. */
#include "server/base/workers.h"
#include "server/engine/executor.h"
#include "server/engine/internal.h"

bool engine_open(struct engine *engine, struct allocator *allocator, struct compiler *compiler,
                 struct event_base *events, struct error *error) {
    *engine = (struct engine){.settings = allocator->settings,
                              .backend = allocator->backend,
                              .allocator = allocator,
                              .now_ns = now_ns()};
    struct link *lists[] = {&engine->ready, &engine->deadlines, &engine->executors,
                            &engine->deferred, &engine->deferred_until_drained};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    shares_init(&engine->shares, &engine->now_ns);
    engine->deadline_timer = evtimer_new(events, deadlines_expire, engine);
    engine->jit = jit_new(engine, compiler);
    return (engine->deadline_timer && engine->jit) || fail_no_memory(error);
}

void engine_close(struct engine *engine) {
    if (!engine->backend)
        return;
    LIST_FOR_EACH (struct executor, executor, &engine->executors, link)
        executor_remove(executor);
    if (engine->deadline_timer)
        event_free(engine->deadline_timer);
    jit_free(engine->jit);
    shares_free(&engine->shares);
}

static void fail_all(struct engine *engine, struct link *list) {
    LIST_FOR_EACH (struct job, job, list, link) {
        list_remove(&job->link);
        job->error = engine->fatal_error;
        job_resume(job);
    }
}

static void abandon_device(struct engine *engine) {
    LIST_FOR_EACH (struct executor, executor, &engine->executors, link)
        executor_abandon(executor, &engine->fatal_error);
    fail_all(engine, &engine->deferred);
    fail_all(engine, &engine->deferred_until_drained);
}

bool engine_turn(struct engine *engine) {
    if (engine->fatal_error.status)
        abandon_device(engine);
    else
        engine_watch_device(engine);
    bool any = false;
    LIST_FOR_EACH (struct executor, executor, &engine->executors, link)
        if (executor->queue.job_count || executor->wants_polling)
            any |= executor->ops->poll(executor);
    any |= workers_collect();
    any |= jobs_turn(engine);
    if (engine->fatal_error.status)
        return any;

    shares_update(&engine->shares);
    if (engine->may_be_resident && !engine_allows_resident_kernel(engine))
        engine->may_be_resident = !engine->backend->ops->express_stop(engine->backend);
    LIST_FOR_EACH (struct executor, executor, &engine->executors, link)
        if (executor->queue.job_count)
            any |= executor->ops->dispatch(executor);
    return deferred_calls_turn(engine) || any;
}

bool engine_is_busy(const struct engine *engine) {
    LIST_FOR_EACH (struct executor, executor, &engine->executors, link)
        if (executor->wants_polling ||
            (executor->queue.job_count && !executor->ops->ends_are_events))
            return true;
    return !list_is_empty(&engine->ready) ||
           (!engine->fatal_error.status &&
            (shares_are_contended(&engine->shares) || deferred_calls_are_waiting(engine)));
}

bool engine_is_urgent(const struct engine *engine) {
    LIST_FOR_EACH (struct executor, executor, &engine->executors, link)
        if (executor->ops->is_urgent && executor->queue.job_count)
            return true;
    return false;
}
