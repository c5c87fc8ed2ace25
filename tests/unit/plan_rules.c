/* Works out the bytes that each step touches, and types each formula. */
#include "tests/unit/plan_rules.h"

#include "kernels/operations.h"
#include "proto/util.h"

#include <string.h>

struct extent {
    uint32_t buffer;
    int64_t first, end;
};

struct audit {
    const struct plan *plan;
    const struct plan_request *request;
    size_t variable_count;
    const char *broken;
    struct extent reads[FORMULA_MAX_INPUTS];
    size_t read_count, operand_count;
    uint64_t written[MAX_RESULTS];
};

#define RULE(condition) ((void)((condition) || audit->broken || (audit->broken = #condition)))

/* `lowest` and `highest` count elements from the operand's first. */
static struct extent locate(struct audit *audit, const struct operand *operand, int64_t lowest,
                            int64_t highest) {
    size_t result = operand->buffer - audit->variable_count;
    uint64_t bytes = audit->plan->temporary_bytes;
    bool on_host = false;
    audit->operand_count++;
    if (operand->buffer < audit->variable_count) {
        const struct argument *argument = &audit->request->arguments[operand->buffer];
        bytes = argument->kind == ARGUMENT_ARRAY ? array_type_bytes(&argument->type) : 0;
        on_host = argument->on_host;
    } else if (result < audit->plan->result_count) {
        bytes = array_type_bytes(&audit->plan->results[result]);
        on_host = audit->plan->is_probe || audit->request->results_on_host >> result & 1;
    } else {
        RULE(result == audit->plan->result_count);
    }
    int64_t size = (int64_t)dtype_size(operand->dtype);
    struct extent extent = {operand->buffer, operand->offset + lowest * size,
                            operand->offset + (highest + 1) * size};
    RULE(size && operand->offset % size == 0);
    RULE(extent.first >= 0 && extent.first < extent.end && (uint64_t)extent.end <= bytes);
    RULE(operand->on_host == on_host);
    return extent;
}

static struct extent locate_strided(struct audit *audit, const struct strided *strided,
                                    const struct elements *elements) {
    int64_t lowest = 0, highest = 0;
    for (uint32_t axis = 0; axis < elements->rank; axis++)
        *(strided->stride[axis] < 0 ? &lowest : &highest) +=
            strided->stride[axis] * (elements->shape[axis] - 1);
    return locate(audit, &strided->at, lowest, highest);
}

static void reads(struct audit *audit, const struct operand *operand, int64_t count) {
    if (operand->dtype)
        audit->reads[audit->read_count++] = locate(audit, operand, 0, count - 1);
}

static void rereads(struct audit *audit, const struct operand *operand, int64_t count) {
    RULE(!operand->on_host);
    reads(audit, operand, count);
}

static void note_write(struct audit *audit, struct extent extent, uint64_t bytes) {
    size_t result = extent.buffer - audit->variable_count;
    RULE(extent.buffer >= audit->variable_count);
    for (size_t i = 0; i < audit->read_count; i++) {
        const struct extent *read = &audit->reads[i];
        RULE(read->buffer != extent.buffer || read->end <= extent.first ||
             extent.end <= read->first);
    }
    if (result < audit->plan->result_count)
        audit->written[result] += bytes;
}

static void writes(struct audit *audit, const struct operand *operand, int64_t count) {
    if (operand->dtype)
        note_write(audit, locate(audit, operand, 0, count - 1),
                   (uint64_t)count * dtype_size(operand->dtype));
}

static void check_formula(struct audit *audit, const struct elements *elements, bool is_map) {
    const struct formula *formula = &elements->formula;
    uint8_t held[UINT8_MAX + 1] = {0}, dtype = 0;
    RULE(formula->length <= FORMULA_MAX_LENGTH && formula->input_count <= FORMULA_MAX_INPUTS &&
         formula->constant_count <= FORMULA_MAX_CONSTANTS);
    for (unsigned i = 0; i < formula->length && !audit->broken; i++) {
        struct instruction code = formula->code[i];
        const struct operation *operation = &operations[code.opcode];
        dtype = code.dtype;
        if (code.opcode == OP_INPUT)
            RULE(code.a < formula->input_count && elements->inputs[code.a].at.dtype == dtype);
        if (code.opcode == OP_CONSTANT)
            RULE(code.a < formula->constant_count);
        if (code.opcode == OP_INDEX)
            RULE(is_map && dtype == GPUOPS_I64);
        if (code.opcode == OP_CAST)
            RULE(code.b && held[code.a] == code.b);
        if (code.opcode == OP_WHERE)
            RULE(held[code.a] == GPUOPS_BOOL && held[code.b] == dtype && held[code.c] == dtype);
        if (operation->arity) {
            RULE(held[code.a] == dtype && (operation->arity == 1 || held[code.b] == dtype));
            if (operation->typing == TYPING_FLOAT || operation->typing == TYPING_QUOTIENT)
                RULE(dtype_is_float(dtype));
            if (operation->typing == TYPING_HASH)
                RULE(dtype == GPUOPS_U64);
            if (operation->typing == TYPING_PREDICATE)
                dtype = GPUOPS_BOOL;
        }
        RULE(code.target < FORMULA_MAX_REGISTERS);
        held[code.target] = dtype;
    }
    RULE(dtype_is_valid(dtype) && dtype == formula->result_dtype);
}

static int64_t span(const struct elements *elements, uint32_t rank) {
    int64_t count = 1;
    for (uint32_t axis = 0; axis < rank; axis++)
        count *= elements->shape[axis];
    return count;
}

static void check_elements(struct audit *audit, const struct elements *elements,
                           const struct strided *output, uint32_t boundary) {
    check_formula(audit, elements, output != NULL);
    for (unsigned i = 0; i < elements->formula.input_count; i++)
        audit->reads[audit->read_count++] = locate_strided(audit, &elements->inputs[i], elements);
    for (uint32_t axis = 0; axis < elements->rank; axis++) {
        int64_t length = elements->shape[axis];
        bool could_merge = axis && axis != boundary &&
                           (!output || output->stride[axis - 1] == output->stride[axis] * length);
        for (unsigned i = 0; could_merge && i < elements->formula.input_count; i++)
            could_merge =
                elements->inputs[i].stride[axis - 1] == elements->inputs[i].stride[axis] * length;
        RULE(length > 1 && !could_merge);
    }
}

static void check_matrix(struct audit *audit, const struct matrix *matrix, int64_t batch,
                         int64_t rows, int64_t columns) {
    int64_t along = matrix->transposed ? rows : columns, lines = rows + columns - along;
    RULE(matrix->lead >= along && matrix->batch_stride >= 0);
    rereads(audit, &matrix->at,
            (batch - 1) * matrix->batch_stride + (lines - 1) * matrix->lead + along);
}

static struct extent locate_matrices(struct audit *audit, const struct attention_step *step,
                                     const struct strided *operand, int64_t rows, int64_t columns) {
    struct elements all = {.rank = step->rank + 2};
    memcpy(all.shape, step->shape, sizeof all.shape);
    all.shape[step->rank] = rows;
    all.shape[step->rank + 1] = columns;
    if (operand != &step->mask) {
        RULE(operand->at.dtype == GPUOPS_F16 && operand->at.offset % 16 == 0);
        RULE(columns % ATTENTION_GRAIN == 0 && columns <= ATTENTION_MAX_WIDTH);
        RULE(operand->stride[step->rank + 1] == 1);
        for (uint32_t axis = 0; axis <= step->rank; axis++)
            RULE(operand->stride[axis] % ATTENTION_GRAIN == 0);
    }
    return locate_strided(audit, operand, &all);
}

static void check_attention(struct audit *audit, const struct attention_step *step) {
    int64_t queries = step->query_count, keys = step->key_count;
    struct extent *read = audit->reads;
    *read++ = locate_matrices(audit, step, &step->queries, queries, step->key_width);
    *read++ = locate_matrices(audit, step, &step->keys, keys, step->key_width);
    *read++ = locate_matrices(audit, step, &step->values, keys, step->value_width);
    if (step->mask.at.dtype)
        *read++ = locate_matrices(audit, step, &step->mask, queries, keys);
    audit->read_count = (size_t)(read - audit->reads);
    struct extent output = locate_matrices(audit, step, &step->output, queries, step->value_width);
    note_write(audit, output, (uint64_t)(output.end - output.first));
}

static void check_fft(struct audit *audit, const struct fft_step *fft) {
    RULE(fft->rank >= 1 && fft->rank <= (fft->kind == FFT_TO_REAL ? 1 : FFT_MAX_RANK));
    RULE(fft->input.dtype >= GPUOPS_F32 && fft->input.dtype == fft->output.dtype);
    RULE(fft->input.offset % 16 == 0 && fft->output.offset % 16 == 0);
    for (uint32_t axis = 0; axis < fft->rank; axis++)
        RULE(fft->lengths[axis] > 1);
    int64_t reals = fft->batch * fft_count(fft, false),
            parts = 2 * fft->batch * fft_count(fft, true);
    rereads(audit, &fft->input, fft->kind == FFT_FROM_REAL ? reals : parts);
    writes(audit, &fft->output, fft->kind == FFT_TO_REAL ? reals : parts);
}

static void check_linalg(struct audit *audit, const struct linalg_step *step) {
    enum linalg_routine routine = step->routine;
    int64_t m = step->m, n = step->n, k = step->k, numbers = step->batch << step->is_complex;
    bool has_values = routine == LINALG_EIGH || routine == LINALG_SVD;
    RULE(step->a.dtype >= GPUOPS_F32 && m * MAX(n, k) <= LINALG_MAX_ELEMENTS);
    RULE(routine == LINALG_QR || (routine == LINALG_SVD ? m >= n : m == n));
    RULE(routine == LINALG_SOLVE || k == m || k == MIN(m, n) || (has_values && !k));
    RULE(step->b.dtype == (routine == LINALG_SOLVE ? step->a.dtype : 0));
    RULE(step->left.dtype == (k ? step->a.dtype : 0));
    RULE(step->right.dtype ==
         (routine == LINALG_QR || routine == LINALG_SVD ? step->left.dtype : 0));
    RULE(step->values.dtype == (has_values ? step->a.dtype : 0));
    RULE(step->pivots.dtype == (routine == LINALG_LU ? GPUOPS_I64 : 0));
    rereads(audit, &step->a, numbers * m * n);
    rereads(audit, &step->b, numbers * m * k);
    writes(audit, &step->left, numbers * m * k);
    writes(audit, &step->right, numbers * (routine == LINALG_QR ? m : n) * n);
    writes(audit, &step->values, step->batch * n);
    writes(audit, &step->pivots, step->batch * n);
}

static void check_step(struct audit *audit, const struct step *step) {
    audit->read_count = audit->operand_count = 0;
    switch (step->kind) {
    case STEP_COPY: {
        int64_t count = (int64_t)(step->copy.size / dtype_size(step->copy.source.dtype));
        reads(audit, &step->copy.source, count);
        writes(audit, &step->copy.target, count);
        break;
    }
    case STEP_MAP: {
        const struct map_step *map = &step->map;
        int64_t count = span(&map->elements, map->elements.rank);
        check_elements(audit, &map->elements, &map->output, 0);
        RULE(map->elements.formula.result_dtype == map->output.at.dtype);
        note_write(audit, locate_strided(audit, &map->output, &map->elements),
                   (uint64_t)count * dtype_size(map->output.at.dtype));
        break;
    }
    case STEP_REDUCE:
        check_elements(audit, &step->reduce.elements, NULL, step->reduce.kept_rank);
        writes(audit, &step->reduce.output, span(&step->reduce.elements, step->reduce.kept_rank));
        break;
    case STEP_SCAN:
        RULE(dtype_size(step->scan.input.dtype) >= 4);
        rereads(audit, &step->scan.input, step->scan.outer * step->scan.length * step->scan.inner);
        writes(audit, &step->scan.output, step->scan.outer * step->scan.length * step->scan.inner);
        break;
    case STEP_SORT:
    case STEP_TOPK:
        RULE(step->order.k <= step->order.length);
        rereads(audit, &step->order.input, step->order.rows * step->order.length);
        writes(audit, &step->order.values, step->order.rows * step->order.k);
        writes(audit, &step->order.indices, step->order.rows * step->order.k);
        break;
    case STEP_SOFTMAX:
        rereads(audit, &step->softmax.input, step->softmax.rows * step->softmax.length);
        writes(audit, &step->softmax.output, step->softmax.rows * step->softmax.length);
        break;
    case STEP_GATHER: {
        const struct gather_step *gather = &step->gather;
        RULE(gather->indices.dtype > GPUOPS_BOOL && gather->indices.dtype < GPUOPS_U64);
        rereads(audit, &gather->table, gather->outer * gather->length * gather->inner);
        reads(audit, &gather->indices, gather->count);
        writes(audit, &gather->output, gather->outer * gather->count * gather->inner);
        break;
    }
    case STEP_SCATTER: {
        const struct scatter_step *scatter = &step->scatter;
        int64_t row = scatter->row_bytes / (int64_t)dtype_size(scatter->table.dtype);
        reads(audit, &scatter->source, scatter->count * row);
        reads(audit, &scatter->indices, scatter->count);
        note_write(audit, locate(audit, &scatter->table, 0, scatter->length * row - 1), 0);
        break;
    }
    case STEP_ATTENTION:
        check_attention(audit, &step->attention);
        break;
    case STEP_FFT:
        check_fft(audit, &step->fft);
        break;
    case STEP_LINALG:
        check_linalg(audit, &step->linalg);
        break;
    case STEP_NONZERO:
        reads(audit, &step->nonzero.mask, step->nonzero.length);
        writes(audit, &step->nonzero.output, step->nonzero.count);
        break;
    case STEP_HISTOGRAM: {
        const struct histogram_step *histogram = &step->histogram;
        RULE(histogram->input.dtype ==
             (histogram->edges.dtype ? histogram->edges.dtype : GPUOPS_I64));
        reads(audit, &histogram->input, histogram->length);
        reads(audit, &histogram->weights, histogram->length);
        rereads(audit, &histogram->edges, histogram->bins + 1);
        writes(audit, &histogram->output, histogram->bins);
        break;
    }
    case STEP_MATMUL: {
        const struct matmul_step *matmul = &step->matmul;
        RULE(!matmul->output.on_host && matmul->a.at.dtype == matmul->b.at.dtype);
        check_matrix(audit, &matmul->a, matmul->batch, matmul->m, matmul->k);
        check_matrix(audit, &matmul->b, matmul->batch, matmul->k, matmul->n);
        writes(audit, &matmul->output, matmul->batch * matmul->m * matmul->n);
        break;
    }
    case STEP_MAKE_SET:
        RULE(step->set.length * 2 <= 1LL << step->set.set.bits);
        reads(audit, &step->set.input, step->set.length);
        writes(audit, &step->set.set.table, set_table_words(&step->set.set));
        break;
    case STEP_ISIN:
        reads(audit, &step->set.input, step->set.length);
        rereads(audit, &step->set.set.table, set_table_words(&step->set.set));
        writes(audit, &step->set.output, step->set.length);
        break;
    case STEP_BISECT:
        RULE(step->bisect.sorted.dtype == step->bisect.values.dtype);
        rereads(audit, &step->bisect.sorted, step->bisect.length);
        reads(audit, &step->bisect.values, step->bisect.count);
        writes(audit, &step->bisect.output, step->bisect.count);
        break;
    default: {
        const struct search_step *search = &step->search;
        RULE(step->kind == STEP_SEARCH);
        rereads(audit, &search->rows, (search->row_count - 1) * search->row_stride + search->width);
        rereads(audit, &search->bias, search->row_count);
        reads(audit, &search->ids, search->row_count);
        for (const struct row_test *test = search->tests; test < search->tests + search->test_count;
             test++) {
            rereads(audit, &test->column,
                    search->row_count + MAX(test->query_stride, 0) * (search->query_count - 1));
            rereads(audit, &test->set.table, set_table_words(&test->set));
        }
        reads(audit, &search->queries, search->query_count * search->width);
        writes(audit, &search->scores, search->query_count * search->k);
        writes(audit, &search->found, search->query_count * search->k);
    }
    }
    /* Its row of steps.def lists every operand, and is obeyed. */
    struct step_operands operands = step_operands(step);
    RULE(operands.count == audit->operand_count);
    for (unsigned i = 0; i < operands.count; i++)
        RULE(!(operands.all[i].traits & ON_DEVICE) || !operands.all[i].operand->on_host);
}

const char *plan_broken_rule(const struct plan *plan, const struct plan_request *request,
                             size_t variable_count) {
    struct audit *audit =
        &(struct audit){.plan = plan, .request = request, .variable_count = variable_count};
    RULE(plan->step_count <= MAX_PLAN_STEPS);
    for (size_t i = 0; i < plan->step_count; i++)
        check_step(audit, &plan->steps[i]);
    for (size_t i = 0; i < plan->result_count; i++) {
        /* Padding fills an array, and then writes its inside again. */
        RULE(audit->written[i] >= array_type_bytes(&plan->results[i]));
        RULE(!plan->is_probe || (plan->results[i].dtype == GPUOPS_I64 && !plan->results[i].rank));
    }
    return audit->broken;
}
