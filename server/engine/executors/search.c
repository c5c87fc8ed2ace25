/* Circular scans. A scan's cursor goes round its rows in slices for as long as anyone is aboard. A
 * search boards at the next slice, and leaves once it has seen each row of its own snapshot. */
#include "server/engine/executors/search.h"

#include "kernels/search.h"
#include "server/base/counters.h"
#include "server/memory/pool.h"

enum {
    /* How far through a slice's expected time the next one is queued. */
    DUE_PERCENT = 85,
    /* Queries aboard one scan. Large parties get only some of the seats, and wait their turn. */
    SEATS = 8 * SEARCH_BATCH,
    LARGE_PARTY_SEATS = 2 * SEARCH_BATCH,
    LARGE_PARTY = 16,
    /* After this long with no two searches at once, slices grow: nobody is waiting to board. */
    SOLITUDE_NS = 20 * MILLISECOND,
    SOLITARY_SLICE_NS = SLICE_NS / 2,
};

/* A job's search. Its queries ride in parties of up to SEARCH_BATCH, a lap for each. */
struct search {
    struct link link;
    struct job *job;
    const struct search_step *step;
    const uint64_t *buffers;
    struct buffer *states;
    uint64_t state_bytes;
    int64_t first_query;
    uint32_t party, rows_left;
    uint64_t mark, cost_ns;
};

struct scan {
    struct link link, waiting, aboard;
    struct search_rows rows;
    uint32_t cursor, queries_aboard;
};

struct scans {
    struct engine *engine;
    const struct search_ops *ops;
    struct link turns;   /* scans, which take a slice each in turn */
    struct link leaving; /* searches that wait for their mark, oldest first */
    uint32_t search_count;
    /* At most two slices are on the device: one runs, and the latest may wait behind it. */
    uint64_t latest_mark, earlier_mark;
    uint64_t latest_ns;   /* what the latest should take */
    uint64_t next_due_ns; /* when to queue another behind it; 0 until it runs */
    uint64_t company_ns;
    struct search_slice slice;
};

bool scans_open(struct engine *engine, struct scans **scans, struct error *error) {
    struct scans *made = calloc(1, sizeof *made);
    if (!made)
        return fail_no_memory(error);
    made->engine = engine;
    made->ops = engine->backend->ops->search;
    list_init(&made->turns);
    list_init(&made->leaving);
    *scans = made;
    return true;
}

void scans_close(struct scans *scans) {
    free(scans);
}

bool scans_are_busy(const struct scans *scans) {
    return scans->search_count;
}

/* Joining */

static struct scan *find_or_start_scan(struct scans *scans, const struct search_rows *rows) {
    LIST_FOR_EACH (struct scan, scan, &scans->turns, link)
        if (scan->rows.data == rows->data && scan->rows.width == rows->width &&
            scan->rows.dtype == rows->dtype)
            return scan;
    struct scan *scan = malloc(sizeof *scan);
    if (!scan)
        return NULL;
    *scan = (struct scan){.rows = *rows};
    list_init(&scan->waiting);
    list_init(&scan->aboard);
    list_append(&scans->turns, &scan->link);
    return scan;
}

static uint32_t next_party(const struct search *search) {
    return (uint32_t)MIN(search->step->query_count - search->first_query, SEARCH_BATCH);
}

enum job_state scans_join(struct scans *scans, struct job *job, const struct search_step *step,
                          const uint64_t *buffers, job_stage *then) {
    if (step->row_count > SEARCH_MAX_ROWS || step->k > SEARCH_MAX_K)
        return job_fail(job, GPUOPS_LIMIT, "a search takes at most %lld rows and a k of %d",
                        SEARCH_MAX_ROWS, SEARCH_MAX_K);
    struct search_rows rows = {operand_pointer(&step->rows, buffers), step->width,
                               step->rows.dtype};
    struct search wanted = {.job = job, .step = step, .buffers = buffers};
    wanted.party = next_party(&wanted);
    wanted.state_bytes = scans->ops->state_bytes(&rows, (uint32_t)step->k);
    if (!pool_alloc(job->queue->account, PURPOSE_SCRATCH, wanted.party * wanted.state_bytes,
                    &wanted.states, &job->error))
        return JOB_DONE;
    struct search *search = malloc(sizeof *search);
    struct scan *scan = search ? find_or_start_scan(scans, &rows) : NULL;
    if (!scan) {
        free(search);
        buffer_drop(wanted.states);
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    }
    *search = wanted;
    list_append(&scan->waiting, &search->link);
    if (scans->search_count++)
        scans->company_ns = scans->engine->now_ns;
    /* A stop needs no interrupt: it is noticed before the scan's next slice. */
    return job_park(job, "search", NULL, then);
}

/* Leaving */

/* The search is in no slice after the latest. */
static void send_off(struct scans *scans, struct search *search) {
    search->mark = scans->latest_mark;
    list_remove(&search->link);
    list_append(&scans->leaving, &search->link);
}

static void fail_all(struct scans *scans, struct link *searches, const struct error *error) {
    LIST_FOR_EACH (struct search, search, searches, link) {
        search->job->error = *error;
        send_off(scans, search);
    }
}

static void dismiss_stopped(struct scans *scans, struct link *searches) {
    LIST_FOR_EACH (struct search, search, searches, link)
        if (search->job->stop) {
            job_explain_stop(search->job);
            send_off(scans, search);
        }
}

static bool resume_those_who_left(struct scans *scans) {
    const struct engine *engine = scans->engine;
    uint32_t before = scans->search_count;
    LIST_FOR_EACH (struct search, search, &scans->leaving, link) {
        struct job *job = search->job;
        if (engine->fatal_error.status)
            job->error = engine->fatal_error;
        else if (search->mark > engine->passed[QUEUE_SEARCH])
            break;
        if (!job->error.status)
            counters.search_queries += (uint64_t)search->step->query_count;
        job_charge(job, search->cost_ns);
        list_remove(&search->link);
        buffer_drop(search->states);
        free(search);
        scans->search_count--;
        job_resume(job);
    }
    return scans->search_count != before;
}

/* Slices */

static void board(struct scan *scan) {
    uint32_t in_large_parties = 0;
    scan->queries_aboard = 0;
    LIST_FOR_EACH (struct search, search, &scan->aboard, link) {
        scan->queries_aboard += search->party;
        in_large_parties += search->party >= LARGE_PARTY ? search->party : 0;
    }
    LIST_FOR_EACH (struct search, search, &scan->waiting, link) {
        bool large = search->party >= LARGE_PARTY;
        if (scan->queries_aboard + search->party > SEATS)
            break;
        if (large && in_large_parties + SEARCH_BATCH > LARGE_PARTY_SEATS)
            continue;
        /* A few more queries on a moving scan cost nobody anything. */
        if ((large || !scan->queries_aboard) && job_is_ahead(search->job))
            continue;
        scan->queries_aboard += search->party;
        in_large_parties += large ? search->party : 0;
        search->rows_left = (uint32_t)search->step->row_count;
        list_remove(&search->link);
        list_append(&scan->aboard, &search->link);
    }
}

/* Where the search would stop if the cursor went on. Not past the cursor if it awaits the wrap. */
static uint32_t reach_of(const struct search *search, uint32_t cursor) {
    return (uint32_t)MIN(search->step->row_count, (int64_t)cursor + search->rows_left);
}

static uint32_t furthest_reach(struct scan *scan) {
    uint32_t furthest = 0;
    LIST_FOR_EACH (struct search, search, &scan->aboard, link)
        furthest = MAX(furthest, reach_of(search, scan->cursor));
    return furthest;
}

static struct search_query describe_query(const struct search *search, uint32_t seat,
                                          uint32_t begin, uint32_t end) {
    const struct search_step *step = search->step;
    int64_t number = search->first_query + seat;
    const char *vectors = operand_pointer(&step->queries, search->buffers);
    return (struct search_query){
        .state = (void *)(uintptr_t)(search->states->address + seat * search->state_bytes),
        .vector = vectors + number * step->width * dtype_size(step->queries.dtype),
        .mask = step->mask.dtype ? operand_pointer(&step->mask, search->buffers) : NULL,
        .scores = (float *)operand_pointer(&step->scores, search->buffers) + number * step->k,
        .found = (int64_t *)operand_pointer(&step->found, search->buffers) + number * step->k,
        .k = (uint32_t)step->k,
        .end = end,
        .dtype = step->queries.dtype,
        .metric = step->metric,
        .first = search->rows_left == step->row_count,
        .last = search->rows_left == end - begin,
    };
}

static bool launch_batch(struct scans *scans, struct error *error) {
    struct search_slice *slice = &scans->slice;
    bool ok = !slice->query_count || scans->ops->launch(scans->engine->backend, slice, error);
    slice->query_count = slice->end = 0;
    return ok;
}

/* Launches the rows from the cursor to `end`, which should take `ns` for each batch. */
static bool launch_slice(struct scans *scans, struct scan *scan, uint32_t end, uint64_t ns,
                         struct error *error) {
    struct search_slice *slice = &scans->slice;
    slice->rows = scan->rows;
    slice->begin = scan->cursor;
    uint64_t ns_each = ns / MIN(scan->queries_aboard, SEARCH_BATCH);
    uint32_t riding = 0;
    LIST_FOR_EACH (struct search, search, &scan->aboard, link) {
        uint32_t own_end = MIN(end, reach_of(search, scan->cursor));
        if (own_end <= scan->cursor)
            continue;
        for (uint32_t seat = 0; seat < search->party; seat++) {
            slice->end = MAX(slice->end, own_end);
            slice->queries[slice->query_count++] =
                describe_query(search, seat, scan->cursor, own_end);
            if (slice->query_count == SEARCH_BATCH && !launch_batch(scans, error))
                return false;
        }
        search->rows_left -= own_end - scan->cursor;
        search->cost_ns += ns_each * search->party;
        riding += search->party;
    }
    counters.slices++;
    histogram_add(&counters.scan_batch_queries, riding);
    return launch_batch(scans, error);
}

/* The queue runs in order, so a search's next party may follow at once in the same states. */
static void end_laps(struct scans *scans, struct scan *scan) {
    LIST_FOR_EACH (struct search, search, &scan->aboard, link) {
        if (search->rows_left)
            continue;
        search->first_query += search->party;
        search->party = next_party(search);
        if (!search->party) {
            send_off(scans, search);
            continue;
        }
        job_charge(search->job, search->cost_ns);
        search->cost_ns = 0;
        list_remove(&search->link);
        list_append(&scan->waiting, &search->link);
    }
}

/* False if nobody is aboard. */
static bool advance(struct scans *scans, struct scan *scan) {
    struct engine *engine = scans->engine;
    dismiss_stopped(scans, &scan->waiting);
    dismiss_stopped(scans, &scan->aboard);
    board(scan);
    if (!scan->queries_aboard)
        return false;
    if (furthest_reach(scan) <= scan->cursor)
        scan->cursor = 0;

    uint64_t ns = scans->ops->shared_slice_ns;
    if (engine->now_ns - scans->company_ns > SOLITUDE_NS && scans->search_count == 1)
        ns = MAX(ns, SOLITARY_SLICE_NS);
    uint32_t whole = scans->ops->slice_rows(engine->backend, &scan->rows,
                                            MIN(scan->queries_aboard, SEARCH_BATCH), &ns);
    uint32_t furthest = furthest_reach(scan), length = MIN(whole, furthest - scan->cursor);
    uint32_t end = scan->cursor + length;
    struct error error;
    scans->latest_ns = ns * length / whole;
    bool launched = launch_slice(scans, scan, end, scans->latest_ns, &error);
    scans->earlier_mark = scans->latest_mark;
    scans->next_due_ns = 0;
    scans->latest_mark = engine_mark(engine, QUEUE_SEARCH);
    /* Wrapping at once keeps the cursor on a group's boundary for a longer snapshot. */
    scan->cursor = end == furthest ? 0 : end;
    if (launched)
        end_laps(scans, scan);
    else
        fail_all(scans, &scan->aboard, &error);
    return true;
}

/* A slice is queued only when the one before is nearly over, so that whoever comes meanwhile is
 * still in time for it. The device never waits for that. */
static bool is_time_for_a_slice(struct scans *scans) {
    const struct engine *engine = scans->engine;
    uint64_t passed = engine->passed[QUEUE_SEARCH];
    if (!engine_may_launch(engine) || passed < scans->earlier_mark)
        return false;
    if (!scans->next_due_ns)
        scans->next_due_ns = engine->now_ns + scans->latest_ns * DUE_PERCENT / 100;
    return passed >= scans->latest_mark || engine->now_ns >= scans->next_due_ns;
}

bool scans_turn(struct scans *scans) {
    const struct error *fatal_error = &scans->engine->fatal_error;
    bool launched = false;
    LIST_FOR_EACH (struct scan, scan, &scans->turns, link) {
        if (fatal_error->status) {
            fail_all(scans, &scan->waiting, fatal_error);
            fail_all(scans, &scan->aboard, fatal_error);
        } else if (launched || !is_time_for_a_slice(scans)) {
            break;
        } else {
            launched = advance(scans, scan);
        }
        if (list_is_empty(&scan->waiting) && list_is_empty(&scan->aboard)) {
            list_remove(&scan->link);
            free(scan);
        } else if (launched) {
            list_remove(&scan->link);
            list_append(&scans->turns, &scan->link);
        }
    }
    return resume_those_who_left(scans) || launched;
}
