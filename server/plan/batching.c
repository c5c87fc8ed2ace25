/* Finds what differs between jobs, lays that out in an arena, and applies the rules. */
#include "server/plan/batching.h"

#include "proto/util.h"
#include "server/plan/batch_rules.h"

#include <string.h>

enum {
    ARENA_ALIGNMENT = 256,
    /* Steps that run once for each job may lengthen a plan this much. */
    MAX_GROWTH = 2,
    MAX_EXTRA_STEPS = 4 * MAX_BATCH_JOBS,
};

/* A variable, a result or a temporary. */
struct storage {
    uint64_t bytes, alignment; /* 0 alignment: no step uses it */
    bool differs;              /* between jobs */
    bool is_read_later;        /* by a step after the batch's */
    uint64_t offset;           /* in the arena */
};

struct batcher {
    const struct batch_request *request;
    const struct plan *plan;
    struct storage *storages; /* numbered as buffers, with every temporary in place of the last */
    struct batch_plan *made;
    size_t step_capacity;
    uint64_t spare_offset;
};

static unsigned free_constant_count(const struct elements *elements) {
    unsigned count = 0;
    for (unsigned i = 0; elements && i < elements->formula.constant_count; i++)
        count += elements->constant_buffers[i] != 0;
    return count;
}

bool batching_takes_numbers(const struct plan *plan) {
    for (struct step *step = plan->steps;
         step < plan->steps + plan->step_count && step->kind != STEP_SEARCH; step++) {
        const struct elements *elements = batch_elements(step);
        if (!batch_knows(step) ||
            (elements &&
             elements->formula.input_count + free_constant_count(elements) > FORMULA_MAX_INPUTS))
            return false;
    }
    return true;
}

static uint64_t job_stride(const struct storage *storage) {
    return storage->differs ? round_up(storage->bytes, storage->alignment) : 0;
}

/* Temporaries share memory, so an operand is in the latest one that has begun at its place. */
static struct storage *storage_of(const struct batcher *self, size_t step,
                                  const struct operand *operand, int64_t *offset) {
    *offset = operand->offset;
    if (operand->buffer != self->made->arena_buffer)
        return &self->storages[operand->buffer];
    const struct temporary_place *place = self->plan->temporaries + self->plan->temporary_count - 1;
    while (place->first_step > step || (uint64_t)operand->offset - place->offset >= place->bytes)
        place--;
    *offset -= (int64_t)place->offset;
    return &self->storages[operand->buffer + (place - self->plan->temporaries)];
}

/* A step differs between jobs if any of its operands or constants does, and then so do its outputs.
 * True if that marked a storage. */
static bool propagate_differences(const struct batcher *self, size_t index) {
    struct step *step = &self->plan->steps[index];
    struct step_operands operands = step_operands(step);
    struct storage *storages[STEP_MAX_OPERANDS];
    bool differs = !self->request->shares_numbers && free_constant_count(batch_elements(step));
    for (unsigned i = 0; i < operands.count; i++) {
        int64_t offset;
        struct storage *it = storages[i] =
            storage_of(self, index, operands.all[i].operand, &offset);
        it->alignment = MAX(it->alignment, dtype_size(operands.all[i].operand->dtype));
        differs |= it->differs;
    }
    bool marked = false;
    for (unsigned i = 0; differs && i < operands.count; i++)
        if (operands.all[i].traits & IS_OUTPUT && !storages[i]->differs)
            marked = storages[i]->differs = true;
    return marked;
}

static void describe_storages(const struct batcher *self) {
    const struct plan *plan = self->plan;
    struct storage *next = self->storages;
    for (size_t i = 0; i < self->request->variable_count; i++, next++)
        next->differs = (next->bytes = self->request->own_bytes[i]);
    for (size_t i = 0; i < plan->result_count; i++)
        next++->bytes = array_type_bytes(&plan->results[i]);
    for (size_t i = 0; i < plan->temporary_count; i++)
        next++->bytes = plan->temporaries[i].bytes;
    /* More than once, since an earlier step may write a part of the same storage. */
    for (bool marked = true; marked;) {
        marked = false;
        for (size_t step = 0; step < self->made->job_step_count; step++)
            marked |= propagate_differences(self, step);
    }
}

/* False if a later step writes the rest of what the batch begins, since scattering that would give
 * a job the arena's old bytes. */
static bool find_later_uses(const struct batcher *self) {
    for (size_t step = self->made->job_step_count; step < self->plan->step_count; step++) {
        struct step_operands operands = step_operands(&self->plan->steps[step]);
        for (unsigned i = 0; i < operands.count; i++) {
            int64_t offset;
            struct storage *it = storage_of(self, step, operands.all[i].operand, &offset);
            if (it->alignment && operands.all[i].traits & IS_OUTPUT)
                return false;
            it->is_read_later = it->alignment;
        }
    }
    return true;
}

static uint64_t reserve(struct batch_plan *made, uint64_t bytes) {
    uint64_t offset = made->arena_bytes;
    made->arena_bytes += round_up(bytes, ARENA_ALIGNMENT);
    return offset;
}

/* The temporaries keep their layout, scaled by the number of jobs. */
static void lay_out(struct batcher *self) {
    struct batch_plan *made = self->made;
    reserve(made, self->plan->temporary_bytes * made->size);
    for (uint32_t buffer = 0; buffer < made->arena_buffer; buffer++) {
        struct storage *it = &self->storages[buffer];
        if (!it->bytes || !it->alignment)
            continue;
        it->offset = reserve(made, MAX(job_stride(it) * made->size, it->bytes));
        made->arrays[made->input_count + made->output_count] =
            (struct batch_array){buffer, 0, it->bytes, it->offset, job_stride(it)};
        ++*(buffer < self->request->variable_count ? &made->input_count : &made->output_count);
    }
    for (size_t i = 0; i < self->plan->temporary_count; i++) {
        struct storage *it = &self->storages[made->arena_buffer + i];
        uint64_t start = self->plan->temporaries[i].offset;
        it->offset = start * made->size;
        if (it->is_read_later)
            made->arrays[made->input_count + made->output_count++] = (struct batch_array){
                made->arena_buffer, start, it->bytes, it->offset, job_stride(it)};
    }
}

static uint32_t number_place(struct batch_plan *made, struct batch_number number) {
    uint32_t place = 0;
    while (place < made->number_count && memcmp(&made->numbers[place], &number, sizeof number) != 0)
        place++;
    made->numbers[place] = number;
    made->number_count += place == made->number_count;
    return place;
}

/* Turns the constants that follow from a job's numbers into inputs of one element. */
static void load_numbers(struct batch_plan *made, struct elements *elements) {
    struct formula *formula = &elements->formula;
    for (struct instruction *op = formula->code; op < formula->code + formula->length; op++) {
        if (op->opcode != OP_CONSTANT || !elements->constant_buffers[op->a])
            continue;
        uint32_t place =
            number_place(made, (struct batch_number){elements->constant_buffers[op->a], op->dtype});
        elements->constant_buffers[op->a] = 0;
        op->opcode = OP_INPUT;
        op->a = formula->input_count++;
        elements->inputs[op->a] = (struct strided){
            .at = {made->arena_buffer, op->dtype,
                   (int64_t)(made->numbers_in_arena + place * sizeof(uint64_t)), false}};
    }
}

static bool lay_out_numbers(struct batcher *self) {
    struct batch_plan *made = self->made;
    size_t most = 1;
    for (size_t i = 0; i < self->made->job_step_count; i++)
        most += free_constant_count(batch_elements(&self->plan->steps[i]));
    if (!(made->numbers = malloc(most * sizeof *made->numbers)))
        return false;
    for (size_t i = 0; !self->request->shares_numbers && i < self->made->job_step_count; i++) {
        const struct elements *elements = batch_elements(&self->plan->steps[i]);
        if (elements) {
            struct elements unused = *elements;
            load_numbers(made, &unused);
        }
    }
    made->numbers_in_arena = reserve(made, sizeof(uint64_t) * made->number_count * made->size);
    return true;
}

/* Sets up the step for the first job. False if it is the same for all. */
static bool relocate(const struct batcher *self, size_t index, struct batched_step *batched) {
    struct batch_plan *made = self->made;
    const struct step *original = &self->plan->steps[index];
    struct step *step = &batched->step;
    *step = *original;
    if (step->kind == STEP_REDUCE)
        step->reduce.ordered_as = &original->reduce;
    struct step_operands own = step_operands(step);
    if (batch_elements(step) && !self->request->shares_numbers)
        load_numbers(made, batch_elements(step));
    batched->operands = step_operands(step);
    batched->helper_count = 0;
    batched->spare = (struct operand){made->arena_buffer, .offset = (int64_t)self->spare_offset};
    bool differs = false;
    for (unsigned i = 0, next_own = 0; i < batched->operands.count; i++) {
        struct operand *operand = batched->operands.all[i].operand;
        batched->job_strides[i] = (int64_t)sizeof(uint64_t) * made->number_count;
        if (operand != own.all[next_own].operand)
            continue;
        next_own++;
        int64_t offset;
        const struct storage *storage = storage_of(self, index, operand, &offset);
        batched->job_strides[i] = (int64_t)job_stride(storage);
        differs |= storage->differs;
        if (storage->bytes)
            *operand = (struct operand){made->arena_buffer, operand->dtype,
                                        (int64_t)storage->offset + offset, false};
    }
    return differs;
}

static bool add_step(struct batcher *self, const struct step *step) {
    struct batch_plan *made = self->made;
    if (made->step_count == self->made->job_step_count * MAX_GROWTH + MAX_EXTRA_STEPS)
        return false;
    if (made->step_count == self->step_capacity) {
        self->step_capacity += self->made->job_step_count / 4 + 4;
        struct step *steps = realloc(made->steps, self->step_capacity * sizeof *steps);
        if (!steps)
            return false;
        made->steps = steps;
    }
    made->steps[made->step_count++] = *step;
    return true;
}

static bool add_batched(struct batcher *self, size_t index, struct batched_step *batched) {
    struct batch_plan *made = self->made;
    if (!relocate(self, index, batched) || made->size == 1)
        return add_step(self, &batched->step);
    if (batch_apply_rule(batched)) {
        made->arena_bytes = MAX(made->arena_bytes, (uint64_t)batched->spare.offset);
        for (unsigned i = 0; i < batched->helper_count; i++)
            if (!add_step(self, &batched->helpers[i]))
                return false;
        return add_step(self, &batched->step);
    }
    relocate(self, index, batched);
    batched->step.group_rest = 0;
    for (uint32_t job = 0; job < made->size; job++) {
        if (!add_step(self, &batched->step))
            return false;
        for (unsigned i = 0; i < batched->operands.count; i++)
            batched->operands.all[i].operand->offset += batched->job_strides[i];
    }
    return true;
}

/* The step that gathers the jobs' inputs, or scatters their results. Its entries take the next
 * place in the list, and the jobs' numbers follow all entries. */
static bool add_copies(struct batcher *self, bool gathers) {
    struct batch_plan *made = self->made;
    const struct batch_array *arrays = made->arrays + (gathers ? 0 : made->input_count);
    uint32_t count = gathers ? made->input_count : made->output_count;
    uint64_t number_bytes = gathers ? sizeof(uint64_t) * made->number_count * made->size : 0;
    struct copy_list_step copies = {
        .list = {made->list_buffer, GPUOPS_U8, (int64_t)made->numbers_in_list, true},
        .count = (int64_t)count * made->size + gathers,
        .most_bytes = MAX(number_bytes, 1),
        .total_bytes = number_bytes};
    for (uint32_t i = 0; i < count; i++) {
        copies.most_bytes = MAX(copies.most_bytes, arrays[i].bytes);
        copies.total_bytes += arrays[i].bytes * made->size;
    }
    made->numbers_in_list += (uint64_t)copies.count * sizeof(struct copy_entry);
    return copies.count &&
           add_step(self, &(struct step){.kind = STEP_COPY_LIST, .copy_list = copies});
}

static bool make(struct batcher *self, struct batched_step *batched) {
    struct batch_plan *made = self->made;
    describe_storages(self);
    if (!find_later_uses(self))
        return false;
    lay_out(self);
    if (!lay_out_numbers(self) || !add_copies(self, true))
        return false;
    self->spare_offset = made->arena_bytes;
    batched->jobs = made->size;
    for (size_t step = 0; step < self->made->job_step_count; step++)
        if (!add_batched(self, step, batched))
            return false;
    return add_copies(self, false) &&
           made->numbers_in_list + sizeof(uint64_t) * made->number_count * made->size <=
               BATCH_LIST_BYTES;
}

struct batch_plan *batch_plan_make(const struct batch_request *request) {
    const struct plan *plan = request->plan;
    uint32_t array_count = (uint32_t)(request->variable_count + plan->result_count);
    struct batch_plan *made = malloc(sizeof *made);
    if (!made)
        return NULL;
    /* The results are in the arena now, which leaves their buffers free. */
    *made = (struct batch_plan){
        .size = request->size,
        .job_step_count = request->step_count,
        .list_buffer = (uint32_t)request->variable_count,
        .arena_buffer = array_count,
        .arrays = malloc((array_count + plan->temporary_count) * sizeof *made->arrays),
        .numbers_in_list = sizeof(struct step_report)};
    struct batcher self = {.request = request,
                           .plan = plan,
                           .storages =
                               calloc(array_count + plan->temporary_count, sizeof(struct storage)),
                           .made = made};
    struct batched_step *batched = malloc(sizeof *batched);
    bool is_made = made->arrays && self.storages && batched && make(&self, batched);
    free(batched);
    free(self.storages);
    if (is_made)
        return made;
    batch_plan_free(made);
    return NULL;
}
