/* The caches of parsed expressions and of their plans. */
#include "server/plan/plans.h"

#include "kernels/search.h"
#include "server/base/counters.h"

#include <string.h>

enum {
    CACHE_BYTES = 16 << 20,
    /* Plans that call functions are kept apart, so that a stream of small ones evicts no model. */
    FUNCTION_CACHE_BYTES = 256 << 20,
    COHORT_CACHE_STEPS = 8192,
    /* Rough weights, in bytes, of what the parser and the backend keep. */
    BYTES_FOR_EACH_CHARACTER = 64,
    BYTES_FOR_EACH_NUMBER = 48,
    BYTES_FOR_EACH_STEP = 2 * sizeof(struct step),
    BUNDLE_MARK = 1 << 25, /* in a key, unlike the first word of any other argument */
    MAX_KEY_WORDS = 3 + MAX_PROBED + MAX_ARGUMENTS * (1 + GPUOPS_MAX_RANK),
};

struct plans {
    struct backend *backend;
    struct cache programs, planned, function_plans, headers, cohorts;
    struct link in_progress; /* plannings that call functions */
    struct wait_queue planning_ended;
    uint64_t last_serial;
};

struct plans *plans_new(struct backend *backend) {
    struct plans *plans = calloc(1, sizeof *plans);
    if (plans) {
        plans->backend = backend;
        cache_init(&plans->programs, CACHE_BYTES);
        cache_init(&plans->planned, CACHE_BYTES);
        cache_init(&plans->function_plans, FUNCTION_CACHE_BYTES);
        cache_init(&plans->headers, 2 * (size_t)MAX_HEADER_WEIGHT);
        list_init(&plans->in_progress);
        cache_init(&plans->cohorts, COHORT_CACHE_STEPS);
    }
    return plans;
}

void plans_free(struct plans *plans) {
    if (plans) {
        cache_clear(&plans->cohorts);
        cache_clear(&plans->programs);
        cache_clear(&plans->planned);
        cache_clear(&plans->function_plans);
        cache_clear(&plans->headers);
        LIST_FOR_EACH (struct planning, planning, &plans->in_progress, in_progress)
            planning->ended = NULL;
    }
    free(plans);
}

struct wait_queue *plans_queue(struct plans *plans) {
    return &plans->planning_ended;
}

struct bundle_header *plans_find_header(struct plans *plans, uint64_t serial) {
    return cache_find(&plans->headers, &serial, sizeof serial);
}

bool plans_add_header(struct plans *plans, struct bundle_header *header, uint64_t serial) {
    /* Another job may have read it meanwhile. */
    struct bundle_header *known = plans_find_header(plans, serial);
    cached_drop(known);
    if (known)
        return true;
    header->bundle.serial = serial;
    return cache_add(&plans->headers, &header->cached, &header->bundle.serial, sizeof serial);
}

static struct cache *cache_for(struct plans *plans, const struct program *program) {
    return program->has_calls ? &plans->function_plans : &plans->planned;
}

struct cache *plans_cohorts(struct plans *plans) {
    return &plans->cohorts;
}

static void destroy_program(struct cached *cached) {
    expression_free(((struct program *)cached)->expression);
    free(cached);
}

bool plans_parse(struct plans *plans, const char *text, struct program **program,
                 struct error *error) {
    size_t length = strlen(text);
    if (length <= MAX_EXPRESSION_BYTES && (*program = cache_find(&plans->programs, text, length)))
        return true;
    struct expression *expression;
    size_t skipped =
        strncmp(text, EXPLAIN_PREFIX, strlen(EXPLAIN_PREFIX)) ? 0 : strlen(EXPLAIN_PREFIX);
    if (skipped)
        skipped += strspn(text + skipped, " ");
    if (!expression_parse(text + skipped, length - skipped, &expression, error))
        return false;
    struct program *made = malloc(sizeof *made + length + 1);
    if (!made) {
        expression_free(expression);
        return fail_no_memory(error);
    }
    made->cached = (struct cached){.references = 1,
                                   .weight = 4096 + length * BYTES_FOR_EACH_CHARACTER,
                                   .destroy = destroy_program};
    made->serial = ++plans->last_serial;
    made->free_variables = UINT64_MAX;
    made->searched_variables = expression_searched_variables(expression);
    made->expression = expression;
    made->has_calls = expression_has_calls(expression);
    made->explains = skipped;
    cache_add(&plans->programs, &made->cached, memcpy(made->text, text, length + 1), length);
    *program = made;
    return true;
}

/* Everything that the plan depends on, and no padding. Gives its size in bytes. */
static INLINE size_t make_key(const struct program *program, const struct plan_request *request,
                              uint64_t *key) {
    uint64_t *word = key;
    *word++ = program->serial;
    *word++ = request->free_variables;
    *word++ = request->probed_count << 16 | request->results_on_host;
    for (size_t i = 0; i < request->probed_count; i++)
        *word++ = (uint64_t)request->probed[i];
    for (size_t i = 0, count = expression_variable_count(program->expression); i < count; i++) {
        const struct argument *argument = &request->arguments[i];
        bool is_free = request->free_variables >> i & 1;
        if (argument->kind != ARGUMENT_ARRAY) {
            *word++ = argument->kind;
            if (!is_free)
                *word++ = argument->kind == ARGUMENT_TRUTH ? argument->truth : argument->natural;
            continue;
        }
        if (argument->bundle) {
            *word++ = BUNDLE_MARK;
            *word++ = argument->bundle->serial;
            continue;
        }
        *word++ = (uint64_t)argument->overlaps << 48 | (uint64_t)argument->coincides << 32 |
                  (uint64_t)argument->on_host << 24 | argument->type.dtype << 16 |
                  argument->type.rank << 8 | argument->is_text << 7 | argument->part << 4;
        if (argument->part == PART_COLLECTION)
            *word++ = (uint64_t)argument->live_rows;
        for (uint32_t axis = is_free; axis < argument->type.rank; axis++)
            *word++ = (uint64_t)argument->type.shape[axis];
    }
    return (size_t)(word - key) * sizeof *key;
}

static void destroy_plan(struct cached *cached) {
    struct cached_plan *planned = (struct cached_plan *)cached;
    executable_free(planned->executable);
    plan_free(planned->plan);
    free(planned);
}

static INLINE struct cached_plan *look_up(struct plans *plans, const struct program *program,
                                          const struct plan_request *request) {
    uint64_t key[MAX_KEY_WORDS];
    return cache_find(cache_for(plans, program), key, make_key(program, request, key));
}

/* Takes the planning's outcome, and gives a reference or null. */
static struct cached_plan *add_plan(struct plans *plans, const struct program *program,
                                    struct planning *planning) {
    uint64_t key[MAX_KEY_WORDS];
    size_t key_size = make_key(program, &planning->request, key);
    /* Another job may have made the same plan meanwhile. */
    struct cached_plan *made = cache_find(cache_for(plans, program), key, key_size);
    if (made || !(made = malloc(sizeof *made + key_size)))
        return made;
    struct plan *plan = planning->plan;
    *made = (struct cached_plan){.cached = {.references = 1,
                                            .weight = sizeof *plan +
                                                      plan->step_count * BYTES_FOR_EACH_STEP +
                                                      plan->number_count * BYTES_FOR_EACH_NUMBER,
                                            .destroy = destroy_plan},
                                 .plan = plan,
                                 .executable = planning->executable};
    planning->plan = NULL;
    planning->executable = NULL;
    cache_add(cache_for(plans, program), &made->cached, memcpy(made->key, key, key_size), key_size);
    return made;
}

static bool bind_numbers(const struct program *program, const struct plan_request *request,
                         const struct plan *plan, uint64_t *buffers) {
    return plan_bind_numbers(plan, request->arguments,
                             expression_variable_count(program->expression), buffers);
}

/* Those that a plan may leave open: see struct plan_request. */
static uint64_t choose_free_variables(const struct program *program,
                                      const struct argument *arguments) {
    uint64_t chosen = 0;
    for (size_t i = 0, count = expression_variable_count(program->expression); i < count; i++) {
        const struct argument *argument = &arguments[i];
        if (argument->part == PART_COLLECTION || argument->part == PART_COLUMN || argument->is_text)
            continue;
        if (argument->kind != ARGUMENT_ARRAY ||
            (program->searched_variables >> i & 1 && !argument->on_host && argument->type.rank &&
             argument->type.shape[0] > 1 && argument->type.shape[0] <= SEARCH_MAX_ROWS))
            chosen |= 1ULL << i;
    }
    return chosen & program->free_variables;
}

static bool take_outcome(struct plans *plans, struct program *program, struct planning *planning,
                         uint64_t *buffers, struct cached_plan **planned, struct error *error) {
    program->free_variables &= ~planning->specialised;
    if (planning->error.status)
        *error = planning->error;
    else if (!(*planned = add_plan(plans, program, planning)))
        (void)fail_no_memory(error);
    else
        bind_numbers(program, &planning->request, (*planned)->plan, buffers);
    task_release(&planning->task);
    return *planned;
}

static unsigned hash_key(const struct program *program, const struct plan_request *request) {
    uint64_t key[MAX_KEY_WORDS];
    return hash_bytes(key, make_key(program, request, key));
}

/* A model's first callers would otherwise each plan it. A wrong match only makes a job wait. */
static bool is_in_progress(struct plans *plans, unsigned key_hash) {
    LIST_FOR_EACH (struct planning, planning, &plans->in_progress, in_progress)
        if (planning->key_hash == key_hash)
            return true;
    return false;
}

static OUT_OF_LINE bool start_planning(struct plans *plans, struct program *program,
                                       const struct plan_request *request, uint64_t *buffers,
                                       struct planning **pending, struct cached_plan **planned,
                                       struct error *error) {
    unsigned key_hash = program->has_calls ? hash_key(program, request) : 0;
    if (program->has_calls && is_in_progress(plans, key_hash))
        return false;
    counters.plan_cache_misses++;
    struct planning *planning =
        planning_start(plans->backend, &program->cached, program->expression, request);
    if (!planning)
        return fail_no_memory(error);
    if (!planning->task.is_pending)
        return take_outcome(plans, program, planning, buffers, planned, error);
    if (program->has_calls) {
        planning->key_hash = key_hash;
        planning->ended = &plans->planning_ended;
        list_append(&plans->in_progress, &planning->in_progress);
    }
    *pending = planning;
    return false;
}

INLINE bool plans_find(struct plans *plans, struct program *program, struct plan_request *request,
                       uint64_t *buffers, struct planning **pending, struct cached_plan **planned,
                       struct error *error) {
    struct planning *planning = *pending;
    *pending = NULL;
    *planned = NULL;
    if (planning)
        return take_outcome(plans, program, planning, buffers, planned, error);
    uint64_t free_variables = choose_free_variables(program, request->arguments);
    request->free_variables = free_variables;
    struct cached_plan *found = look_up(plans, program, request);
    bool may_be_free = !found && free_variables;
    if (found && !bind_numbers(program, request, found->plan, buffers)) {
        cached_drop(found);
        found = NULL;
    }
    /* A rare value, such as 300 compared with a u8, has a plan of its own. */
    request->free_variables = 0;
    if (!found && free_variables)
        found = look_up(plans, program, request);
    if (found) {
        counters.plan_cache_hits++;
        *planned = found;
        return true;
    }
    request->free_variables = may_be_free ? free_variables : 0;
    return start_planning(plans, program, request, buffers, pending, planned, error);
}
