/* The quick and the bulk queue: launches slices, keeps little on the device, and sees them land. */
#include "server/base/counters.h"
#include "server/engine/internal.h"

enum {
    /* One flight runs while the next waits, so the device does not idle between them. */
    BULK_FLIGHTS = 2,
    /* Launching takes the daemon's thread some microseconds each. */
    MAX_FLIGHT_SLICES = 32,
    QUICK_JOBS_IN_A_TURN = 8,
};

static const uint64_t QUICK_JOB_NS = 60 * MICROSECOND;
static const uint64_t QUICK_BACKLOG_NS = 300 * MICROSECOND;

static bool wants_more(const struct job *job) {
    return execution_has_slices(&job->execution) && !job->error.status &&
           (!job->stop || job->committed);
}

static uint64_t next_slice_ns(const struct execution *execution) {
    const struct prepared *prepared = execution->executable->prepared[execution->step];
    return prepared->estimate_ns / prepared->slice_count;
}

static void launch_slice(struct engine *engine, struct job *job, enum queue queue) {
    struct execution *execution = &job->execution;
    struct prepared *prepared = execution->executable->prepared[execution->step];
    struct launch launch = {
        .queue = queue,
        .slice = execution->slice,
        .buffers = execution->buffers,
        .scratch = execution->scratch ? execution->scratch->address : 0,
        .report = execution->report ? (void *)(uintptr_t)execution->report->address : NULL,
    };
    if (!engine->backend->ops->launch(engine->backend, prepared, &launch, &job->error))
        return;
    counters.slices++;
    if (++execution->slice == prepared->slice_count) {
        execution->slice = 0;
        execution->step++;
    }
}

static struct flight *flight_at(struct flights *flights, uint32_t position) {
    return &flights->ring[(flights->first + position) % MAX_FLIGHTS];
}

/* A mark costs as much as a launch, so the latest `count` flights share one. */
static void mark_flights(struct engine *engine, enum queue queue, uint32_t count) {
    struct flights *flights = &engine->flights[queue];
    uint64_t mark = engine_mark(engine, queue);
    for (uint32_t position = flights->count - count; position < flights->count; position++)
        flight_at(flights, position)->mark = mark;
}

/* Mark it even after a failed launch, since part of it may be running on the job's memory. */
static void launch_flight(struct engine *engine, struct job *job, enum queue queue) {
    uint64_t estimate_ns = 0;
    for (int slices = 0; slices < MAX_FLIGHT_SLICES && wants_more(job); slices++) {
        uint64_t slice_ns = next_slice_ns(&job->execution);
        if (slices && estimate_ns + slice_ns > SLICE_NS)
            break;
        estimate_ns += slice_ns;
        launch_slice(engine, job, queue);
    }
    struct flights *flights = &engine->flights[queue];
    *flight_at(flights, flights->count++) =
        (struct flight){.job = job, .launched_ns = engine->now_ns, .estimate_ns = estimate_ns};
    flights->estimate_ns += estimate_ns;
    job->execution.flights++;
    if (queue == QUEUE_BULK)
        shares_launched(job, estimate_ns);
}

static bool quick_has_room(const struct engine *engine) {
    const struct flights *flights = &engine->flights[QUEUE_QUICK];
    return engine_may_launch(engine) && flights->count < MAX_FLIGHTS &&
           flights->estimate_ns < QUICK_BACKLOG_NS;
}

static bool fill_bulk(struct engine *engine) {
    bool any = false;
    while (engine->bulk_waiting && engine_may_launch(engine) &&
           engine->flights[QUEUE_BULK].count < BULK_FLIGHTS) {
        struct job *job = shares_pick(engine);
        if (!job)
            break;
        if (wants_more(job)) {
            /* Library kernels plan on having every multiprocessor. */
            if (engine->may_be_resident)
                engine->may_be_resident = !engine->backend->ops->express_stop(engine->backend);
            launch_flight(engine, job, QUEUE_BULK);
            mark_flights(engine, QUEUE_BULK, 1);
        }
        if (!wants_more(job)) {
            shares_dequeue(job);
            if (!job->execution.flights)
                job_resume(job);
        }
        any = true;
    }
    return any;
}

enum job_state queues_start(struct job *job, job_stage *then) {
    struct engine *engine = job->queue->engine;
    if (job->batch || job->execution.executable->estimate_ns > QUICK_JOB_NS || job_is_ahead(job)) {
        shares_enqueue(job);
        return job_wait_in(job, NULL, "device", then);
    }
    return job_wait_in(job, &engine->quick_waiting, "device", then);
}

static bool fill_quick(struct engine *engine) {
    uint32_t count = 0;
    for (; count < QUICK_JOBS_IN_A_TURN && !list_is_empty(&engine->quick_waiting) &&
           quick_has_room(engine);
         count++) {
        struct job *job = first_job(&engine->quick_waiting);
        list_remove(&job->link);
        launch_flight(engine, job, QUEUE_QUICK);
    }
    if (count)
        mark_flights(engine, QUEUE_QUICK, count);
    return count;
}

static struct job *land_first(struct engine *engine, enum queue queue) {
    struct flights *flights = &engine->flights[queue];
    struct flight flight = flights->ring[flights->first];
    flights->first = (flights->first + 1) % MAX_FLIGHTS;
    flights->count--;
    flights->estimate_ns -= flight.estimate_ns;
    uint64_t took_ns = engine->now_ns - MAX(flight.launched_ns, flights->landed_ns);
    flights->landed_ns = engine->now_ns;
    /* A quick flight's wall time is mostly launch latency, during which others use the device. */
    if (queue == QUEUE_BULK)
        shares_landed(flight.job, flight.estimate_ns, took_ns);
    else
        job_charge(flight.job, flight.estimate_ns);
    flight.job->execution.flights--;
    return flight.job;
}

/* A job with more slices to launch is still in its share's list. */
static bool is_at_rest(const struct job *job) {
    return !job->execution.flights && list_is_empty(&job->link);
}

bool queues_turn(struct engine *engine) {
    bool any = false;
    for (enum queue queue = QUEUE_QUICK; queue <= QUEUE_BULK; queue++) {
        const struct flights *flights = &engine->flights[queue];
        while (flights->count && flights->ring[flights->first].mark <= engine->passed[queue]) {
            struct job *job = land_first(engine, queue);
            if (is_at_rest(job))
                job_advance(job);
            any = true;
        }
    }
    any |= fill_quick(engine);
    any |= fill_bulk(engine);
    return any;
}

bool queues_are_idle(const struct engine *engine) {
    return !engine->flights[QUEUE_QUICK].count && !engine->flights[QUEUE_BULK].count &&
           !engine->bulk_waiting && list_is_empty(&engine->quick_waiting);
}

void queues_abandon(struct engine *engine) {
    for (struct job *job; (job = shares_any_waiting(engine));) {
        shares_dequeue(job);
        job->error = engine->fatal_error;
        if (is_at_rest(job))
            job_resume(job);
    }
    for (enum queue queue = QUEUE_QUICK; queue <= QUEUE_BULK; queue++)
        while (engine->flights[queue].count) {
            struct job *job = land_first(engine, queue);
            job->error = engine->fatal_error;
            if (is_at_rest(job))
                job_resume(job);
        }
}
