/* Small plans: all that are waiting go to the backend together, and none waits for more to come. */
#include "server/base/counters.h"
#include "server/engine/executors/builtin.h"

enum {
    MAX_POSTED = 256
};

struct express {
    struct executor base;
    struct link posted;
    uint32_t batch_size; /* posted since the last poll */
};

static struct express *express_of(struct executor *executor) {
    return CONTAINER_OF(executor, struct express, base);
}

static void open_express(struct executor *executor) {
    list_init(&express_of(executor)->posted);
}

static bool takes(const struct job *job) {
    return job->execution.express;
}

static INLINE bool post(struct express *express, struct job *job) {
    struct engine *engine = express->base.engine;
    struct execution *execution = &job->execution;
    const struct executable *executable = execution->executable;
    if (engine->hold == HOLD_ALL || engine->express_count == MAX_POSTED ||
        !engine->backend->ops->express_post(engine->backend, executable->express,
                                            execution->buffers, job))
        return false;
    executor_dequeue(job);
    list_append(&express->posted, &job->link);
    shares_record(job, executable->estimate_ns);
    execution->step = executable->count;
    if (!engine->express_count++)
        engine->express_advanced_ns = engine->now_ns;
    express->batch_size++;
    counters.express_jobs++;
    return true;
}

static bool dispatch(struct executor *executor) {
    bool any = false;
    for (struct job *job; (job = shares_next(&executor->queue)) && post(express_of(executor), job);)
        any = true;
    return any;
}

static bool poll_express(struct executor *executor) {
    struct express *express = express_of(executor);
    struct engine *engine = executor->engine;
    if (!engine->express_count)
        return false;
    if (express->batch_size)
        histogram_add(&counters.express_batch_jobs, express->batch_size);
    express->batch_size = 0;
    bool may_stay = engine_allows_resident_kernel(engine);
    engine->may_be_resident |= may_stay;

    void *ended[MAX_POSTED];
    size_t count = engine->backend->ops->express_poll(engine->backend, may_stay, ended, MAX_POSTED);
    if (!count)
        return false;
    engine->express_count -= (uint32_t)count;
    engine->express_advanced_ns = engine->now_ns;
    for (size_t i = 0; i < count; i++)
        executor_finish(ended[i]);
    return true;
}

static void abandon(struct executor *executor, const struct error *error) {
    LIST_FOR_EACH (struct job, job, &express_of(executor)->posted, link) {
        list_remove(&job->link);
        job->error = *error;
        executor_finish_later(job);
    }
    executor->engine->express_count = 0;
}

const struct executor_ops express_executor = {
    .size = sizeof(struct express),
    .class = JOBS_SMALL,
    .waiting_for = "device",
    .dispatches_at_once = true,
    .open = open_express,
    .takes = takes,
    .abandon = abandon,
    .poll = poll_express,
    .dispatch = dispatch,
};
