/* A change to named arrays, as the handlers of put, append, set, share and remove all make it:
 * wait for the names, fill memory that no reader sees, wait for the keeper, commit. */
#pragma once

#include "server/requests/request.h"
#include "server/store/catalog.h"

enum {
    /* For each name: a set's row numbers, its rows, and the check on their conversion. */
    STEPS_FOR_EACH_NAME = 3
};

struct target {
    struct name_key key;
    struct array source;
    bool given_up; /* the source is a device array that nobody will use again */
    bool checked;  /* a step looks for values that the array's dtype cannot hold */
};

struct change {
    struct link link;
    struct request *request;
    struct catalog *catalog;
    bool waits_for_names;

    size_t count;
    struct target *targets;
    const uint64_t *if_generations; /* null, or one for each target */
    struct update *updates; /* one for each target; versions not yet committed are the change's */

    struct step *steps;
    uint64_t *buffers;
    uint32_t step_count, buffer_count;
    struct array misfits; /* a bool for each target, in staging */

    int barrier;
    struct event *barrier_event;
    job_stage *then;

    struct array rows;       /* a set's row numbers, in staging */
    struct routine *routine; /* that applies it */
    uint64_t held_ns;
    bool may_copy;

    void *outer_state;
    void (*outer_cleanup)(struct request *request);
};

static inline struct change *change_of(struct job *job) {
    return request_of(job)->state;
}

/* It becomes the request's state, and ends with the request. Null sets the job's error. */
struct change *change_new(struct request *request, size_t count);
/* With `anyones`, another user's name is allowed. */
bool change_name(struct change *change, size_t index, const char *name, bool anyones);
/* Waits until no earlier change has one of the names. */
enum job_state change_take_names(struct change *change, job_stage *then);
/* Finds each name's entry, or with `create` claims one, and starts its update from what it holds.
 */
bool change_find_entries(struct change *change, bool create);

/* An operand for the steps that the change is gathering. */
struct operand change_operand(struct change *change, const struct array *array);
struct step *change_step(struct change *change, enum step_kind kind);
/* With no source it zeroes; with no bytes it adds no step. */
void change_copy(struct change *change, const struct array *source, const struct version *target,
                 uint64_t offset, uint64_t size);
/* Runs those steps, while the keeper takes in any new slabs, and waits for both. */
enum job_state change_run(struct change *change, job_stage *then);
void change_commit(struct change *change);

/* named_rows.c: the rows of an append or a set */

/* A value's array, or a scalar as one of rank 0. */
bool bind_value(struct request *request, const Gpuops__Value *value, struct array *array);
/* Binds the values, and checks that each is *count rows for its array. A lone row counts as
 * `lone_count` of them. */
bool bind_rows(struct change *change, int64_t lone_count, int64_t *count);
/* Adds the steps that write a target's rows, in its array's dtype, at `offset` of `version`. */
void write_rows(struct change *change, size_t index, int64_t count, const struct version *version,
                uint64_t offset);
/* After those have run: whether every value fitted. */
bool rows_fitted(struct change *change);

/* The first stage of a set, with the names in hand (named_set.c). */
job_stage start_set;
/* The last of any Store: releases the arrays that it was told to take. */
enum job_state finish_store(struct change *change);
