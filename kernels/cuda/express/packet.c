/* Encodes a small plan as a packet (see packet.h), or says why it cannot be one. */
#include "kernels/cuda/express/express.h"
#include "kernels/cuda/formula/formulas.h"

#include <string.h>

enum {
    WORD = sizeof(struct word),
    MAX_ELEMENTS = 8192,
    /* Past these, launches of many blocks are quicker. They also bound the wait of a next job. */
    MAX_STEP_NS = 20000,
    MAX_PLAN_NS = 50000,
    /* Rough times on one multiprocessor. */
    STAGE_NS = 400,
    INSTRUCTION_NS = 120,
    EXCHANGE_NS = 50,
    DEVICE_READ_NS = 350,
    /* join_parts folds so many parts one after another. */
    MAX_PARTS = 8,
    WARP = 32,
};

/* The bytes of a buffer in host memory that the plan reads. */
struct host_input {
    uint32_t buffer;
    int64_t begin, end;
    uint32_t local;
    bool is_loaded;
};

struct encoder {
    struct temporary_buffer temporaries;
    const char *obstacle;
    uint64_t ns, scratch_bytes;
    uint32_t register_count, word_count, patch_count, input_count;
    struct host_input inputs[MAX_LOADS];
    struct patch patches[PACKET_WORDS];
    /* A step starts only within PACKET_WORDS, and none takes as many. */
    struct word words[2 * PACKET_WORDS];
};

static uint32_t power_of_two_above(uint64_t value) {
    return value > 1 ? 2U << (63 - __builtin_clzll(value - 1)) : 1;
}

static bool refuse(struct encoder *encoder, const char *obstacle) {
    encoder->obstacle = obstacle;
    return false;
}

static bool check_count(struct encoder *encoder, uint64_t count) {
    return count <= MAX_ELEMENTS || refuse(encoder, "a step has more than 8192 elements");
}

static bool narrow_stride(struct encoder *encoder, int64_t stride, int32_t *narrow) {
    *narrow = (int32_t)stride;
    return *narrow == stride || refuse(encoder, "an operand's elements are too far apart");
}

static void *add_words(struct encoder *encoder, size_t bytes) {
    void *words = memset(encoder->words + encoder->word_count, 0, bytes);
    encoder->word_count += bytes / WORD;
    return words;
}

static void *add_stage(struct encoder *encoder, enum stage_kind kind, size_t bytes) {
    struct stage *stage = add_words(encoder, bytes);
    stage->kind = kind;
    stage->word_count = bytes / WORD;
    encoder->ns += STAGE_NS;
    return stage;
}

/* Operands */

static void add_patch(struct encoder *encoder, const uint64_t *field, uint32_t buffer) {
    uint16_t half = (uint16_t)(field - &encoder->words[0].value);
    if (encoder->patch_count < PACKET_WORDS)
        encoder->patches[encoder->patch_count] = (struct patch){half, (uint16_t)buffer};
    encoder->patch_count++;
}

/* Memory that lasts until the end of the step. */
static struct operand take_scratch(struct encoder *encoder, gpuops_dtype dtype, uint64_t bytes) {
    encoder->scratch_bytes = MAX(encoder->scratch_bytes, round_up(bytes, WORD));
    return (struct operand){.buffer = encoder->temporaries.buffer,
                            .dtype = dtype,
                            .offset = (int64_t)round_up(encoder->temporaries.bytes, WORD)};
}

static struct host_input *find_input(struct encoder *encoder, const struct operand *operand) {
    for (uint32_t i = 0; operand->on_host && i < encoder->input_count; i++)
        if (encoder->inputs[i].buffer == operand->buffer)
            return &encoder->inputs[i];
    return NULL;
}

static bool crosses_bus(struct encoder *encoder, const struct operand *operand) {
    const struct host_input *input = find_input(encoder, operand);
    return operand->on_host && !(input && input->is_loaded);
}

static void place(struct encoder *encoder, uint64_t *field, const struct operand *operand) {
    const struct host_input *input = find_input(encoder, operand);
    *field = (uint64_t)operand->offset;
    if (input && input->is_loaded)
        *field += input->local - (uint64_t)input->begin;
    else if (operand->buffer != encoder->temporaries.buffer)
        add_patch(encoder, field, operand->buffer);
}

/* Only a formula reads host memory: other steps' inputs are ON_DEVICE. */
static void note_host_input(struct encoder *encoder, const struct elements *elements,
                            const struct strided *strided) {
    struct host_input *input = find_input(encoder, &strided->at);
    if (!input && strided->at.on_host && encoder->input_count < MAX_LOADS) {
        input = &encoder->inputs[encoder->input_count++];
        *input = (struct host_input){.buffer = strided->at.buffer, .begin = INT64_MAX};
    }
    if (!input)
        return;
    int64_t size = (int64_t)dtype_size(strided->at.dtype);
    int64_t begin = strided->at.offset, end = begin + size;
    for (uint32_t axis = 0; axis < elements->rank; axis++) {
        int64_t reach = (elements->shape[axis] - 1) * strided->stride[axis] * size;
        *(reach < 0 ? &begin : &end) += reach;
    }
    input->begin = MIN(input->begin, begin / WORD * WORD);
    input->end = MAX(input->end, (int64_t)round_up((uint64_t)end, WORD));
}

/* Formulas */

static bool is_dense(const struct elements *elements, const struct strided *operand) {
    struct walk walk;
    walk_init(&walk, elements, operand, 0);
    return walk.dense;
}

/* Whether the strides do not fit the inputs' own words. */
static bool needs_axes(const struct elements *elements, const struct strided *output) {
    bool needs = elements->rank > 2 || !is_dense(elements, output);
    for (uint32_t i = 0; i < elements->formula.input_count; i++)
        for (uint32_t axis = 0; axis < elements->rank; axis++)
            needs |= llabs(elements->inputs[i].stride[axis]) > INT16_MAX;
    return needs;
}

static bool is_float_map(const struct elements *elements, const struct strided *output) {
    const struct formula *formula = &elements->formula;
    bool is = output->at.dtype == GPUOPS_F32 && is_dense(elements, output) &&
              output->at.offset % WORD == 0 && elements->rank <= 1;
    for (const struct instruction *op = formula->code; op < formula->code + formula->length; op++)
        is &= op->dtype == GPUOPS_F32 && !is_predicate(op->opcode) &&
              (op->opcode <= OP_CONSTANT || op->opcode > OP_WHERE);
    for (uint32_t i = 0; i < formula->input_count; i++) {
        int64_t stride = elements->rank ? elements->inputs[i].stride[0] : 0;
        is &= !stride || (stride == 1 && elements->inputs[i].at.offset % WORD == 0);
    }
    return is;
}

static bool add_axes(struct encoder *encoder, uint32_t rank, const int64_t *values,
                     int32_t padding) {
    struct axes *axes = add_words(encoder, sizeof *axes);
    for (uint32_t i = 0; i < STAGE_MAX_RANK; i++)
        if (!narrow_stride(encoder, i < rank ? values[rank - 1 - i] : padding, &axes->at[i]))
            return false;
    return true;
}

static void bind_word(struct encoder *encoder, struct word *word, const struct elements *elements) {
    uint8_t opcode = (uint8_t)word->code;
    if (opcode == OP_INPUT) {
        const struct strided *input = &elements->inputs[word->code >> CODE_A & 15];
        note_host_input(encoder, elements, input);
        place(encoder, &word->value, &input->at);
        for (uint32_t i = 0; i < MIN(elements->rank, 2); i++)
            word->stride[i] = (int16_t)input->stride[elements->rank - 1 - i];
    } else if (opcode == OP_CONSTANT || word->flags & (A_IS_CONSTANT | B_IS_CONSTANT)) {
        uint32_t buffer = elements->constant_buffers[word->value];
        word->value = buffer ? 0 : elements->constants[word->value];
        if (buffer)
            add_patch(encoder, &word->value, buffer);
    }
}

static bool add_map(struct encoder *encoder, const struct elements *elements,
                    const struct strided *output, uint32_t pack_length) {
    uint64_t count = element_count(elements, 0, elements->rank);
    if (!check_count(encoder, count))
        return false;
    if (elements->rank > STAGE_MAX_RANK)
        return refuse(encoder, "a step has more than 4 axes that do not merge");
    struct program program;
    uint32_t register_count = encode_program(&elements->formula, &program);
    encoder->register_count = MAX(encoder->register_count, register_count);

    uint32_t first_word = encoder->word_count;
    struct stage *stage = add_stage(
        encoder, is_float_map(elements, output) ? STAGE_FLOAT_MAP : STAGE_MAP, sizeof *stage);
    stage->length = elements->rank ? elements->shape[elements->rank - 1] : 1;
    stage->count = count;
    stage->dtype = output->at.dtype;
    stage->formula_length = program.summary.length;
    stage->second_input = program.summary.second_input;
    stage->pack_length = pack_length;
    stage->has_axes = needs_axes(elements, output);
    place(encoder, &stage->output, &output->at);
    for (uint32_t at = 0; at < program.summary.length; at++)
        bind_word(encoder, memcpy(add_words(encoder, WORD), &program.words[at], WORD), elements);

    bool fits = !stage->has_axes || (add_axes(encoder, elements->rank, elements->shape, 1) &&
                                     add_axes(encoder, elements->rank, output->stride, 0));
    for (uint32_t i = 0; fits && stage->has_axes && i < elements->formula.input_count; i++)
        fits = add_axes(encoder, elements->rank, elements->inputs[i].stride, 0);
    stage->word_count = encoder->word_count - first_word;
    encoder->ns +=
        divide_up(count, EXPRESS_THREADS * PACK_LENGTH) * stage->word_count * INSTRUCTION_NS;
    return fits;
}

static bool encode_map(struct encoder *encoder, const struct map_step *map) {
    return add_map(encoder, &map->elements, &map->output, map_pack_length(map));
}

/* As a map from an input or from the constant 0, which changes no bit of any dtype here. */
static bool encode_copy(struct encoder *encoder, const struct copy_step *copy) {
    bool has_source = copy->source.dtype;
    uint64_t bits = copy->size | (uint64_t)copy->target.offset |
                    (has_source ? (uint64_t)copy->source.offset : 0);
    gpuops_dtype dtype = bits % 8 == 0 && copy->size > MAX_ELEMENTS * sizeof(uint32_t) ? GPUOPS_U64
                         : bits % 4 == 0                                               ? GPUOPS_F32
                         : bits % 2 == 0                                               ? GPUOPS_U16
                                                                                       : GPUOPS_U8;
    struct map_step map = {
        .elements.rank = 1,
        .elements.shape = {(int64_t)(copy->size / dtype_size(dtype))},
        .elements.formula = {.length = 1,
                             .input_count = has_source,
                             .constant_count = !has_source,
                             .result_dtype = dtype,
                             .code = {{.opcode = has_source ? OP_INPUT : OP_CONSTANT,
                                       .dtype = dtype}}},
        .elements.inputs = {{.at = copy->source, .stride = {1}}},
        .output = {.at = copy->target, .stride = {1}},
    };
    map.elements.inputs[0].at.dtype = map.output.at.dtype = dtype;
    return encode_map(encoder, &map);
}

/* The whole block evaluates the formula into scratch, and fewer threads then fold that. */
static bool encode_reduce(struct encoder *encoder, const struct prepared *prepared) {
    const struct reduce_step *reduce = &prepared->step->reduce;
    const struct elements *elements = &reduce->elements;
    const struct reduce_work *work = reduce_work_of(prepared);
    uint64_t count = work->kept * work->reduced, parts = divide_up(work->reduced, work->span);
    if (!check_count(encoder, count))
        return false;
    if (parts > MAX_PARTS)
        return refuse(encoder, "a reduction has too many parts");

    gpuops_dtype dtype = DTYPE_WIDENED(elements->formula.result_dtype);
    struct strided terms = elements->inputs[0];
    if (elements->formula.length > 1 || terms.at.dtype != dtype || !is_dense(elements, &terms) ||
        crosses_bus(encoder, &terms.at)) {
        terms.at = take_scratch(encoder, dtype, count * dtype_size(dtype));
        for (uint32_t axis = 0; axis < elements->rank; axis++)
            terms.stride[axis] = (int64_t)element_count(elements, axis + 1, elements->rank);
        if (!add_map(encoder, elements, &terms, PACK_LENGTH))
            return false;
    }
    struct fold_stage *fold = add_stage(encoder, STAGE_FOLD, sizeof *fold);
    fold->head.length = work->reduced;
    fold->head.count = work->kept;
    fold->head.dtype = reduce->output.dtype;
    fold->span = MIN(work->span, work->reduced);
    fold->lanes = work->across ? BLOCK_THREADS >> work->row_shift : 1 << work->row_shift;
    fold->fold = reduce->reducer;
    fold->input_dtype = dtype;
    fold->across = work->across;
    place(encoder, &fold->input, &terms.at);
    place(encoder, &fold->head.output, &reduce->output);
    encoder->ns += divide_up(work->kept * fold->lanes, EXPRESS_THREADS) *
                   (parts * STAGE_NS + work->reduced / fold->lanes * EXCHANGE_NS / 2);
    return true;
}

/* Rows */

static bool encode_softmax(struct encoder *encoder, const struct softmax_step *step) {
    if (!check_count(encoder, (uint64_t)(step->rows * step->length)))
        return false;
    struct softmax_stage *softmax = add_stage(encoder, STAGE_SOFTMAX, sizeof *softmax);
    softmax->head.length = step->length;
    softmax->head.count = step->rows;
    softmax->head.dtype = step->output.dtype;
    softmax->lanes = softmax_row_threads(step);
    place(encoder, &softmax->input, &step->input);
    place(encoder, &softmax->head.output, &step->output);
    encoder->ns += divide_up((uint64_t)step->rows * softmax->lanes, EXPRESS_THREADS) *
                   (STAGE_NS + (uint64_t)step->length / softmax->lanes * EXCHANGE_NS);
    return softmax->lanes <= EXPRESS_THREADS || refuse(encoder, "a softmax's rows are too long");
}

static bool encode_order(struct encoder *encoder, const struct order_step *step) {
    if (!check_count(encoder, (uint64_t)(step->rows * step->length)))
        return false;
    struct order_stage *order = add_stage(encoder, STAGE_ORDER, sizeof *order);
    order->head.length = step->length;
    order->head.count = step->rows;
    order->head.dtype = step->input.dtype;
    order->k = step->k;
    order->padded_length = power_of_two_above((uint64_t)step->length);
    order->descending = step->descending;
    uint64_t slots = (uint64_t)step->rows * order->padded_length;
    struct operand scratch =
        take_scratch(encoder, GPUOPS_U64, slots * (sizeof(uint64_t) + sizeof(uint16_t)));
    place(encoder, &order->scratch, &scratch);
    place(encoder, &order->input, &step->input);
    if ((order->has_values = step->values.dtype))
        place(encoder, &order->head.output, &step->values);
    if ((order->has_indices = step->indices.dtype))
        place(encoder, &order->indices, &step->indices);
    uint64_t levels = (uint64_t)__builtin_ctz(order->padded_length);
    encoder->ns +=
        (levels * (levels + 1) / 2 + 4) * divide_up(slots, EXPRESS_THREADS) * EXCHANGE_NS;
    return true;
}

/* Products */

static bool place_factor(struct encoder *encoder, struct factor *factor,
                         const struct matrix *matrix, bool k_is_row) {
    bool k_is_adjacent = matrix->transposed == k_is_row;
    place(encoder, &factor->address, &matrix->at);
    return narrow_stride(encoder, matrix->batch_stride, &factor->batch_stride) &&
           narrow_stride(encoder, k_is_adjacent ? matrix->lead : 1, &factor->line_stride) &&
           narrow_stride(encoder, k_is_adjacent ? 1 : matrix->lead, &factor->k_stride);
}

static bool encode_product(struct encoder *encoder, const struct matmul_step *step) {
    if (!check_count(encoder, (uint64_t)(step->batch * step->m * step->n)) ||
        !check_count(encoder, (uint64_t)step->k))
        return false;
    struct product_stage *product = add_stage(encoder, STAGE_PRODUCT, sizeof *product);
    product->head.dtype = step->output.dtype;
    place(encoder, &product->head.output, &step->output);
    /* Only b has wide loads, so a matrix times a column is computed as its transpose. */
    bool swaps = step->n == 1;
    if (!place_factor(encoder, swaps ? &product->b : &product->a, &step->a, false) ||
        !place_factor(encoder, swaps ? &product->a : &product->b, &step->b, true))
        return false;
    const struct factor *b = &product->b;
    uint32_t n = product->n = swaps ? step->m : step->n, k = product->k = step->k;
    product->m = swaps ? 1 : step->m;
    bool along_k = product->along_k = b->k_stride == 1 && k > 1;

    int32_t width = WORD / (int32_t)dtype_size(step->output.dtype);
    int32_t other_stride = along_k ? b->line_stride : b->k_stride;
    product->has_vectors = (along_k || b->line_stride == 1) && (along_k ? k : n) % width == 0 &&
                           (swaps ? &step->a : &step->b)->at.offset % WORD == 0 &&
                           other_stride % width == 0 && b->batch_stride % width == 0;
    if (!product->has_vectors)
        width = 1;
    product->items_in_row = divide_up(n, along_k ? PRODUCT_UNROLL : width);
    uint32_t items = product->items = step->batch * product->m * product->items_in_row;
    uint32_t lanes = product->lanes = along_k ? MIN(power_of_two_above(k / width), WARP)
                                              : MIN(power_of_two_above(items), EXPRESS_THREADS);
    uint32_t groups = EXPRESS_THREADS / lanes;
    uint64_t rounds = divide_up(items, along_k ? groups : lanes);
    uint64_t reads = divide_up(k, along_k ? lanes * width : groups * PRODUCT_UNROLL);
    encoder->ns += rounds * (reads * DEVICE_READ_NS + 2 * EXCHANGE_NS);
    return true;
}

/* Plans */

static bool encode_step(struct encoder *encoder, const struct prepared *prepared) {
    const struct step *step = prepared->step;
    switch (step->kind) {
    case STEP_COPY:
        return encode_copy(encoder, &step->copy);
    case STEP_MAP:
        return encode_map(encoder, &step->map);
    case STEP_REDUCE:
        return encode_reduce(encoder, prepared);
    case STEP_SOFTMAX:
        return encode_softmax(encoder, &step->softmax);
    case STEP_SORT:
    case STEP_TOPK:
        return encode_order(encoder, &step->order);
    case STEP_MATMUL:
        return encode_product(encoder, &step->matmul);
    default:
        return refuse(encoder, "a step is not a copy, map, reduction, softmax, sort, topk or "
                               "matrix product");
    }
}

static bool encode_steps(struct encoder *encoder, struct prepared *const *steps, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint64_t before_ns = encoder->ns;
        if (!encode_step(encoder, steps[i]))
            return false;
        if (encoder->word_count > PACKET_WORDS || encoder->patch_count > PACKET_WORDS)
            return refuse(encoder, "it has too many operations");
        if (encoder->ns - before_ns > MAX_STEP_NS || encoder->ns > MAX_PLAN_NS)
            return refuse(encoder, "it would take one block of threads too long");
    }
    return true;
}

/* As when one result is a copy of another. */
static bool is_written(uint32_t buffer, struct prepared *const *steps, size_t count) {
    for (size_t i = 0; i < count; i++) {
        struct step_operands operands = step_operands(steps[i]->step);
        for (unsigned at = 0; at < operands.count; at++)
            if (operands.all[at].traits & IS_OUTPUT && operands.all[at].operand->buffer == buffer)
                return true;
    }
    return false;
}

/* Starts the packet again, with a load for each input that fits from `local` to `limit`. Gives the
 * end of the last. The others are read where they are. */
static uint32_t add_loads(struct encoder *encoder, struct prepared *const *steps, size_t count,
                          uint32_t local, uint32_t limit) {
    uint32_t spare = PACKET_WORDS - MAX(encoder->word_count, encoder->patch_count);
    encoder->word_count = 1;
    encoder->patch_count = 0;
    encoder->ns = 0;
    for (uint32_t i = 0; i < encoder->input_count && encoder->word_count <= spare; i++) {
        struct host_input *input = &encoder->inputs[i];
        if (input->end - input->begin > limit - local || is_written(input->buffer, steps, count))
            continue;
        struct load *load = add_words(encoder, sizeof *load);
        *load = (struct load){(uint64_t)input->begin, local / WORD};
        add_patch(encoder, &load->address, input->buffer);
        input->is_loaded = true;
        input->local = local;
        local += input->end - input->begin;
    }
    return local;
}

static struct express_plan *copy_out(const struct encoder *encoder, uint32_t shared_bytes) {
    size_t bytes = encoder->word_count * WORD;
    size_t patch_bytes = encoder->patch_count * sizeof(struct patch);
    uint32_t padded_count = MAX(encoder->word_count, (uint32_t)POLLED_WORDS);
    struct express_plan *plan = calloc(1, sizeof *plan + padded_count * WORD + patch_bytes);
    if (!plan)
        return NULL;
    *plan = (struct express_plan){shared_bytes, 2 * padded_count, encoder->patch_count};
    memcpy(plan->halves, encoder->words, bytes);
    memcpy(plan->halves + plan->half_count, encoder->patches, patch_bytes);
    return plan;
}

/* A first pass finds what the plan reads of host memory, and what room is left for that. */
static struct express_plan *encode_plan(struct encoder *encoder, struct prepared *const *steps,
                                        size_t count, uint32_t shared_limit) {
    if (!encode_steps(encoder, steps, count))
        return NULL;
    uint32_t register_bytes = encoder->register_count * REGISTER_FILE_BYTES;
    uint64_t begin = round_up(encoder->temporaries.bytes, WORD) + encoder->scratch_bytes;
    if (register_bytes + begin > shared_limit) {
        refuse(encoder, "its temporaries do not fit in a block's shared memory");
        return NULL;
    }
    struct control control = {.register_count = encoder->register_count};
    uint32_t end = begin;
    /* One short map reads each input as soon as a load would. */
    bool is_short_map = encoder->word_count <= POLLED_WORDS && count == 1 &&
                        (steps[0]->step->kind == STEP_MAP || steps[0]->step->kind == STEP_COPY);
    if (encoder->input_count && !is_short_map) {
        end = add_loads(encoder, steps, count, begin, shared_limit - register_bytes);
        control.load_count = encoder->word_count - 1;
        control.loads_begin = begin / WORD;
        control.loads_end = end / WORD;
        if (!encode_steps(encoder, steps, count))
            return NULL;
    }
    control.word_count = encoder->word_count;
    memcpy(encoder->words, &control, sizeof control);
    return copy_out(encoder, register_bytes + end);
}

struct express_plan *express_prepare(struct backend *backend, struct prepared *const *steps,
                                     size_t count, struct temporary_buffer temporaries,
                                     const char **obstacle) {
    struct encoder encoder;
    memset(&encoder, 0, offsetof(struct encoder, patches));
    encoder.temporaries = temporaries;
    encoder.obstacle = "the daemon is out of memory";
    encoder.register_count = encoder.word_count = 1;
    struct express_plan *plan =
        encode_plan(&encoder, steps, count, express_shared_limit(cuda_of(backend)));
    if (!plan)
        *obstacle = encoder.obstacle;
    return plan;
}
