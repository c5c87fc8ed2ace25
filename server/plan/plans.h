/* The caches of parsed expressions and of their plans, which all clients share. */
#pragma once

#include "server/plan/bundle_header.h"
#include "server/plan/planning.h"

enum {
    /* Of the bundles of one request. The cache holds twice as much, so they all fit at once. */
    MAX_HEADER_WEIGHT = 128 << 20
};

#define EXPLAIN_PREFIX "explain:"

struct program {
    struct cached cached;
    uint64_t serial, searched_variables;
    uint64_t free_variables; /* a bit for each whose value no plan has been specialised on so far */
    struct expression *expression;
    bool has_calls;
    bool explains; /* its text starts with EXPLAIN_PREFIX, so a Run describes the plan instead */
    char text[];
};

/* A plan, ready to run. */
struct cached_plan {
    struct cached cached;
    struct plan *plan;
    struct executable *executable;
    uint8_t runs;        /* counted until it is hot */
    bool shares_numbers; /* the jobs of a batch must have the same; known once it is hot */
    uint8_t key[];
};

struct plans *plans_new(struct backend *backend);
void plans_free(struct plans *plans);
/* For cohorts.h. */
struct cache *plans_cohorts(struct plans *plans);

/* Both give a reference, to be dropped with cached_drop. */
bool plans_parse(struct plans *plans, const char *text, struct program **program,
                 struct error *error);
/* Chooses the request's free variables, and sets the plan's constants among `buffers`.
 * Where a worker makes the plan, it gives false with no error, and sets *pending, which starts as
 * null. Call it again once that task has ended, or release the task. Where another job's
 * worker makes it, *pending stays null too: call it again once plans_queue is woken. */
bool plans_find(struct plans *plans, struct program *program, struct plan_request *request,
                uint64_t *buffers, struct planning **pending, struct cached_plan **planned,
                struct error *error);
struct wait_queue *plans_queue(struct plans *plans);

/* A reference to the header of the bundle whose version has this serial, or null. */
struct bundle_header *plans_find_header(struct plans *plans, uint64_t serial);
/* False if memory ran out. */
bool plans_add_header(struct plans *plans, struct bundle_header *header, uint64_t serial);
