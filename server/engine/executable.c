/* Preparing steps for the backend. */
#include "server/engine/executable.h"

#include "kernels/search.h"
#include "proto/util.h"

/* A search is not prepared. Its scratch is a state for each query of a batch. */
static bool add_search(struct executable *executable, const struct search_step *step,
                       struct error *error) {
    if (step->row_count > SEARCH_MAX_ROWS || step->k > SEARCH_MAX_K)
        return fail(error, GPUOPS_LIMIT, "a search takes at most %lld rows and a k of %d",
                    SEARCH_MAX_ROWS, SEARCH_MAX_K);
    struct search_rows rows = search_rows_of(step, NULL, 1);
    uint64_t bytes = (uint64_t)MIN(step->query_count, SEARCH_BATCH) *
                     executable->backend->ops->search->state_bytes(&rows, (uint32_t)step->k);
    executable->scratch_bytes = MAX(executable->scratch_bytes, bytes);
    executable->reports = true;
    return true;
}

static void prepare_groups(struct executable *executable) {
    struct backend *backend = executable->backend;
    for (uint32_t first = 0, count; first < executable->count; first += MAX(count, 1)) {
        const struct step *steps = executable->steps + first;
        /* A batch's plan may have other steps between those of a group. */
        for (count = 0; count < MIN(steps->group_rest, executable->count - first); count++)
            if (steps[count].group_rest != steps->group_rest - count)
                break;
        if (!count || count < steps->group_rest)
            continue;
        struct prepared *const *members = executable->prepared + first;
        backend->ops->prepare_group(backend, members);
        const struct prepared *group = members[0]->group;
        executable->fusable |= group && group->fusable;
    }
}

bool executable_new(struct backend *backend, const struct step *steps, size_t count,
                    struct executable **executable, struct error *error) {
    struct executable *made = calloc(1, sizeof *made + count * sizeof made->prepared[0]);
    if (!made)
        return fail_no_memory(error);
    made->backend = backend;
    made->steps = steps;
    made->count = (uint32_t)count;
    while (made->first_search < count && steps[made->first_search].kind != STEP_SEARCH)
        made->first_search++;
    for (size_t i = 0; i < count; i++) {
        if (steps[i].kind == STEP_SEARCH
                ? !add_search(made, &steps[i].search, error)
                : !backend->ops->prepare(backend, &steps[i], &made->prepared[i], error)) {
            made->prepared[i] = NULL;
            executable_free(made);
            return false;
        }
        const struct prepared *prepared = made->prepared[i];
        if (!prepared)
            continue;
        made->fusable |= prepared->fusable;
        made->reports |= step_has_trait(&steps[i], STEP_CAN_FAIL);
        made->scratch_bytes = MAX(made->scratch_bytes, prepared->scratch_bytes);
        made->estimate_ns += prepared->estimate_ns;
    }
    if (backend->ops->prepare_group)
        prepare_groups(made);
    *executable = made;
    return true;
}

void executable_try_express(struct executable *executable, struct temporary_buffer temporaries) {
    struct backend *backend = executable->backend;
    executable->express_obstacle = executable->count ? NULL : "it has no steps";
    for (size_t i = 0; i < executable->count; i++)
        if (!executable->prepared[i])
            executable->express_obstacle = "it has a search";
    if (!executable->express_obstacle)
        executable->express =
            backend->ops->express_prepare(backend, executable->prepared, executable->count,
                                          temporaries, &executable->express_obstacle);
}

void executable_free(struct executable *executable) {
    if (executable)
        free(executable->express);
    for (size_t i = 0; executable && i < executable->count; i++)
        if (executable->prepared[i])
            executable->backend->ops->forget(executable->backend, executable->prepared[i]);
    free(executable);
}
