/* Makes the plan from the graph's steps: drops those that no result needs, lets steps write
 * straight into the results where that is safe, and makes temporaries of all other storage. */
#include "proto/util.h"
#include "server/plan/language/graph.h"
#include "server/plan/language/temporaries.h"

#include <string.h>

struct usage {
    bool is_needed, is_read, is_written, is_result, has_offset, needs_device;
    uint32_t first_write, last_read; /* steps */
    uint32_t result;
    struct temporary temporary;
};

struct placement {
    struct graph *graph;
    struct usage *usage; /* for each storage */
    size_t result_count;
    uint16_t results_on_host;
    bool is_probe;
};

/* A storage that holds exactly this array, and is no variable. */
static uint32_t own_storage(struct graph *graph, const struct lazy *result) {
    const struct node *load = lazy_store(graph, result, ANY_MEMORY)->node;
    if (load->source >= graph->variable_count &&
        graph->storages[load->source].bytes == array_type_bytes(&result->type))
        return (uint32_t)load->source;
    const struct lazy *copy = lazy_output(graph, result->type);
    lazy_write(graph, result, copy);
    return (uint32_t)copy->node->source;
}

static bool keep_step(struct usage *usage, struct step *step) {
    struct step_operands operands = step_operands(step);
    bool is_needed = false;
    /* Backwards, so that the outputs come first. */
    for (unsigned i = operands.count; i--;) {
        struct operand_use use = operands.all[i];
        if (!(use.traits & IS_OUTPUT))
            usage[use.operand->buffer].is_needed |= is_needed;
        else if (usage[use.operand->buffer].is_needed)
            is_needed = true;
        else if (use.traits & DROPPABLE)
            *use.operand = (struct operand){0};
    }
    return is_needed;
}

static void drop_unneeded_steps(const struct placement *placement) {
    struct graph *graph = placement->graph;
    size_t first = graph->step_count;
    for (size_t i = graph->step_count; i--;)
        if (keep_step(placement->usage, graph->steps[i]))
            graph->steps[--first] = graph->steps[i];
    graph->step_count -= first;
    for (size_t i = 0; i < graph->step_count; i++)
        graph->steps[i] = graph->steps[first + i];
}

static void note_uses(const struct placement *placement, uint32_t step) {
    struct step_operands operands = step_operands(placement->graph->steps[step]);
    for (unsigned i = 0; i < operands.count; i++) {
        struct usage *usage = &placement->usage[operands.all[i].operand->buffer];
        usage->temporary.last_step = step;
        usage->needs_device |= (operands.all[i].traits & ON_DEVICE) != 0;
        if (!(operands.all[i].traits & IS_OUTPUT)) {
            usage->is_read = true;
            usage->last_read = step;
        } else if (!usage->is_written) {
            usage->is_written = true;
            usage->first_write = step;
        }
    }
}

/* Whether the step reads each element of the variable just where it writes one. */
static bool works_in_place(const struct step *step, uint32_t variable) {
    if (step->kind != STEP_MAP)
        return false;
    const struct strided *output = &step->map.output;
    for (unsigned i = 0; i < step->map.elements.formula.input_count; i++) {
        const struct strided *input = &step->map.elements.inputs[i];
        if (input->at.buffer == variable &&
            (input->at.dtype != output->at.dtype || input->at.offset != output->at.offset ||
             memcmp(input->stride, output->stride, sizeof input->stride) != 0))
            return false;
    }
    return true;
}

static bool may_write_result(const struct placement *placement, const struct usage *usage,
                             uint32_t result) {
    const struct graph *graph = placement->graph;
    const struct step *writer = graph->steps[usage->first_write];
    bool needs_device = usage->is_read || usage->needs_device;
    if (usage->is_result || (needs_device && placement->results_on_host >> result & 1))
        return false;
    for (uint32_t variable = 0; !placement->is_probe && variable < graph->variable_count;
         variable++) {
        const struct argument *argument = &graph->request->arguments[variable];
        const struct usage *input = &placement->usage[variable];
        if (!input->is_read || !(argument->overlaps >> result & 1) ||
            input->last_read < usage->first_write)
            continue;
        if (input->last_read > usage->first_write || !(argument->coincides >> result & 1) ||
            !works_in_place(writer, variable))
            return false;
    }
    return true;
}

/* A result that steps cannot write is copied at the end, when every input has been read. */
static void deliver(const struct placement *placement, uint32_t storage, uint32_t result,
                    gpuops_dtype dtype) {
    struct graph *graph = placement->graph;
    if (!may_write_result(placement, &placement->usage[storage], result)) {
        uint64_t bytes = graph->storages[storage].bytes;
        uint32_t copy = storage_new(graph, bytes);
        step_add(graph, STEP_COPY)->copy = (struct copy_step){
            {.buffer = storage, .dtype = dtype}, {.buffer = copy, .dtype = dtype}, bytes};
        note_uses(placement, (uint32_t)graph->step_count - 1);
        storage = copy;
    }
    placement->usage[storage].is_result = true;
    placement->usage[storage].result = result;
}

/* A group's steps may run as one, so all that they touch is live until its end. */
static void form_groups(const struct placement *placement) {
    struct graph *graph = placement->graph;
    uint64_t *overwritten =
        workspace_alloc(&graph->space, graph->storage_count * sizeof *overwritten);
    for (uint32_t storage = 0; !placement->is_probe && storage < graph->storage_count; storage++) {
        const struct usage *usage = &placement->usage[storage];
        for (uint32_t i = 0; usage->is_result && i < graph->variable_count; i++)
            overwritten[storage] |=
                (uint64_t)(graph->request->arguments[i].overlaps >> usage->result & 1) << i;
    }
    mark_groups(graph, overwritten);
    for (uint32_t at = 0; at < graph->step_count; at++) {
        struct step *step = graph->steps[at];
        if (!step->group_rest)
            continue;
        uint32_t last = at + step->group_rest - 1;
        struct step_operands operands = step_operands(step);
        for (unsigned i = 0; i < operands.count; i++) {
            struct usage *usage = &placement->usage[operands.all[i].operand->buffer];
            usage->temporary.last_step = MAX(usage->temporary.last_step, last);
            if (operands.all[i].traits & IS_OUTPUT)
                step->output_is_local = !usage->is_result && usage->last_read <= last;
        }
    }
}

/* Turns storage numbers into buffer numbers, and lists the temporaries. */
static void assign_buffers(const struct placement *placement, struct plan *plan) {
    struct graph *graph = placement->graph;
    struct temporaries temporaries = {0};
    for (uint32_t step = 0; step < graph->step_count; step++) {
        struct step_operands operands = step_operands(graph->steps[step]);
        for (unsigned i = 0; i < operands.count; i++) {
            struct operand *operand = operands.all[i].operand;
            struct usage *usage = &placement->usage[operand->buffer];
            if (operand->buffer < graph->variable_count)
                continue;
            if (usage->is_result) {
                operand->buffer = graph->variable_count + usage->result;
                operand->on_host = placement->results_on_host >> usage->result & 1;
                continue;
            }
            if (!usage->has_offset) {
                usage->temporary.bytes = graph->storages[operand->buffer].bytes;
                temporaries_place(&temporaries, &usage->temporary, step);
                usage->has_offset = true;
                plan->temporaries[plan->temporary_count++] =
                    (struct temporary_place){usage->temporary.offset, usage->temporary.bytes, step};
            }
            operand->buffer = graph->variable_count + (uint32_t)placement->result_count;
            operand->offset += (int64_t)usage->temporary.offset;
        }
    }
    plan->temporary_bytes = temporaries.bytes;
}

struct plan *place_results(struct graph *graph, const struct lazy *const *results, size_t count,
                           bool is_probe) {
    uint32_t storages[MAX_RESULTS] = {0};
    for (size_t i = 0; i < count; i++)
        if (lazy_count(results[i]))
            storages[i] = own_storage(graph, results[i]);
    struct placement placement = {
        .graph = graph,
        .usage =
            workspace_alloc(&graph->space, (graph->storage_count + count) * sizeof(struct usage)),
        .result_count = count,
        .results_on_host = is_probe ? UINT16_MAX : graph->request->results_on_host,
        .is_probe = is_probe};
    for (size_t i = 0; i < count; i++)
        if (lazy_count(results[i]))
            placement.usage[storages[i]].is_needed = true;
    drop_unneeded_steps(&placement);
    for (uint32_t step = 0; step < graph->step_count; step++)
        note_uses(&placement, step);
    for (uint32_t i = 0; i < count; i++)
        if (lazy_count(results[i]))
            deliver(&placement, storages[i], i, results[i]->type.dtype);
    form_groups(&placement);

    /* The numbers come first, since every run reads them and the plan, and few read the steps. */
    size_t numbers_at = round_up(sizeof(struct plan), _Alignof(struct number));
    size_t number_bytes = graph->numbers.count * sizeof(struct number);
    size_t step_bytes = graph->step_count * sizeof(struct step);
    struct plan *plan = malloc(numbers_at + number_bytes + step_bytes +
                               graph->storage_count * sizeof(struct temporary_place));
    if (!plan)
        workspace_fail(&graph->space, GPUOPS_NO_MEMORY, "out of host memory");
    char *numbers = memcpy((char *)plan + numbers_at, graph->numbers.all, number_bytes);
    *plan = (struct plan){.steps = (struct step *)(numbers + number_bytes),
                          .specialised = graph->numbers.specialised,
                          .numbers = (struct number *)numbers,
                          .number_count = graph->numbers.count,
                          .step_count = graph->step_count,
                          .is_probe = is_probe,
                          .result_count = count,
                          .temporaries =
                              (struct temporary_place *)(numbers + number_bytes + step_bytes)};
    assign_buffers(&placement, plan);
    for (size_t i = 0; i < count; i++)
        plan->results[i] = results[i]->type;
    for (size_t i = 0; i < graph->step_count; i++)
        plan->steps[i] = *graph->steps[i];
    return plan;
}

void plan_free(struct plan *plan) {
    free(plan);
}
