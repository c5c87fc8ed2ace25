/* Comparing a collection's text. A text is u8 along the last axis, padded with zeroes. */
#include "server/plan/language/functions/families.h"

#include <sys/random.h>

static const struct lazy *apply(struct graph *graph, enum opcode opcode, const struct lazy *x,
                                uint64_t number) {
    return lazy_apply_number(graph, opcode, x, integer_value(number));
}

static const struct lazy *positions(struct graph *graph, int64_t width) {
    return lazy_cast(graph, lazy_iota(graph, width), GPUOPS_U64);
}

/* Built from words, since a formula has few constants. */
static const struct lazy *literal_bytes(struct graph *graph, const char *text, int64_t width) {
    const struct lazy *at = positions(graph, width), *word = apply(graph, OP_RIGHT_SHIFT, at, 3);
    const struct lazy *words = lazy_constant(graph, GPUOPS_U64, integer_value(0));
    size_t length = strlen(text);
    for (size_t start = 0; start < length; start += sizeof(uint64_t)) {
        uint64_t bits = 0;
        memcpy(&bits, text + start, MIN(sizeof bits, length - start));
        words = lazy_where(graph, apply(graph, OP_EQUAL, word, start / sizeof bits),
                           lazy_constant(graph, GPUOPS_U64, integer_value(bits)), words);
    }
    const struct lazy *shift = apply(graph, OP_LEFT_SHIFT, apply(graph, OP_BITWISE_AND, at, 7), 3);
    return lazy_store(graph,
                      lazy_cast(graph, lazy_apply(graph, OP_RIGHT_SHIFT, words, shift), GPUOPS_U8),
                      DEVICE_MEMORY);
}

static const struct lazy *listed_texts(struct graph *graph, const struct sequence *list) {
    int64_t width = 1;
    for (size_t i = 0; i < list->count; i++) {
        if (list->items[i].kind != VALUE_TEXT)
            refuse(graph, "text is compared with strings, not %s", describe(list->items[i]).text);
        width = MAX(width, (int64_t)strlen(list->items[i].text));
    }
    const struct lazy **parts = workspace_alloc(&graph->space, list->count * sizeof *parts);
    for (size_t i = 0; i < list->count; i++)
        parts[i] = literal_bytes(graph, list->items[i].text, width);
    return lazy_join(graph, parts, list->count, 0, true);
}

static const struct lazy *to_text(struct graph *graph, struct value value) {
    if (value.kind == VALUE_TEXT)
        return literal_bytes(graph, value.text, MAX((int64_t)strlen(value.text), 1));
    if (value.record_axis && !value.is_text)
        refuse(graph, "text is compared with text, not with a column of numbers");
    if (value.kind != VALUE_ARRAY || value.array->type.dtype != GPUOPS_U8 ||
        !value.array->type.rank || !value.array->type.shape[value.array->type.rank - 1])
        refuse(graph, "text is compared with text, or its bytes as u8, not %s",
               describe(value).text);
    return value.array;
}

static const struct lazy *part_of(struct graph *graph, const struct lazy *text, int64_t start,
                                  int64_t end) {
    return lazy_slice(graph, text, text->type.rank - 1, start, end - start);
}

static const struct lazy *reduce_bytes(struct graph *graph, const struct lazy *x,
                                       enum reducer reducer) {
    struct array_type type = checked_type(graph, x->type.dtype, x->type.rank - 1, x->type.shape);
    if (!lazy_count(x))
        return lazy_new(graph, type, NULL);
    return lazy_reshape(graph, lazy_reduce(graph, x, reducer, 1U << type.rank, type.dtype),
                        type.rank, type.shape);
}

struct value compare_text(struct graph *graph, enum opcode opcode, const struct value *args) {
    if (opcode != OP_EQUAL && opcode != OP_NOT_EQUAL)
        refuse(graph, "text can only be compared, with ==, != and isin");
    const struct lazy *a = to_text(graph, args[0]), *b = to_text(graph, args[1]);
    const struct lazy *wider = lazy_last_length(a) > lazy_last_length(b) ? a : b;
    int64_t width = MIN(lazy_last_length(a), lazy_last_length(b));
    const struct lazy *same = reduce_bytes(
        graph,
        lazy_apply(graph, OP_EQUAL, part_of(graph, a, 0, width), part_of(graph, b, 0, width)),
        REDUCE_MIN);
    /* Text has no zero before its end, so the wider one's next byte tells whether it goes on. */
    if (width < lazy_last_length(wider)) {
        const struct lazy *ends =
            apply(graph, OP_EQUAL, part_of(graph, wider, width, width + 1), 0);
        same = lazy_apply(graph, OP_BITWISE_AND, same,
                          lazy_reshape(graph, ends, ends->type.rank - 1, ends->type.shape));
    }
    return array_value(opcode == OP_EQUAL ? same : apply(graph, OP_EQUAL, same, 0));
}

/* The sum of each byte times a factor for its position. The first 8 factors are the powers of 256,
 * so texts that differ only there never have one sum. The others are random, from SplitMix64, and
 * then two texts have one sum with a chance of at most 2**-57. */
static const struct lazy *fingerprints(struct graph *graph, const struct lazy *text,
                                       uint64_t seed) {
    const struct lazy *at = positions(graph, lazy_last_length(text));
    const struct lazy *random =
        apply(graph, OP_ADD, apply(graph, OP_MULTIPLY, at, 0x9e3779b97f4a7c15), seed);
    static const uint64_t rounds[][2] = {
        {30, 0xbf58476d1ce4e5b9}, {27, 0x94d049bb133111eb}, {31, 1}};
    for (size_t i = 0; i < COUNT_OF(rounds); i++) {
        const struct lazy *high = apply(graph, OP_RIGHT_SHIFT, random, rounds[i][0]);
        random = apply(graph, OP_MULTIPLY, lazy_apply(graph, OP_BITWISE_XOR, random, high),
                       rounds[i][1]);
    }
    const struct lazy *powers =
        lazy_apply(graph, OP_LEFT_SHIFT, lazy_constant(graph, GPUOPS_U64, integer_value(1)),
                   apply(graph, OP_LEFT_SHIFT, at, 3));
    const struct lazy *factors = lazy_store(
        graph, lazy_where(graph, apply(graph, OP_LESS, at, 8), powers, random), DEVICE_MEMORY);
    return reduce_bytes(graph,
                        lazy_apply(graph, OP_MULTIPLY, lazy_cast(graph, text, GPUOPS_U64), factors),
                        REDUCE_SUM);
}

void replace_text_with_fingerprints(struct graph *graph, struct value *args) {
    uint64_t seed;
    if (getrandom(&seed, sizeof seed, 0) != sizeof seed)
        refuse(graph, "the system gives no random numbers");
    for (int i = 0; i < 2; i++) {
        bool is_list = value_is_sequence(args[i]);
        if (is_list ? !args[i].sequence->count
                    : args[i].kind == VALUE_ARRAY && args[i].array->type.rank == 1 &&
                          !lazy_count(args[i].array)) {
            args[i] = array_value(positions(graph, 0));
            continue;
        }
        const struct lazy *text =
            is_list ? listed_texts(graph, args[i].sequence) : to_text(graph, args[i]);
        args[i] = array_value(fingerprints(graph, text, seed));
    }
}
