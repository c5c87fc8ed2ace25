/* Small steps: whatever is waiting goes to the backend together, and nothing waits for company. */
#include "server/base/counters.h"
#include "server/engine/internal.h"

static bool post(struct engine *engine, struct job *job) {
    struct execution *execution = &job->execution;
    struct prepared *prepared = execution->executable->prepared[execution->step];
    if (engine->hold == HOLD_ALL || engine->express_count == MAX_EXPRESS_JOBS ||
        !engine->backend->ops->express_post(engine->backend, prepared, execution->buffers, job))
        return false;
    job->queue->gpu_ns += prepared->estimate_ns;
    job->queue->account->gpu_ns += prepared->estimate_ns;
    execution->step++;
    if (!engine->express_count++)
        engine->express_advanced_ns = engine->now_ns;
    engine->express_batch++;
    counters.express_jobs++;
    return true;
}

enum job_state express_start(struct job *job, job_stage *then) {
    struct engine *engine = job->queue->engine;
    bool posted = list_is_empty(&engine->express_waiting) && post(engine, job);
    return job_wait_in(job, posted ? &engine->express_posted : &engine->express_waiting, "device",
                       then);
}

bool express_turn(struct engine *engine, bool may_stay) {
    const struct backend_ops *ops = engine->backend->ops;
    if (engine->may_be_resident && !may_stay)
        engine->may_be_resident = !ops->express_stop(engine->backend);

    while (!list_is_empty(&engine->express_waiting)) {
        struct job *job = first_job(&engine->express_waiting);
        if (!post(engine, job))
            break;
        list_remove(&job->link);
        list_append(&engine->express_posted, &job->link);
    }
    if (!engine->express_count)
        return false;
    if (engine->express_batch)
        histogram_add(&counters.express_batch_jobs, engine->express_batch);
    engine->express_batch = 0;
    engine->may_be_resident |= may_stay;

    void *ended[MAX_EXPRESS_JOBS];
    size_t count = ops->express_poll(engine->backend, may_stay, ended, COUNT_OF(ended));
    if (!count)
        return false;
    engine->express_count -= (uint32_t)count;
    engine->express_advanced_ns = engine->now_ns;
    for (size_t i = 0; i < count; i++)
        job_advance(ended[i]);
    return true;
}
