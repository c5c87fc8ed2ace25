/* A job's life: its place in its connection's queue, its stages, its deadline. */
#include "server/base/timer.h"
#include "server/engine/internal.h"
#include "server/memory/pool.h"

void job_explain_stop(struct job *job) {
    if (job->stop == GPUOPS_DEADLINE)
        error_format(&job->error, GPUOPS_DEADLINE, "the job outran its deadline");
    else
        error_format(&job->error, GPUOPS_CANCELLED, "the job was cancelled");
}

enum job_state job_succeed(struct job *job) {
    (void)job;
    return JOB_DONE;
}

static void count_as_started(struct job *job) {
    job->queue->last_started = job;
    job->queue->running++;
    job->queue->engine->running_count++;
}

static void start_next(struct job_queue *queue) {
    if (queue->running == queue->count || queue->held || queue->engine->fatal_error.status)
        return;
    const struct job *last = queue->running ? queue->last_started : NULL;
    struct job *next = LIST_FIRST(last ? &last->in_queue : &queue->jobs, struct job, in_queue);
    if (last && !(last->lets_next_start && next->may_start_early))
        return;
    count_as_started(next);
    /* An early job goes first, so that it is in time for the batch of the one before it. */
    list_append(last ? queue->engine->ready.next : &queue->engine->ready, &next->link);
}

void job_let_next_start(struct job *job) {
    job->lets_next_start = true;
    start_next(job->queue);
}

INLINE void execution_end(struct job *job) {
    struct execution *execution = &job->execution;
    if (!execution->executable)
        return;
    buffer_drop(execution->scratch);
    buffer_drop(execution->report);
    if (execution->owns_executable)
        executable_free(execution->executable);
    execution->executable = NULL;
}

/* Gives the next job if that has ended too. The queue then outlives this one's `finish`. */
static struct job *finish_first(struct job *job) {
    struct job_queue *queue = job->queue;
    list_remove(&job->in_queue);
    queue->count--;
    queue->running--;
    queue->engine->job_count--;
    queue->engine->running_count--;
    struct job *next = queue->running ? LIST_FIRST(&queue->jobs, struct job, in_queue) : NULL;
    if (next)
        wait_queue_wake(&queue->advanced);
    start_next(queue);
    next = next && next->has_ended ? next : NULL;
    job->finish(job);
    return next;
}

static void end(struct job *job) {
    execution_end(job);
    list_remove(&job->in_deadlines);
    job->has_ended = true;
    if (job_is_early(job))
        return;
    while (job)
        job = finish_first(job);
}

void job_advance(struct job *job) {
    list_remove(&job->link);
    job->interrupt = NULL;
    if (job->stop && !job->committed && !job->error.status)
        job_explain_stop(job);
    if (job->error.status || job->next(job) == JOB_DONE)
        end(job);
}

enum job_state job_wait_in(struct job *job, struct link *list, const char *reason,
                           job_stage *then) {
    job->waiting_for = reason;
    job->next = then;
    if (list)
        list_append(list, &job->link);
    return JOB_WAITING;
}

enum job_state job_park(struct job *job, const char *reason, void (*interrupt)(struct job *job),
                        job_stage *then) {
    job->interrupt = interrupt;
    return job_wait_in(job, NULL, reason, then);
}

static void stop_waiting(struct job *job) {
    list_remove(&job->link);
    job_resume(job);
}

enum job_state job_wait(struct job *job, struct wait_queue *queue, const char *reason,
                        job_stage *then) {
    wait_queue_add(queue, &job->link, &job->queue->engine->ready);
    return job_park(job, reason, stop_waiting, then);
}

enum job_state job_await_task(struct job *job, struct task *task, const char *reason,
                              job_stage *then) {
    return task->is_pending ? job_wait(job, &task->ended, reason, then) : then(job);
}

bool job_alloc(struct job *job, enum purpose purpose, uint64_t size, struct buffer **buffer) {
    struct allocator *allocator = job->queue->account->allocator;
    bool ignored_quotas = allocator->ignores_quotas;
    allocator->ignores_quotas |= job->ignores_quotas;
    job_begin_allocating(job);
    bool allocated = pool_alloc(job->queue->account, purpose, size, buffer, &job->error);
    job_end_allocating(job);
    allocator->ignores_quotas = ignored_quotas;
    return allocated;
}

/* Memory that a worker is freeing counts against no limit, so only a full device waits for it. */
bool job_expects_memory(const struct job *job) {
    const struct account *account = job->queue->account;
    gpuops_status status = job->error.status;
    const struct allocator *allocator = account->allocator;
    bool lacks_room = status == GPUOPS_LIMIT || status == GPUOPS_NO_MEMORY;
    return (account->returning && lacks_room) ||
           (lacks_room && allocator->reclaim &&
            allocator->reclaim(allocator->reclaim_context,
                               status == GPUOPS_LIMIT ? account : NULL)) ||
           (account->allocator->freeing_bytes && account->allocator->device_was_full);
}

enum job_state job_await_memory(struct job *job, job_stage *again) {
    if (!job_expects_memory(job))
        return JOB_DONE;
    job->error.status = GPUOPS_OK;
    return job_wait(job, &job->queue->account->allocator->memory_returned, "freed memory", again);
}

void job_resume(struct job *job) {
    job->interrupt = NULL;
    list_append(&job->queue->engine->ready, &job->link);
}

void job_stop(struct job *job, gpuops_status why) {
    if (job->stop || job->committed)
        return;
    job->stop = why;
    void (*interrupt)(struct job *) = job->interrupt;
    job->interrupt = NULL;
    if (interrupt)
        interrupt(job);
}

/* Jobs that become ready meanwhile wait for the next turn. */
bool jobs_turn(struct engine *engine) {
    if (list_is_empty(&engine->ready))
        return false;
    list_append(&engine->ready, &engine->end_of_ready);
    while (engine->ready.next != &engine->end_of_ready)
        job_advance(first_job(&engine->ready));
    list_remove(&engine->end_of_ready);
    return true;
}

/* The timer may go off early, for a job that has ended since; that only sets it again. */
static void watch_deadline(struct engine *engine, uint64_t deadline_ns) {
    if (engine->deadline_timer_ns && engine->deadline_timer_ns <= deadline_ns)
        return;
    uint64_t now = now_ns();
    engine->deadline_timer_ns = deadline_ns;
    timer_set(engine->deadline_timer, deadline_ns > now ? deadline_ns - now : 0);
}

void job_limit(struct job *job, uint64_t deadline_ns) {
    if (job->deadline_ns && job->deadline_ns <= deadline_ns)
        return;
    if (!job->deadline_ns)
        list_append(&job->queue->engine->deadlines, &job->in_deadlines);
    job->deadline_ns = deadline_ns;
    watch_deadline(job->queue->engine, deadline_ns);
}

void deadlines_expire(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct engine *engine = context;
    uint64_t now = now_ns(), earliest = UINT64_MAX;
    engine->deadline_timer_ns = 0;
    LIST_FOR_EACH (struct job, job, &engine->deadlines, in_deadlines) {
        if (job->deadline_ns > now) {
            earliest = MIN(earliest, job->deadline_ns);
            continue;
        }
        list_remove(&job->in_deadlines);
        job_stop(job, GPUOPS_DEADLINE);
    }
    if (earliest != UINT64_MAX)
        watch_deadline(engine, earliest);
}

bool job_queue_init(struct job_queue *queue, struct engine *engine, struct account *account) {
    *queue = (struct job_queue){
        .engine = engine, .account = account, .share = share_of(&engine->shares, account->uid)};
    list_init(&queue->jobs);
    return queue->share;
}

INLINE void job_submit(struct job_queue *queue, struct job *job, uint64_t deadline_ns,
                       job_stage *first, void (*finish)(struct job *job)) {
    struct engine *engine = queue->engine;
    job->queue = queue;
    job->finish = finish;
    job->interrupt = NULL;
    job->deadline_ns = 0;
    job->stop = job->error.status = GPUOPS_OK;
    job->committed = job->ignores_quotas = job->lets_next_start = job->has_ended = false;
    job->execution.executable = NULL;
    list_init(&job->link);
    list_init(&job->in_deadlines);
    list_init(&job->uncleared_spans);
    list_append(&queue->jobs, &job->in_queue);
    job_wait_in(job, NULL, "", first);
    if (deadline_ns)
        job_limit(job, deadline_ns);
    engine->job_count++;
    if (queue->count++ || queue->held || engine->fatal_error.status) {
        start_next(queue);
        return;
    }
    count_as_started(job);
    if (first(job) == JOB_DONE)
        end(job);
}

void job_queue_hold(struct job_queue *queue, bool held) {
    queue->held = held;
    start_next(queue);
}

void job_queue_discard(struct job_queue *queue) {
    uint32_t place = 0;
    LIST_FOR_EACH (struct job, job, &queue->jobs, in_queue) {
        if (place++ < queue->running) {
            job_stop(job, GPUOPS_CANCELLED);
            continue;
        }
        list_remove(&job->in_queue);
        list_remove(&job->in_deadlines);
        queue->count--;
        queue->engine->job_count--;
        job_explain_stop(job);
        job->finish(job);
    }
}
