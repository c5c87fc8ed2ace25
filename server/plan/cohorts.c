/* Cohorts of jobs that may share a batch. A worker makes their plans, as each size is wanted. */
#include "server/plan/cohorts.h"

#include "server/plan/batching.h"

#include <string.h>

enum {
    /* Runs before a plan gets cohorts, and then before a cohort gets batches. */
    HOT_RUNS = 8,
    /* A larger array on the device is not copied for each job: they must all have the same. */
    MAX_OWN_DEVICE_BYTES = 256 << 10,
    MAX_OWN_BYTES = 1 << 20,
    MAX_ARENA_BYTES = 256 << 20,
    /* The cache's weights are in steps. */
    STEPS_FOR_EACH_COHORT = 64,
    MAX_KEY_WORDS = 1 + 2 * MAX_ARGUMENTS + MAX_RESULTS + 1 + MAX_NUMBERS,
};

/* Longer steps, on average, fill the device by themselves. */
static const uint64_t MAX_MEAN_STEP_NS = 25 * MICROSECOND;
/* A batch is launched whole. */
static const uint64_t MAX_BATCH_NS = 2 * SLICE_NS;

struct cohort_planning {
    struct task task;
    struct cached_plan *planned;
    struct batch_request request;
    uint32_t size_index;
    struct batch_plan *made;
    uint64_t own_bytes[];
};

static uint64_t own_bytes(const struct cohort_request *request, size_t variable) {
    const struct argument *argument = &request->arguments[variable];
    if (argument->kind != ARGUMENT_ARRAY || request->named_variables >> variable & 1)
        return 0;
    uint64_t bytes = array_type_bytes(&argument->type);
    return argument->on_host || bytes <= MAX_OWN_DEVICE_BYTES ? bytes : 0;
}

const char *cohort_obstacle(const struct cohort_request *request) {
    const struct plan *plan = request->planned->plan;
    const struct executable *executable = request->planned->executable;
    if (plan->is_probe)
        return "a shape depends on its data";
    if (executable->first_search < MIN(executable->count, LONG_PLAN_STEPS))
        return "it is a search, which shares its pass with other searches instead";
    if (executable->express)
        return "it is express, which needs no launch";
    for (size_t i = 0; i < plan->step_count; i++)
        if (step_has_trait(&plan->steps[i], STEP_BLOCKS))
            return "it has an FFT or a matrix factorisation";
    if (executable->estimate_ns > MIN(executable->count * MAX_MEAN_STEP_NS, MAX_BATCH_NS))
        return "its steps are large enough to fill the device by themselves";
    uint64_t bytes = 0;
    for (size_t i = 0; i < request->variable_count; i++) {
        bytes += own_bytes(request, i);
        /* After a bad index, each job of the batch runs again. */
        if (executable->reports && request->arguments[i].overlaps)
            return "it takes elements by index, and a result overwrites an argument";
    }
    for (size_t i = 0; i < plan->result_count; i++)
        bytes += array_type_bytes(&plan->results[i]);
    if (bytes > MAX_OWN_BYTES)
        return "its results and its arguments that are not named take more than 1 MiB";
    return NULL;
}

static void destroy_cohort(struct cached *cached) {
    struct cohort *cohort = (struct cohort *)cached;
    if (cohort->planning)
        task_release(&cohort->planning->task);
    for (int size = 0; size < BATCH_SIZE_COUNT; size++)
        batch_plan_free(cohort->batches.plans[size]);
    cached_drop(cohort->planned);
    free(cohort);
}

/* The buffers are numbered as a job's, with 0 for those that are not shared. Gives the
 * length in words. */
static size_t make_key(const struct cohort_request *request, uint64_t *key) {
    const struct cached_plan *planned = request->planned;
    size_t count = request->variable_count;
    uint64_t *buffers = key + 1 + count;
    key[0] = (uintptr_t)planned;
    for (size_t i = 0; i < count; i++) {
        const struct argument *argument = &request->arguments[i];
        key[1 + i] = own_bytes(request, i);
        bool is_shared =
            argument->kind == ARGUMENT_ARRAY && !key[1 + i] && array_type_count(&argument->type);
        buffers[i] = is_shared ? request->buffers[i] : 0;
    }
    if (!planned->shares_numbers)
        return 1 + 2 * count;
    memset(buffers + count, 0, (MAX_RESULTS + 1) * sizeof *buffers);
    size_t end = count + MAX_RESULTS + 1;
    for (size_t i = 0; i < planned->plan->number_count; i++, end++)
        buffers[end] = plan_number_has_buffer(planned->plan, i) ? request->buffers[end] : 0;
    return 1 + count + end;
}

struct cohort *cohorts_find(struct cache *cohorts, const struct cohort_request *request) {
    struct cached_plan *planned = request->planned;
    if (planned->runs < HOT_RUNS) {
        if (++planned->runs == HOT_RUNS)
            planned->shares_numbers = !batching_takes_numbers(planned->plan);
        return NULL;
    }
    if (cohort_obstacle(request))
        return NULL;
    uint64_t key[MAX_KEY_WORDS];
    size_t words = make_key(request, key), count = request->variable_count;
    struct cohort *cohort = cache_find(cohorts, key, words * sizeof *key);
    if (cohort)
        return cohort;
    /* The executor writes to the buffers, so they are a copy of that part of the key. */
    if (!(cohort = calloc(1, sizeof *cohort + (words + plan_buffer_count(count)) * sizeof *key)))
        return NULL;
    cohort->cached = (struct cached){.references = 1,
                                     .weight = planned->plan->step_count + STEPS_FOR_EACH_COHORT,
                                     .destroy = destroy_cohort};
    cohort->planned = cached_hold(planned);
    cohort->variable_count = count;
    cohort->size_count = BATCH_SIZE_COUNT;
    memcpy(cohort->key, key, words * sizeof *key);
    cohort->batches.buffers =
        memcpy(cohort->key + words, key + 1 + count, (words - 1 - count) * sizeof *key);
    cache_add(cohorts, &cohort->cached, cohort->key, words * sizeof *key);
    return cohort;
}

static void plan_on_worker(struct task *task) {
    struct cohort_planning *planning = CONTAINER_OF(task, struct cohort_planning, task);
    struct backend *backend = planning->planned->executable->backend;
    struct batch_plan *made = batch_plan_make(&planning->request);
    struct error unused;
    backend_enter_thread(backend);
    if (made && made->arena_bytes <= MAX_ARENA_BYTES &&
        executable_new(backend, made->steps, made->step_count, &made->executable, &unused) &&
        made->arena_bytes + made->executable->scratch_bytes <= MAX_ARENA_BYTES &&
        made->executable->estimate_ns <= MAX_BATCH_NS)
        planning->made = made;
    else
        batch_plan_free(made);
}

static void free_planning(struct task *task) {
    struct cohort_planning *planning = CONTAINER_OF(task, struct cohort_planning, task);
    batch_plan_free(planning->made);
    cached_drop(planning->planned);
    free(planning);
}

static void start_planning(struct cohort *cohort, uint32_t size_index) {
    size_t bytes = cohort->variable_count * sizeof(uint64_t);
    struct cohort_planning *planning = cohort->planning = malloc(sizeof *planning + bytes);
    if (!planning)
        return;
    *planning = (struct cohort_planning){
        .task = {.run = plan_on_worker, .destroy = free_planning},
        .planned = cached_hold(cohort->planned),
        .request = {cohort->planned->plan, cohort->planned->executable->first_search,
                    cohort->variable_count, planning->own_bytes, cohort->planned->shares_numbers,
                    BATCH_SIZES[size_index]},
        .size_index = size_index};
    memcpy(planning->own_bytes, cohort->key + 1, bytes);
    task_start(TASK_PLAN, &planning->task);
}

static void take_outcome(struct cohort *cohort) {
    struct cohort_planning *planning = cohort->planning;
    cohort->batches.plans[planning->size_index] = planning->made;
    if (!planning->made)
        cohort->size_count = planning->size_index;
    planning->made = NULL;
    cohort->planning = NULL;
    task_release(&planning->task);
}

/* Plans the smallest size that is wanted and not made. Where a wanted size has proved too large,
 * the largest possible one is planned instead. */
static void plan_next_size(struct cohort *cohort) {
    uint32_t wanted = cohort->batches.wanted_sizes | 1;
    for (uint32_t size = 0; size < cohort->size_count; size++) {
        bool is_last = size + 1 == cohort->size_count;
        if (!cohort->batches.plans[size] && (is_last ? wanted >> size : wanted >> size & 1)) {
            start_planning(cohort, size);
            return;
        }
    }
    cohort->batches.wanted_sizes = 0;
}

bool cohort_is_ready(struct cohort *cohort) {
    struct batch_cohort *batches = &cohort->batches;
    if (batches->runs < HOT_RUNS) {
        batches->runs++;
        return false;
    }
    if (cohort->planning && !cohort->planning->task.is_pending)
        take_outcome(cohort);
    if (!cohort->planning && (batches->wanted_sizes || !batches->plans[0]))
        plan_next_size(cohort);
    return batches->plans[0];
}
