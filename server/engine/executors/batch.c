/* Jobs of hot plans: whenever a queue is free, all that wait in one cohort start on it together. */
#include "server/engine/batch_plan.h"

#include "kernels/scalar.h"
#include "server/base/counters.h"
#include "server/engine/executors/builtin.h"
#include "server/memory/pool.h"
#include "server/memory/region.h"

#include <sys/mman.h>

enum {
    /* Recording graphs gets at most about this fraction of the thread's time. */
    RECORDING_DIVISOR = 4,
    SLOW_FACTOR = 8,
    LISTS_BYTES = BATCH_QUEUES * BATCH_LIST_BYTES,
};

/* Past this the device is full, and jobs that wait make larger batches. */
static const uint64_t BACKLOG_NS = 2 * SLICE_NS;
/* How long a large plan sets the size of all arenas. */
static const uint64_t ARENA_SIZE_LIFE_NS = 10 * SECOND;

/* A queue, and the batch that is on it if `count` is not 0. */
struct batch {
    enum queue queue;
    struct job *jobs[MAX_BATCH_JOBS];
    uint32_t count;
    struct batch_cohort *cohort;
    struct batch_plan *plan;
    char *list;
    struct buffer *arena;
    uint64_t arena_address; /* of the latest batch */
    uint32_t launched_steps;
    uint64_t mark, started_ns;
    bool is_graph, has_failed;
};

struct batcher {
    struct executor base;
    struct batch batches[BATCH_QUEUES];
    char *lists;
    uint64_t arena_bytes, arena_sized_ns;
    uint64_t completed_ns, may_record_ns;
};

static struct batcher *batcher_of(struct executor *executor) {
    return CONTAINER_OF(executor, struct batcher, base);
}

static bool takes(const struct job *job) {
    return job->execution.cohort;
}

/* Memory */

static bool open_lists(struct batcher *self) {
    struct backend *backend = self->base.engine->backend;
    struct error unused;
    char *lists = map_in_pieces(-1, LISTS_BYTES);
    if (!lists)
        return false;
    if (!backend->ops->host_register(backend, lists, LISTS_BYTES, &unused)) {
        munmap(lists, LISTS_BYTES);
        return false;
    }
    self->lists = lists;
    for (int i = 0; i < BATCH_QUEUES; i++)
        self->batches[i] = (struct batch){.queue = (enum queue)(QUEUE_BATCH + i),
                                          .list = lists + (size_t)i * BATCH_LIST_BYTES};
    return true;
}

static void close_batcher(struct executor *executor) {
    struct batcher *self = batcher_of(executor);
    struct backend *backend = executor->engine->backend;
    if (!self->lists)
        return;
    backend->ops->host_unregister(backend, self->lists);
    munmap(self->lists, LISTS_BYTES);
}

/* A graph holds its arena's address. All arenas have one size, so that the pool gives the same few
 * slabs again and again. Null if there is no room. */
static struct buffer *take_arena(struct batcher *self, const struct batch_plan *plan) {
    struct engine *engine = self->base.engine;
    uint64_t needed = plan->arena_bytes + plan->executable->scratch_bytes, bytes = SLAB_GRAIN;
    while (bytes < needed)
        bytes *= 2;
    if (bytes >= self->arena_bytes || engine->now_ns - self->arena_sized_ns > ARENA_SIZE_LIFE_NS) {
        self->arena_bytes = bytes;
        self->arena_sized_ns = engine->now_ns;
    }
    struct buffer *arena;
    struct error unused;
    if (pool_alloc(&engine->allocator->own, PURPOSE_SCRATCH, self->arena_bytes, &arena, &unused))
        return arena;
    self->arena_bytes = 0;
    return NULL;
}

/* The free queue that had this arena last, or else the one that has been free longest. */
static struct batch *free_batch(struct batcher *self, uint64_t arena_address) {
    struct batch *oldest = NULL;
    for (struct batch *batch = self->batches; batch < self->batches + BATCH_QUEUES; batch++) {
        if (!batch->count && batch->arena_address == arena_address)
            return batch;
        if (!batch->count && (!oldest || batch->started_ns < oldest->started_ns))
            oldest = batch;
    }
    return oldest;
}

/* Padding repeats the first job, whose data is as valid as the batch's, and gives no results. */
static void fill_list(const struct batch *batch) {
    const struct batch_plan *plan = batch->plan;
    const struct batch_array *results = plan->arrays + plan->input_count;
    const struct step *scatter = &plan->steps[plan->step_count - 1];
    struct copy_entry *in = (void *)(batch->list + plan->steps[0].copy_list.list.offset);
    struct copy_entry *out = (void *)(batch->list + scatter->copy_list.list.offset);
    uint64_t *numbers = (void *)(batch->list + plan->numbers_in_list), arena = batch->arena_address;
    *(struct step_report *)batch->list = (struct step_report){0};
    *in++ = (struct copy_entry){(uintptr_t)numbers, arena + plan->numbers_in_arena,
                                sizeof *numbers * plan->number_count * plan->size};
    for (uint32_t place = 0; place < plan->size; place++) {
        bool is_padding = place >= batch->count;
        const uint64_t *buffers = batch->jobs[is_padding ? 0 : place]->execution.buffers;
        for (const struct batch_array *input = plan->arrays; input < results; input++)
            *in++ = (struct copy_entry){buffers[input->buffer],
                                        arena + input->offset + place * input->job_stride,
                                        input->bytes};
        for (const struct batch_array *it = results; it < results + plan->output_count; it++)
            *out++ =
                (struct copy_entry){arena + it->offset + place * it->job_stride,
                                    buffers[it->buffer] + it->start, is_padding ? 0 : it->bytes};
        for (uint32_t i = 0; i < plan->number_count; i++)
            scalar_store(plan->numbers[i].dtype, numbers++, 0,
                         scalar_u64(buffers[plan->numbers[i].buffer]));
    }
}

/* Launching */

static struct launch launch_of(const struct batch *batch) {
    const struct batch_plan *plan = batch->plan;
    uint64_t *buffers = batch->cohort->buffers;
    buffers[plan->arena_buffer] = batch->arena_address;
    buffers[plan->list_buffer] = (uintptr_t)batch->list;
    return (struct launch){.queue = batch->queue,
                           .buffers = buffers,
                           .scratch = batch->arena_address + plan->arena_bytes,
                           .report = (struct step_report *)batch->list};
}

static bool has_more(const struct batch *batch) {
    return batch->count && !batch->has_failed && batch->launched_steps < batch->plan->step_count;
}

static void launch_more(struct engine *engine, struct batch *batch, uint64_t until_ns) {
    struct launch launch = launch_of(batch);
    batch->is_graph = !batch->launched_steps && batch_graph_launch(batch->plan, &launch);
    if (batch->is_graph)
        batch->launched_steps = batch->plan->executable->count;
    for (bool goes_on = true; goes_on && has_more(batch);) {
        enum launch_outcome outcome =
            batch_launch_step(batch->plan, &batch->launched_steps, launch);
        batch->has_failed = outcome == LAUNCH_FAILED;
        goes_on = outcome == LAUNCH_MADE && now_ns() < until_ns;
    }
    batch->mark = engine_mark(engine, batch->queue);
}

/* The smallest that is made and holds so many jobs, if that is not much too large; or else the
 * largest below. */
static struct batch_plan *choose_plan(struct batch_cohort *cohort, size_t job_count) {
    int size = 0;
    while (BATCH_SIZES[size] < job_count)
        size++;
    if (cohort->plans[size])
        return cohort->plans[size];
    cohort->wanted_sizes |= 1U << size;
    size += size + 1 < BATCH_SIZE_COUNT;
    while (!cohort->plans[size])
        size--;
    return cohort->plans[size];
}

static bool is_in_cohort(const struct job *job, const void *cohort) {
    return job->execution.cohort == cohort;
}

static void start_batch(struct batcher *self, struct job *leader, uint64_t until_ns) {
    struct engine *engine = self->base.engine;
    struct batch_cohort *cohort = leader->execution.cohort;
    struct job *jobs[MAX_BATCH_JOBS];
    size_t count = shares_companions(&self->base.queue, is_in_cohort, cohort, jobs, MAX_BATCH_JOBS);
    struct batch_plan *plan = choose_plan(cohort, count);
    count = MIN(count, plan->size);
    struct buffer *arena = self->lists || open_lists(self) ? take_arena(self, plan) : NULL;
    for (size_t i = 0; i < count; i++)
        executor_dequeue(jobs[i]);
    if (!arena) {
        cohort->runs = 0;
        for (size_t i = 0; i < count; i++)
            executor_run_alone(jobs[i]);
        return;
    }
    struct batch *batch = free_batch(self, arena->address);
    for (size_t i = 0; i < count; i++)
        batch->jobs[i] = jobs[i];
    batch->count = (uint32_t)count;
    batch->cohort = cohort;
    batch->plan = plan;
    batch->arena = arena;
    batch->arena_address = arena->address;
    batch->launched_steps = 0;
    batch->has_failed = false;
    batch->started_ns = engine->now_ns;
    engine->batch_backlog_ns += plan->executable->estimate_ns;
    fill_list(batch);
    launch_more(engine, batch, until_ns);
}

static bool dispatch(struct executor *executor) {
    struct batcher *self = batcher_of(executor);
    struct engine *engine = executor->engine;
    if (!engine_may_launch(engine))
        return false;
    uint64_t until_ns = now_ns() + LAUNCHING_NS;
    bool any = false;
    for (struct batch *batch = self->batches; batch < self->batches + BATCH_QUEUES; batch++)
        if (has_more(batch)) {
            launch_more(engine, batch, until_ns);
            any = true;
        }
    struct job *leader = shares_next(&executor->queue);
    if (!leader || engine->batch_backlog_ns >= BACKLOG_NS || !free_batch(self, 0))
        return any;
    start_batch(self, leader, until_ns);
    return true;
}

/* Ending */

/* After the plan has run step by step, so that a library has loaded its kernels. */
static void consider_graph(struct batcher *self, const struct batch *batch) {
    struct engine *engine = self->base.engine;
    bool is_compiled = engine->settings->tier != TIER_INTERPRETER;
    if (is_compiled && batch->plan->executable->fusable)
        executor_compile(&self->base, batch->plan->executable);
    if (!engine->backend->ops->graph_begin || engine->now_ns < self->may_record_ns)
        return;
    uint64_t began_ns = now_ns();
    struct launch launch = launch_of(batch);
    batch_graph_record(batch->plan, &launch, is_compiled);
    self->may_record_ns = began_ns + RECORDING_DIVISOR * (now_ns() - began_ns);
}

/* The jobs keep the cohort alive, so this comes before they end. Gives their number. */
static uint32_t free_queue(struct engine *engine, struct batch *batch) {
    uint32_t count = batch->count;
    engine->batch_backlog_ns -= batch->plan->executable->estimate_ns;
    buffer_drop(batch->arena);
    batch->count = 0;
    return count;
}

static void retire(struct batcher *self, struct batch *batch) {
    struct engine *engine = self->base.engine;
    uint64_t now = engine->now_ns, estimate_ns = batch->plan->executable->estimate_ns;
    /* Batches that overlap divide the time between them. */
    uint64_t each_ns = (now - MAX(batch->started_ns, self->completed_ns)) / batch->count;
    self->completed_ns = now;
    /* A batch cannot be cut into slices, as a job whose data makes it slow should be. */
    if (batch->has_failed || now - batch->started_ns > SLOW_FACTOR * estimate_ns + 2 * BACKLOG_NS)
        batch->cohort->runs = 0;
    else if (!batch->is_graph || !batch_graph_is_final(batch->plan, batch->queue))
        consider_graph(self, batch);
    /* The report does not say whose index it was. */
    bool worked = !batch->has_failed && !((struct step_report *)batch->list)->length;
    histogram_add(&counters.batch_jobs, batch->count);
    counters.batches_repeated += !worked;
    uint32_t steps_done = worked ? batch->plan->job_step_count : 0;
    for (uint32_t i = 0, count = free_queue(engine, batch); i < count; i++) {
        struct job *job = batch->jobs[i];
        shares_record(job, each_ns);
        job->queue->batched_jobs++;
        job->queue->batch_size_sum += count;
        job->execution.step = steps_done;
        if (steps_done == job->execution.executable->count)
            executor_finish(job);
        else
            executor_run_alone(job);
    }
}

static bool poll_batches(struct executor *executor) {
    struct batcher *self = batcher_of(executor);
    bool any = false;
    for (struct batch *batch = self->batches; batch < self->batches + BATCH_QUEUES; batch++)
        if (batch->count && !has_more(batch) &&
            batch->mark <= executor->engine->passed[batch->queue]) {
            retire(self, batch);
            any = true;
        }
    return any;
}

static void abandon(struct executor *executor, const struct error *error) {
    struct batcher *self = batcher_of(executor);
    for (struct batch *batch = self->batches; batch < self->batches + BATCH_QUEUES; batch++)
        for (uint32_t left = batch->count ? free_queue(executor->engine, batch) : 0; left--;) {
            batch->jobs[left]->error = *error;
            executor_finish_later(batch->jobs[left]);
        }
}

const struct executor_ops batch_executor = {
    .size = sizeof(struct batcher),
    .class = JOBS_SMALL,
    .waiting_for = "device",
    .close = close_batcher,
    .takes = takes,
    .abandon = abandon,
    .poll = poll_batches,
    .dispatch = dispatch,
};
