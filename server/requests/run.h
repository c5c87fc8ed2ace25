/* The state of a Run, which run.c takes through its stages and results.c finds places for. */
#pragma once

#include "server/plan/cohorts.h"
#include "server/requests/request.h"

enum destination {
    TO_GIVEN,     /* an array or a part of a region that the client chose */
    TO_ROOM,      /* somewhere in a region, if it fits */
    TO_REPLY,     /* the reply's data, if it fits */
    TO_NEW_ARRAY, /* also where the two above end up if they do not fit */
    TO_NAME,
};

struct result {
    const Gpuops__Value *wanted;
    enum destination destination;
    struct array array; /* the buffer is null until it has a place */
    uint64_t room;      /* bytes of the client's memory that it may write */
};

struct run {
    struct program *program;
    struct cached_plan *planned;
    struct cohort *cohort;
    struct planning *planning;
    struct buffer *temporary;
    struct plan_request plan_request;
    size_t variable_count, result_count;
    struct argument *arguments;
    uint64_t named_variables; /* a bit for each */
    struct result *results;
    uint64_t *buffers;
    const struct collection **collections;        /* by variable, or null; only while binding */
    const struct collection *searched_collection; /* of its stored columns; likewise */
    int64_t *probed;
    const int64_t *probe_output;
    size_t header_weight; /* of the bundles so far */
    struct {
        struct array array;
        uint64_t serial;
    } * unread; /* a bundle whose header has to be read first */
};

size_t results_named_count(const Gpuops__Run *message);
/* The first stage of a job that writes names. It locks them, and those that it reads, before it
 * binds anything, so that no other change comes between its reading and its writing. */
enum job_state results_lock_names(struct request *request, job_stage *then);
/* Binds the results that the client gave a place. */
bool results_bind(struct request *request, struct run *run);
/* Notes in `argument` which results would write over the array. */
void results_note_overlaps(const struct run *run, const struct array *array, uint64_t size,
                           struct argument *argument);
/* Sends to the device those that turn out not to fit. True if any did, which changes the plan. */
bool results_spill(struct run *run);
/* Checks the plan's results against what was given, allocates the rest, and fills in the reply. */
bool results_place(struct request *request, struct run *run);
/* The last stage: hands over new arrays and stores named ones. */
enum job_state results_deliver(struct request *request, struct run *run);
/* In place of results_place and results_deliver: one result, of u8, in the reply. */
void results_reply_with_text(struct request *request, struct run *run, char *text, size_t size);
/* Releases the new arrays of a request that then failed. */
void results_take_back(struct request *request, const struct run *run);

/* run_collections.c: each binds one variable. */

/* After the name was refused as an array. The error stays, unless it is a collection. */
bool run_bind_collection(struct request *request, struct run *run, size_t variable,
                         const char *name);
/* c["name"], after c. */
bool run_bind_column(struct request *request, struct run *run, size_t variable, size_t parent);
/* `column` is a column's name, KEY_COLUMN or LIVE_COLUMN. */
bool run_bind_stored_column(struct request *request, struct run *run, size_t variable,
                            const char *name, const char *column);
/* Likewise for "NAME:COLUMN". */
bool run_bind_stored_name(struct request *request, struct run *run, size_t variable,
                          const char *path);
/* After all are bound, for a Run with a `collection`: refuses a value with a column's name, and
 * takes the caller's u8 arrays for text. */
bool run_check_filter_values(struct request *request, struct run *run);

/* In batching.c, for a run whose arrays all have their places. */
struct cohort_request run_cohort_request(const struct run *run);
/* May set run->cohort either way. */
bool run_joins_batch(struct request *request, struct run *run);
/* Whether it has a search that may share a pass with its connection's other jobs. */
bool run_shares_search_pass(const struct job *job, const struct run *run);

/* In explain.c: the last stage of a program that explains, once it has its plan. */
enum job_state run_explain(struct request *request, struct run *run);
