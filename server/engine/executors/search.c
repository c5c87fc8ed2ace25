/* Searches of the same rows share a pass over them. A pass's cursor goes round the rows in slices
 * for as long as it has searches. A search joins at the next slice, and leaves once it has seen
 * each row of its own snapshot.
 *
 * The backend gives up a query that would have to score masses of rows. Its search then starts
 * again in a thorough pass, which belongs to its uid and moves only in that uid's turn. */
#include "server/base/counters.h"
#include "server/engine/executors/builtin.h"
#include "server/engine/executors/search_filters.h"

enum {
    /* How far through a slice's expected time the next one is queued. */
    DUE_PERCENT = 85,
    /* Queries in one pass. Groups of LARGE_GROUP or more get at most a quarter of them, so that
     * single queries do not wait. */
    MAX_QUERIES = 8 * SEARCH_BATCH,
    MAX_LARGE_GROUP_QUERIES = 2 * SEARCH_BATCH,
    LARGE_GROUP = 16,
    /* After this long with no two searches at once, slices grow, since none is likely to join. */
    ALONE_NS = 20 * MILLISECOND,
    ALONE_SLICE_NS = SLICE_NS / 2,
    /* A shorter slice's time is mostly that of launching it. */
    LEAST_SLICE_NS = 50 * MICROSECOND,
    /* A search waits for a slice to join, which should be a small part of its round. */
    SLICES_IN_A_ROUND = 4,
};

/* A job's search. Its queries go round the rows in groups of up to SEARCH_BATCH. */
struct search {
    struct link link;
    struct job *job;
    const struct search_step *step;
    uint64_t state_bytes;
    int64_t first_query;
    uint32_t group_size, rows_left;
    uint64_t mark, cost_ns;
    bool is_thorough;
};

struct pass {
    struct link link, waiting, active;
    struct search_rows rows;
    const struct share *owner; /* of a thorough pass; else null */
    uint32_t cursor, query_count;
};

struct slice {
    struct job *payer; /* in whose uid's turn it was launched */
    uint64_t mark, started_ns, expected_ns;
};

struct searches {
    struct executor base;
    struct link passes;     /* which take a slice each in turn */
    struct link leaving;    /* searches that wait for their mark, oldest first */
    struct slice slices[2]; /* one runs, and one may wait behind it */
    uint32_t slice_count;
    uint64_t slowdown;  /* the last slice's time over its estimate, rounded down */
    uint64_t shared_ns; /* when there last were two searches */
    struct search_slice batch;
    struct filter_index filters; /* of the batch */
};

static struct searches *searches_of(struct executor *executor) {
    return CONTAINER_OF(executor, struct searches, base);
}

static int64_t row_count(const struct search *search) {
    return search_row_count(search->step, search->job->execution.buffers);
}

static void open_searches(struct executor *executor) {
    list_init(&searches_of(executor)->passes);
    list_init(&searches_of(executor)->leaving);
}

static struct step_report *report_of(const struct search *search) {
    return (void *)(uintptr_t)search->job->execution.report->address;
}

static bool was_given_up(const struct search *search) {
    const volatile struct step_report *report = report_of(search);
    return !report->length && report->index;
}

/* Joining */

static void interrupt(struct job *job);

static bool takes(const struct job *job) {
    return job->execution.executable->steps[job->execution.step].kind == STEP_SEARCH;
}

static bool are_same_rows(const struct search_rows *a, const struct search_rows *b) {
    return a->data == b->data && a->width == b->width && a->stride == b->stride &&
           a->dtype == b->dtype && a->are_bits == b->are_bits && a->common == b->common;
}

static struct pass *find_or_start_pass(struct searches *searches, const struct search *search) {
    const struct job *job = search->job;
    const void *data = operand_pointer(&search->step->rows, job->execution.buffers);
    struct search_rows rows = search_rows_of(search->step, data, row_count(search));
    const struct share *owner = search->is_thorough ? job->queue->share : NULL;
    LIST_FOR_EACH (struct pass, pass, &searches->passes, link)
        if (are_same_rows(&pass->rows, &rows) && pass->owner == owner)
            return pass;
    struct pass *pass = malloc(sizeof *pass);
    if (!pass)
        return NULL;
    *pass = (struct pass){.rows = rows, .owner = owner};
    list_init(&pass->waiting);
    list_init(&pass->active);
    list_append(&searches->passes, &pass->link);
    return pass;
}

static uint32_t next_group_size(const struct search *search) {
    return (uint32_t)MIN(search->step->query_count - search->first_query, SEARCH_BATCH);
}

/* From its first query. */
static bool join_pass(struct searches *searches, struct search *search) {
    struct pass *pass = find_or_start_pass(searches, search);
    if (!pass)
        return fail_no_memory(&search->job->error);
    search->first_query = 0;
    search->group_size = next_group_size(search);
    search->state_bytes = searches->base.engine->backend->ops->search->state_bytes(
        &pass->rows, (uint32_t)search->step->k);
    list_remove(&search->link);
    list_append(&pass->waiting, &search->link);
    search->job->interrupt = interrupt;
    return true;
}

static bool enqueue(struct executor *executor, struct job *job) {
    struct searches *searches = searches_of(executor);
    struct execution *execution = &job->execution;
    struct search *search = malloc(sizeof *search);
    if (!search)
        return fail_no_memory(&job->error);
    *search = (struct search){.job = job,
                              .step = &execution->executable->steps[execution->step++].search};
    list_init(&search->link);
    if (!join_pass(searches, search)) {
        free(search);
        return false;
    }
    if (executor->queue.job_count > 1)
        searches->shared_ns = executor->engine->now_ns;
    execution->state = search;
    return true;
}

/* Leaving */

/* The search is in no slice after the latest. */
static void leave(struct searches *searches, struct search *search) {
    search->mark = searches->base.engine->marked[QUEUE_SEARCH];
    search->job->interrupt = NULL;
    list_remove(&search->link);
    list_append(&searches->leaving, &search->link);
}

static void interrupt(struct job *job) {
    job_explain_stop(job);
    leave(searches_of(executor_of(job)), job->execution.state);
}

static void fail_all(struct searches *searches, struct link *list, const struct error *error) {
    LIST_FOR_EACH (struct search, search, list, link) {
        search->job->error = *error;
        leave(searches, search);
    }
}

static void finish(struct searches *searches, struct search *search) {
    struct job *job = search->job;
    if (!job->error.status && was_given_up(search)) {
        report_of(search)->index = 0;
        search->is_thorough = true;
        counters.thorough_searches++;
        if (job->stop)
            job_explain_stop(job);
        else if (join_pass(searches, search))
            return;
    }
    if (!job->error.status)
        counters.search_queries += (uint64_t)search->step->query_count;
    shares_record(job, search->cost_ns);
    list_remove(&search->link);
    free(search);
    executor_finish_later(job);
}

static bool collect(struct searches *searches, uint64_t passed) {
    uint64_t now = searches->base.engine->now_ns;
    bool any = false;
    for (struct slice *oldest = searches->slices; searches->slice_count && oldest->mark <= passed;
         searches->slice_count--) {
        searches->slowdown = (now - oldest->started_ns) / MAX(oldest->expected_ns, LEAST_SLICE_NS);
        shares_completed(oldest->payer, oldest->expected_ns);
        *oldest = searches->slices[1];
        oldest->started_ns = now;
    }
    if (list_is_empty(&searches->leaving))
        return false;
    LIST_FOR_EACH (struct pass, pass, &searches->passes, link)
        if (list_is_empty(&pass->waiting) && list_is_empty(&pass->active)) {
            list_remove(&pass->link);
            free(pass);
        }
    LIST_FOR_EACH (struct search, search, &searches->leaving, link) {
        if (search->mark > passed)
            break;
        finish(searches, search);
        any = true;
    }
    return any;
}

static bool poll_searches(struct executor *executor) {
    return collect(searches_of(executor), executor->engine->passed[QUEUE_SEARCH]);
}

static void abandon(struct executor *executor, const struct error *error) {
    struct searches *searches = searches_of(executor);
    LIST_FOR_EACH (struct search, search, &searches->leaving, link)
        search->job->error = *error;
    LIST_FOR_EACH (struct pass, pass, &searches->passes, link) {
        fail_all(searches, &pass->waiting, error);
        fail_all(searches, &pass->active, error);
    }
    collect(searches, UINT64_MAX);
}

/* Slices */

static void activate_waiting(struct pass *pass) {
    uint32_t in_large_groups = 0;
    pass->query_count = 0;
    LIST_FOR_EACH (struct search, search, &pass->active, link) {
        pass->query_count += search->group_size;
        in_large_groups += search->group_size >= LARGE_GROUP ? search->group_size : 0;
    }
    LIST_FOR_EACH (struct search, search, &pass->waiting, link) {
        bool large = search->group_size >= LARGE_GROUP;
        if (pass->query_count + search->group_size > MAX_QUERIES)
            break;
        /* A small group costs next to nothing, so it may join during another uid's turn. */
        if (large && (in_large_groups + SEARCH_BATCH > MAX_LARGE_GROUP_QUERIES ||
                      !shares_may_launch(search->job)))
            continue;
        pass->query_count += search->group_size;
        in_large_groups += large ? search->group_size : 0;
        search->rows_left = (uint32_t)row_count(search);
        list_remove(&search->link);
        list_append(&pass->active, &search->link);
    }
}

/* Where the search would stop if the cursor went on. Not past the cursor if it awaits the wrap. */
static uint32_t reach_of(const struct search *search, uint32_t cursor) {
    return (uint32_t)MIN(row_count(search), (int64_t)cursor + search->rows_left);
}

static uint32_t furthest_reach(struct pass *pass) {
    uint32_t furthest = 0;
    LIST_FOR_EACH (struct search, search, &pass->active, link)
        furthest = MAX(furthest, reach_of(search, pass->cursor));
    return furthest;
}

static struct search_query describe_query(const struct search *search, uint32_t index,
                                          uint32_t begin, uint32_t end) {
    const struct search_step *step = search->step;
    const uint64_t *buffers = search->job->execution.buffers;
    int64_t number = search->first_query + index;
    const char *vectors = operand_pointer(&step->queries, buffers);
    return (struct search_query){
        .state = (void *)(uintptr_t)(search->job->execution.scratch->address +
                                     index * search->state_bytes),
        .vector = vectors + number * step->width * dtype_size(step->queries.dtype),
        .bias = step->bias.dtype ? operand_pointer(&step->bias, buffers) : NULL,
        .ids = step->ids.dtype ? operand_pointer(&step->ids, buffers) : NULL,
        .scores = (float *)operand_pointer(&step->scores, buffers) + number * step->k,
        .found = (char *)operand_pointer(&step->found, buffers) +
                 number * step->k * dtype_size(step->found.dtype),
        .report = search->is_thorough ? NULL : report_of(search),
        .k = (uint32_t)step->k,
        .end = end,
        .dtype = step->queries.dtype,
        .found_dtype = step->found.dtype,
        .metric = step->metric,
        .first = search->rows_left == row_count(search),
        .last = search->rows_left == end - begin,
    };
}

static bool launch_batch(struct searches *searches, struct error *error) {
    struct backend *backend = searches->base.engine->backend;
    struct search_slice *batch = &searches->batch;
    bool ok = !batch->query_count || backend->ops->search->launch(backend, batch, error);
    batch->query_count = batch->filter_count = batch->end = 0;
    return ok;
}

/* Launches the rows from the cursor to `end`, which should take `ns` for each batch. */
static bool launch_rows(struct searches *searches, struct pass *pass, uint32_t end, uint64_t ns,
                        struct error *error) {
    struct search_slice *batch = &searches->batch;
    batch->rows = pass->rows;
    batch->begin = pass->cursor;
    uint64_t ns_each = ns / MIN(pass->query_count, SEARCH_BATCH);
    uint32_t query_count = 0;
    LIST_FOR_EACH (struct search, search, &pass->active, link) {
        uint32_t own_end = MIN(end, reach_of(search, pass->cursor));
        if (own_end <= pass->cursor)
            continue;
        for (uint32_t i = 0; i < search->group_size; i++) {
            batch->end = MAX(batch->end, own_end);
            struct search_query *query = &batch->queries[batch->query_count++];
            *query = describe_query(search, i, pass->cursor, own_end);
            query->filter =
                search_add_filter(batch, &searches->filters, search->step,
                                  search->job->execution.buffers, search->first_query + i, own_end);
            if (batch->query_count == SEARCH_BATCH && !launch_batch(searches, error))
                return false;
        }
        search->rows_left -= own_end - pass->cursor;
        search->cost_ns += ns_each * search->group_size;
        query_count += search->group_size;
    }
    counters.slices++;
    histogram_add(&counters.scan_batch_queries, query_count);
    return launch_batch(searches, error);
}

/* The queue runs in order, so a search's next group may follow at once in the same states. */
static void end_groups(struct searches *searches, struct pass *pass) {
    LIST_FOR_EACH (struct search, search, &pass->active, link) {
        if (was_given_up(search)) {
            leave(searches, search);
            continue;
        }
        if (search->rows_left)
            continue;
        search->first_query += search->group_size;
        search->group_size = next_group_size(search);
        if (!search->group_size) {
            leave(searches, search);
            continue;
        }
        shares_record(search->job, search->cost_ns);
        search->cost_ns = 0;
        list_remove(&search->link);
        list_append(&pass->waiting, &search->link);
    }
}

static uint64_t choose_slice_ns(const struct searches *searches, struct pass *pass) {
    const struct engine *engine = searches->base.engine;
    const struct search_ops *ops = engine->backend->ops->search;
    uint64_t usual_ns = ops->shared_slice_ns, ns = usual_ns;
    if (engine->now_ns - searches->shared_ns > ALONE_NS && searches->base.queue.job_count == 1)
        return MAX(usual_ns, ALONE_SLICE_NS);
    uint32_t rows = ops->slice_rows(engine->backend, &pass->rows,
                                    MIN(pass->query_count, SEARCH_BATCH), false, &ns);
    uint64_t round_ns = ns * row_count(LIST_FIRST(&pass->active, struct search, link)) / rows;
    return round_ns < usual_ns ? usual_ns
                               : MIN(MAX(round_ns / SLICES_IN_A_ROUND, usual_ns / 2), usual_ns);
}

static void launch_slice(struct searches *searches, struct pass *pass, struct job *payer) {
    struct engine *engine = searches->base.engine;
    const struct search_ops *ops = engine->backend->ops->search;
    if (furthest_reach(pass) <= pass->cursor)
        pass->cursor = 0;

    uint64_t ns = choose_slice_ns(searches, pass);
    if (ns * searches->slowdown > SLICE_NS)
        ns = SLICE_NS / searches->slowdown;
    uint32_t whole =
        ops->slice_rows(engine->backend, &pass->rows, MIN(pass->query_count, SEARCH_BATCH),
                        pass->owner != NULL, &ns);
    uint32_t furthest = furthest_reach(pass), length = MIN(whole, furthest - pass->cursor);
    uint32_t end = pass->cursor + length;
    ns = ns * length / whole;
    struct error error;
    bool launched = launch_rows(searches, pass, end, ns, &error);
    searches->slices[searches->slice_count++] =
        (struct slice){payer, engine_mark(engine, QUEUE_SEARCH), engine->now_ns, ns};
    shares_launched(payer, ns);
    /* Wrapping at once keeps the cursor on a multiple of SEARCH_GROUP for a longer snapshot. */
    pass->cursor = end == furthest ? 0 : end;
    if (launched)
        end_groups(searches, pass);
    else
        fail_all(searches, &pass->active, &error);
}

/* A slice is queued only when the one before is nearly over, so that a search that comes meanwhile
 * is still in time for it. The device never waits for that. */
static bool is_time_for_a_slice(const struct searches *searches) {
    const struct engine *engine = searches->base.engine;
    const struct slice *running = searches->slices;
    return engine_may_launch(engine) && searches->slice_count < COUNT_OF(searches->slices) &&
           (!searches->slice_count ||
            engine->now_ns >= running->started_ns + running->expected_ns * DUE_PERCENT / 100);
}

static struct job *find_payer(struct link *list) {
    LIST_FOR_EACH (struct search, search, list, link)
        if (shares_may_launch(search->job))
            return search->job;
    return NULL;
}

static bool dispatch(struct executor *executor) {
    struct searches *searches = searches_of(executor);
    if (!is_time_for_a_slice(searches))
        return false;
    LIST_FOR_EACH (struct pass, pass, &searches->passes, link) {
        struct job *payer = find_payer(&pass->active) ?: find_payer(&pass->waiting);
        if (!payer)
            continue;
        activate_waiting(pass);
        launch_slice(searches, pass, payer);
        list_remove(&pass->link);
        list_append(&searches->passes, &pass->link);
        return true;
    }
    return false;
}

const struct executor_ops search_executor = {
    .size = sizeof(struct searches),
    .class = JOBS_LARGE,
    .waiting_for = "search",
    .is_urgent = true,
    .open = open_searches,
    .takes = takes,
    .enqueue = enqueue,
    .abandon = abandon,
    .poll = poll_searches,
    .dispatch = dispatch,
};
