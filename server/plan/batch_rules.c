/* Each rule adds the batch's axis to its step, and keeps the order of every job's operations. */
#include "server/plan/batch_rules.h"

#include "proto/util.h"

#include <string.h>

enum {
    SPARE_ALIGNMENT = 256
};

/* In elements. */
static int64_t job_stride(const struct batched_step *batched, const struct operand *operand) {
    for (unsigned i = 0; i < batched->operands.count; i++)
        if (batched->operands.all[i].operand == operand)
            return batched->job_strides[i] / (int64_t)dtype_size(operand->dtype);
    return 0;
}

/* Whether each job's `count` elements follow the last job's, or the operand is absent. */
static bool is_dense(const struct batched_step *batched, const struct operand *operand,
                     int64_t count) {
    return !operand->dtype || job_stride(batched, operand) == count;
}

/* A map of one instruction, which writes new spare memory in C order. */
static struct map_step *add_helper(struct batched_step *batched, uint8_t opcode, gpuops_dtype dtype,
                                   uint32_t rank, const int64_t *shape) {
    struct step *step = &batched->helpers[batched->helper_count++];
    *step = (struct step){.kind = STEP_MAP, .map.output.at = batched->spare};
    struct map_step *map = &step->map;
    map->output.at.dtype = dtype;
    map->elements.rank = rank;
    map->elements.formula = (struct formula){.length = 1,
                                             .input_count = opcode == OP_INPUT,
                                             .result_dtype = dtype,
                                             .code = {{.opcode = opcode, .dtype = dtype}}};
    int64_t count = 1;
    for (uint32_t axis = rank; axis--; count *= shape[axis]) {
        map->elements.shape[axis] = shape[axis];
        map->output.stride[axis] = count;
    }
    batched->spare.offset += (int64_t)round_up(count * dtype_size(dtype), SPARE_ALIGNMENT);
    return map;
}

static void insert_first(int64_t *list, uint32_t length, int64_t value) {
    memmove(list + 1, list, length * sizeof *list);
    list[0] = value;
}

/* Joins the jobs to the first axis if `may_merge` and the strides allow that, and otherwise puts an
 * axis before it. `output` may be null. */
static bool add_axis(const struct batched_step *batched, struct elements *elements,
                     struct strided *output, bool may_merge) {
    struct strided *all[FORMULA_MAX_INPUTS + 1] = {output};
    unsigned count = output != NULL;
    for (unsigned i = 0; i < elements->formula.input_count; i++)
        all[count++] = &elements->inputs[i];
    for (unsigned i = 0; i < count; i++)
        may_merge &= job_stride(batched, &all[i]->at) == all[i]->stride[0] * elements->shape[0];
    if (may_merge) {
        elements->shape[0] *= batched->jobs;
        return true;
    }
    if (elements->rank == GPUOPS_MAX_RANK)
        return false;
    for (unsigned i = 0; i < count; i++)
        insert_first(all[i]->stride, elements->rank, job_stride(batched, &all[i]->at));
    insert_first(elements->shape, elements->rank++, batched->jobs);
    return true;
}

static bool batch_map(struct batched_step *batched) {
    struct map_step *map = &batched->step.map;
    struct formula *formula = &map->elements.formula;
    /* A position would count on through the jobs, so they read one job's positions from memory. */
    for (struct instruction *op = formula->code; op < formula->code + formula->length; op++) {
        if (op->opcode != OP_INDEX)
            continue;
        if (formula->input_count == FORMULA_MAX_INPUTS)
            return false;
        op->opcode = OP_INPUT;
        op->a = formula->input_count++;
        map->elements.inputs[op->a] =
            add_helper(batched, OP_INDEX, GPUOPS_I64, map->elements.rank, map->elements.shape)
                ->output;
    }
    return add_axis(batched, &map->elements, &map->output, map->elements.rank);
}

static bool batch_reduce(struct batched_step *batched) {
    struct reduce_step *reduce = &batched->step.reduce;
    uint32_t rank = reduce->elements.rank;
    int64_t kept = 1;
    for (uint32_t axis = 0; axis < reduce->kept_rank; axis++)
        kept *= reduce->elements.shape[axis];
    if (!is_dense(batched, &reduce->output, kept) ||
        !add_axis(batched, &reduce->elements, NULL, reduce->kept_rank))
        return false;
    reduce->kept_rank += reduce->elements.rank - rank;
    return true;
}

static bool batch_copy(struct batched_step *batched) {
    struct copy_step *copy = &batched->step.copy;
    for (unsigned i = 0; i < batched->operands.count; i++)
        if (batched->job_strides[i] != (int64_t)copy->size)
            return false;
    copy->size *= (uint64_t)batched->jobs;
    return true;
}

static bool batch_scan(struct batched_step *batched) {
    struct scan_step *scan = &batched->step.scan;
    int64_t count = scan->outer * scan->length * scan->inner;
    scan->outer *= batched->jobs;
    return is_dense(batched, &scan->input, count) && is_dense(batched, &scan->output, count) &&
           (scan->length <= SCAN_SHORT_LENGTH || scan->inner > 1 ||
            !dtype_is_float(scan->input.dtype));
}

static bool batch_order(struct batched_step *batched) {
    struct order_step *order = &batched->step.order;
    int64_t rows = order->rows, kept = batched->step.kind == STEP_TOPK ? order->k : order->length;
    order->rows *= batched->jobs;
    return is_dense(batched, &order->input, rows * order->length) &&
           is_dense(batched, &order->values, rows * kept) &&
           is_dense(batched, &order->indices, rows * kept);
}

static bool batch_softmax(struct batched_step *batched) {
    struct softmax_step *softmax = &batched->step.softmax;
    int64_t count = softmax->rows * softmax->length;
    softmax->rows *= batched->jobs;
    return is_dense(batched, &softmax->input, count) && is_dense(batched, &softmax->output, count);
}

/* Where both the table and the indices are a job's own, one job's index could reach another's. */
static bool batch_gather(struct batched_step *batched) {
    struct gather_step *gather = &batched->step.gather;
    if (!is_dense(batched, &gather->output, gather->outer * gather->count * gather->inner))
        return false;
    if (job_stride(batched, &gather->table)) {
        int64_t count = gather->outer * gather->length * gather->inner;
        gather->outer *= batched->jobs;
        return is_dense(batched, &gather->table, count) && !job_stride(batched, &gather->indices);
    }
    int64_t count = gather->count;
    gather->count *= batched->jobs;
    return gather->outer == 1 && is_dense(batched, &gather->indices, count);
}

/* Makes one batch of all the jobs' batches of matrices, by a copy if they are unevenly spaced. */
static void join_batches(struct batched_step *batched, struct matrix *matrix, int64_t rows,
                         int64_t columns) {
    int64_t stride = job_stride(batched, &matrix->at), batch = batched->step.matmul.batch;
    if (batch == 1)
        matrix->batch_stride = stride;
    if (stride == batch * matrix->batch_stride)
        return;
    int64_t lines = matrix->transposed ? columns : rows, length = rows * columns / lines;
    const int64_t all[] = {batched->jobs, batch, lines, length};
    const int64_t strides[] = {stride, matrix->batch_stride, matrix->lead, 1};
    struct strided source = {.at = matrix->at};
    int64_t shape[COUNT_OF(all)];
    uint32_t rank = 0;
    for (size_t axis = 0; axis < COUNT_OF(all); axis++)
        if (all[axis] > 1) {
            shape[rank] = all[axis];
            source.stride[rank++] = strides[axis];
        }
    struct map_step *copy = add_helper(batched, OP_INPUT, matrix->at.dtype, rank, shape);
    copy->elements.inputs[0] = source;
    *matrix = (struct matrix){copy->output.at, matrix->transposed, length, rows * columns};
}

static bool batch_matmul(struct batched_step *batched) {
    struct matmul_step *it = &batched->step.matmul;
    int64_t a_stride = job_stride(batched, &it->a.at), b_stride = job_stride(batched, &it->b.at);
    if (!is_dense(batched, &it->output, it->batch * it->m * it->n))
        return false;
    /* A shared matrix times each job's vector is the jobs' vectors times its transpose. */
    if (it->batch == 1 && !a_stride && it->n == 1 && (it->b.transposed || it->b.lead == 1) &&
        b_stride >= it->k) {
        struct matrix shared = {it->a.at, !it->a.transposed, it->a.lead, 0};
        it->a = (struct matrix){.at = it->b.at, .lead = b_stride};
        it->b = shared;
        it->n = it->m;
        it->m = batched->jobs;
        return true;
    }
    if (it->batch == 1 && !b_stride && !it->a.transposed &&
        (it->m == 1 ? a_stride >= it->k : a_stride == it->m * it->a.lead)) {
        it->a.lead = a_stride / it->m;
        it->m *= batched->jobs;
        return true;
    }
    join_batches(batched, &it->a, it->m, it->k);
    join_batches(batched, &it->b, it->k, it->n);
    it->batch *= batched->jobs;
    return true;
}

static bool batch_attention(struct batched_step *batched) {
    struct attention_step *it = &batched->step.attention;
    struct strided *all[] = {&it->queries, &it->keys, &it->values, &it->mask, &it->output};
    if (it->rank + 2 == GPUOPS_MAX_RANK)
        return false;
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        int64_t stride = job_stride(batched, &all[i]->at);
        if (all[i] != &it->mask && stride % ATTENTION_GRAIN)
            return false;
        insert_first(all[i]->stride, it->rank + 2, stride);
    }
    insert_first(it->shape, it->rank++, batched->jobs);
    return true;
}

static bool batch_isin(struct batched_step *batched) {
    struct set_step *isin = &batched->step.set;
    int64_t length = isin->length;
    isin->length *= batched->jobs;
    return !job_stride(batched, &isin->set.table) && is_dense(batched, &isin->input, length) &&
           is_dense(batched, &isin->output, length);
}

static bool batch_bisect(struct batched_step *batched) {
    struct bisect_step *bisect = &batched->step.bisect;
    int64_t count = bisect->count;
    bisect->count *= batched->jobs;
    return !job_stride(batched, &bisect->sorted) && is_dense(batched, &bisect->values, count) &&
           is_dense(batched, &bisect->output, count);
}

static bool one_for_each_job(struct batched_step *batched) {
    (void)batched;
    return false;
}

static bool (*const rules[STEP_KIND_COUNT])(struct batched_step *batched) = {
    [STEP_COPY] = batch_copy,           [STEP_MAP] = batch_map,
    [STEP_REDUCE] = batch_reduce,       [STEP_SCAN] = batch_scan,
    [STEP_SORT] = batch_order,          [STEP_TOPK] = batch_order,
    [STEP_SOFTMAX] = batch_softmax,     [STEP_GATHER] = batch_gather,
    [STEP_MATMUL] = batch_matmul,       [STEP_ATTENTION] = batch_attention,
    [STEP_ISIN] = batch_isin,           [STEP_BISECT] = batch_bisect,
    [STEP_MAKE_SET] = one_for_each_job, [STEP_SCATTER] = one_for_each_job,
    [STEP_NONZERO] = one_for_each_job,  [STEP_HISTOGRAM] = one_for_each_job,
};

struct elements *batch_elements(struct step *step) {
    return step->kind == STEP_MAP      ? &step->map.elements
           : step->kind == STEP_REDUCE ? &step->reduce.elements
                                       : NULL;
}

bool batch_knows(const struct step *step) {
    return rules[step->kind];
}

bool batch_apply_rule(struct batched_step *batched) {
    return batch_knows(&batched->step) && rules[batched->step.kind](batched);
}
