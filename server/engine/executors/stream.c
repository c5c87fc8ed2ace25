/* Steps as launches on a stream: short jobs whole on the quick queue, and the rest on the bulk
 * queue, in slices whose length follows the time that the job's earlier slices took. Steps that
 * block have a third queue, so that no other kind of work waits behind them. */
#include "server/base/counters.h"
#include "server/engine/executors/builtin.h"

enum {
    MAX_SLICES = 64,
    /* One slice runs while the next waits, so the device does not idle between them. */
    BULK_SLICES = 2,
    /* From one slice to the next, since a cheap start says little of the rest. */
    MAX_GROWTH = 8,
};

static const uint64_t QUICK_BACKLOG_NS = 300 * MICROSECOND;
/* Data can make a step tens of times slower than its estimate, so each starts with short slices. */
static const uint64_t FIRST_SLICE_NS = 150 * MICROSECOND;
/* For an executable that is new, or was slow last time. A quick job still fits in one. */
static const uint64_t SHORT_FIRST_SLICE_NS = 40 * MICROSECOND;

/* Launches of one job that end at one mark. */
struct slice {
    struct job *job;
    uint32_t last_step;
    uint64_t mark, launched_ns;
    uint64_t estimate_ns; /* the backend's */
    uint64_t expected_ns; /* that, corrected by what has been measured */
};

struct stream {
    struct executor base;
    enum queue queue;
    struct slice ring[MAX_SLICES];
    uint32_t first, count;
    uint64_t backlog_ns, completed_ns;
};

static struct stream *stream_of(struct executor *executor) {
    return CONTAINER_OF(executor, struct stream, base);
}

static struct slice *slice_at(struct stream *stream, uint32_t position) {
    return &stream->ring[(stream->first + position) % MAX_SLICES];
}

static bool next_step_suits(const struct job *job, enum queue queue) {
    const struct prepared *next = execution_prepared(&job->execution);
    return next && step_has_trait(next->step, STEP_BLOCKS) == (queue == QUEUE_LIBRARY);
}

static bool has_more(const struct stream *stream, const struct job *job) {
    return next_step_suits(job, stream->queue) && !job->error.status;
}

/* The current step, or its whole group if that has a kernel. A group overwrites none of its inputs,
 * so should it lose its kernel midway, its steps start over. */
static struct prepared *choose_work(struct execution *execution) {
    struct prepared *step = execution_prepared(execution);
    bool has_kernel = executable_has_group(execution->executable, execution->step);
    if (!execution->position_ns || (execution->runs_group && !has_kernel)) {
        execution->runs_group = has_kernel;
        execution->position_ns = 0;
    }
    return execution->runs_group ? step->group : step;
}

/* Launches about so much of the current step, by its estimate, and says how much that became. */
static uint64_t launch_part(struct stream *stream, struct job *job, const struct prepared *prepared,
                            uint64_t ns) {
    struct backend *backend = stream->base.engine->backend;
    struct execution *execution = &job->execution;
    struct interval part = {execution->position_ns, execution->position_ns + ns};
    struct launch launch = {
        .queue = stream->queue,
        .part = &part,
        .buffers = execution->buffers,
        .scratch = execution->scratch ? execution->scratch->address : 0,
        .report = execution->report ? (void *)(uintptr_t)execution->report->address : NULL,
    };
    if (!backend->ops->launch(backend, prepared, &launch, &job->error))
        return 0;
    counters.slices++;
    execution->position_ns = part.end_ns;
    if (part.end_ns >= prepared->estimate_ns) {
        execution->position_ns = execution->slice_ns = 0;
        execution->step += execution->runs_group ? prepared->step->group_rest : 1;
    }
    return part.end_ns - part.begin_ns;
}

/* It must be marked even after a failed launch, since some of it may be using the job's memory. */
static struct slice *launch_slice(struct stream *stream, struct job *job, uint64_t until_ns) {
    struct execution *execution = &job->execution;
    struct slice *slice = slice_at(stream, stream->count++);
    *slice = (struct slice){.job = job, .launched_ns = stream->base.engine->now_ns};
    uint64_t first_ns =
        execution->executable->kept_to_estimate ? FIRST_SLICE_NS : SHORT_FIRST_SLICE_NS;
    uint64_t measured_ns = execution->slice_ns, length_ns = measured_ns ?: first_ns;
    while (has_more(stream, job)) {
        const struct prepared *work = choose_work(execution);
        /* A short remainder is not worth a slice of its own. */
        uint64_t rest_ns = work->estimate_ns - execution->position_ns;
        bool fits = slice->estimate_ns + rest_ns <= length_ns * 3 / 2;
        if (slice->estimate_ns && (!fits || measured_ns || now_ns() >= until_ns))
            break;
        uint32_t step = execution->step;
        uint64_t launched_ns = launch_part(stream, job, work, fits ? rest_ns : length_ns);
        if (!launched_ns)
            break;
        slice->last_step = step;
        slice->estimate_ns += launched_ns;
    }
    slice->expected_ns = measured_ns ? MIN(slice->estimate_ns * SLICE_NS / measured_ns, SLICE_NS)
                                     : slice->estimate_ns;
    stream->backlog_ns += slice->estimate_ns;
    execution->slice_count++;
    return slice;
}

static void measure(const struct slice *slice, uint64_t took_ns) {
    struct execution *execution = &slice->job->execution;
    if (!slice->estimate_ns)
        return;
    execution->exceeded_estimate |= took_ns > MAX_GROWTH * slice->estimate_ns + SLICE_NS / 4;
    execution->executable->kept_to_estimate = !execution->exceeded_estimate;
    if (slice->last_step != execution->step)
        return;
    double growth = MIN((double)SLICE_NS / (double)(took_ns + 1), MAX_GROWTH);
    execution->slice_ns = (uint64_t)MIN(growth * (double)slice->estimate_ns, 2 * SLICE_NS) + 1;
}

/* Takes the oldest slice off the ring. Gives its job if that is neither queued nor on the device.
 */
static struct job *retire_slice(struct stream *stream) {
    const struct slice *slice = slice_at(stream, 0);
    struct job *job = slice->job;
    uint64_t now = stream->base.engine->now_ns;
    if (stream->queue != QUEUE_QUICK) {
        uint64_t took_ns = now - MAX(slice->launched_ns, stream->completed_ns);
        measure(slice, took_ns);
        shares_completed(job, slice->expected_ns);
        shares_record(job, took_ns);
    } else {
        /* Its wall time is mostly launch latency, during which others use the device. */
        shares_record(job, slice->estimate_ns);
    }
    stream->first = (stream->first + 1) % MAX_SLICES;
    stream->count--;
    stream->backlog_ns -= slice->estimate_ns;
    stream->completed_ns = now;
    return !--job->execution.slice_count && list_is_empty(&job->link) ? job : NULL;
}

static bool poll_stream(struct executor *executor) {
    struct stream *stream = stream_of(executor);
    bool any = false;
    while (stream->count && slice_at(stream, 0)->mark <= executor->engine->passed[stream->queue]) {
        struct job *job = retire_slice(stream);
        if (job)
            executor_finish(job);
        any = true;
    }
    return any;
}

static void abandon(struct executor *executor, const struct error *error) {
    struct stream *stream = stream_of(executor);
    while (stream->count) {
        slice_at(stream, 0)->job->error = *error;
        struct job *job = retire_slice(stream);
        if (job)
            executor_finish_later(job);
    }
}

/* The quick queue */

static void open_quick(struct executor *executor) {
    stream_of(executor)->queue = QUEUE_QUICK;
}

static bool quick_takes(const struct job *job) {
    return next_step_suits(job, QUEUE_QUICK) && !job->has_low_priority &&
           job->execution.executable->estimate_ns <= QUICK_JOB_NS;
}

static bool dispatch_quick(struct executor *executor) {
    struct stream *stream = stream_of(executor);
    uint32_t before = stream->count;
    uint64_t until_ns = now_ns() + LAUNCHING_NS;
    struct job *job;
    while (engine_may_launch(executor->engine) && stream->backlog_ns < QUICK_BACKLOG_NS &&
           stream->count < MAX_SLICES && (stream->count == before || now_ns() < until_ns) &&
           (job = shares_next(&executor->queue))) {
        executor_dequeue(job);
        launch_slice(stream, job, until_ns + LAUNCHING_NS);
    }
    if (stream->count == before)
        return false;
    /* A mark costs as much as a launch, so they share one. */
    uint64_t mark = engine_mark(executor->engine, QUEUE_QUICK);
    for (uint32_t position = before; position < stream->count; position++)
        slice_at(stream, position)->mark = mark;
    return true;
}

const struct executor_ops quick_executor = {
    .size = sizeof(struct stream),
    .class = JOBS_SMALL,
    .waiting_for = "device",
    .open = open_quick,
    .takes = quick_takes,
    .abandon = abandon,
    .poll = poll_stream,
    .dispatch = dispatch_quick,
};

/* The bulk queue */

static void open_bulk(struct executor *executor) {
    stream_of(executor)->queue = QUEUE_BULK;
}

static bool bulk_takes(const struct job *job) {
    return next_step_suits(job, QUEUE_BULK);
}

static bool dispatch_slices(struct executor *executor, uint32_t most) {
    struct stream *stream = stream_of(executor);
    uint64_t until_ns = now_ns() + LAUNCHING_NS;
    bool any = false;
    struct job *job;
    while (engine_may_launch(executor->engine) && stream->count < most &&
           (job = shares_next(&executor->queue))) {
        struct slice *slice = launch_slice(stream, job, until_ns);
        slice->mark = engine_mark(executor->engine, stream->queue);
        /* Else a long call would keep its uid's other jobs from their turns. */
        if (stream->queue == QUEUE_LIBRARY)
            slice->expected_ns = 0;
        shares_launched(job, slice->expected_ns);
        if (!has_more(stream, job))
            executor_dequeue(job);
        any = true;
    }
    return any;
}

static bool dispatch_bulk(struct executor *executor) {
    return dispatch_slices(executor, BULK_SLICES);
}

const struct executor_ops bulk_executor = {
    .size = sizeof(struct stream),
    .class = JOBS_LARGE,
    .waiting_for = "device",
    .open = open_bulk,
    .takes = bulk_takes,
    .abandon = abandon,
    .poll = poll_stream,
    .dispatch = dispatch_bulk,
};

/* The library queue */

static void open_library(struct executor *executor) {
    stream_of(executor)->queue = QUEUE_LIBRARY;
}

static bool library_takes(const struct job *job) {
    return next_step_suits(job, QUEUE_LIBRARY);
}

/* One slice at a time, so that a job that has not started can still be cancelled. */
static bool dispatch_library(struct executor *executor) {
    return !engine_awaits_drain(executor->engine) && dispatch_slices(executor, 1);
}

const struct executor_ops library_executor = {
    .size = sizeof(struct stream),
    .class = JOBS_BLOCKING,
    .waiting_for = "device",
    .open = open_library,
    .takes = library_takes,
    .abandon = abandon,
    .poll = poll_stream,
    .dispatch = dispatch_library,
};
