/* Promotion, and the ranges of the dtypes. */
#include "server/plan/language/types.h"

#include "proto/util.h"
#include "server/plan/language/lexer.h"
#include "server/plan/language/spelling.h"

gpuops_dtype dtype_named(const char *name, size_t length) {
    static const struct {
        const char *name;
        gpuops_dtype dtype;
    } others[] = {{"int", GPUOPS_I64},    {"intp", GPUOPS_I64},   {"float", GPUOPS_F64},
                  {"double", GPUOPS_F64}, {"single", GPUOPS_F32}, {"half", GPUOPS_F16}};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (word_is((struct word){name, (int)length}, others[i].name))
            return others[i].dtype;
    return dtype_parse(name, length);
}

/* What NumPy means by a code such as f8 or <u2, or null. */
static const char *numpy_meaning(struct word code) {
    static const char *const codes[][2] = {
        {"b1", "bool"},    {"?", "bool"},     {"i1", "int8"},   {"i2", "int16"},  {"i4", "int32"},
        {"i8", "int64"},   {"u1", "uint8"},   {"u2", "uint16"}, {"u4", "uint32"}, {"u8", "uint64"},
        {"f2", "float16"}, {"f4", "float32"}, {"f8", "float64"}};
    if (code.length && strchr("<=|", *code.start))
        code = (struct word){code.start + 1, code.length - 1};
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        if (word_is(code, codes[i][0]))
            return codes[i][1];
    return NULL;
}

gpuops_dtype dtype_required(struct workspace *space, const char *name, size_t length) {
    gpuops_dtype found = dtype_named(name, length);
    if (found)
        return found;
    const char *meaning = numpy_meaning((struct word){name, (int)length});
    if (meaning)
        workspace_fail(space, GPUOPS_INVALID, "'%.*s' is a code of NumPy's; write '%s'",
                       (int)length, name, meaning);
    struct spelling spelling = spelling_start(name, length);
    for (int dtype = GPUOPS_BOOL; dtype < DTYPE_END; dtype++)
        spelling_offer(&spelling, dtype_name((gpuops_dtype)dtype));
    workspace_fail(space, GPUOPS_INVALID,
                   "'%.*s' is none of the dtypes bool, i8 to i64, u8 to u64, f16, bf16, f32, f64%s",
                   (int)MIN(length, MAX_NAME_LENGTH), name, spelling_hint(&spelling).text);
}

gpuops_dtype dtype_quoted(struct workspace *space, const char *text) {
    gpuops_dtype dtype = dtype_required(space, text, strlen(text));
    const char *meaning = numpy_meaning(word_of(text));
    if (meaning)
        workspace_fail(space, GPUOPS_INVALID,
                       "'%s' has 8 bytes in NumPy, but %s has 8 bits here; write '%s' or '%s'",
                       text, text, dtype == GPUOPS_I8 ? "int8" : "uint8", meaning);
    return dtype;
}

gpuops_dtype dtype_as_float(gpuops_dtype dtype) {
    return dtype_is_float(dtype) ? dtype : GPUOPS_F64;
}

gpuops_dtype dtype_smallest_float(gpuops_dtype dtype) {
    if (dtype_is_float(dtype))
        return dtype;
    return dtype_size(dtype) == 1 ? GPUOPS_F16 : dtype_size(dtype) == 2 ? GPUOPS_F32 : GPUOPS_F64;
}

gpuops_dtype dtype_promote(gpuops_dtype a, gpuops_dtype b) {
    gpuops_dtype low = MIN(a, b), high = MAX(a, b);
    if (low == high || low <= GPUOPS_BOOL)
        return high;
    if (dtype_is_float(low))
        return high == GPUOPS_BF16 ? GPUOPS_F32 : high;
    if (dtype_is_float(high))
        return MAX(dtype_smallest_float(low), high);
    if (dtype_is_signed(low) == dtype_is_signed(high))
        return high;
    if (high == GPUOPS_U64)
        return GPUOPS_F64;
    gpuops_dtype holds_unsigned = (gpuops_dtype)(GPUOPS_I16 + (high - GPUOPS_U8));
    return MAX(low, holds_unsigned);
}

gpuops_dtype dtype_promote_set(uint32_t dtypes) {
    gpuops_dtype common = 0;
    for (int dtype = DTYPE_END - 1; dtype >= GPUOPS_BOOL; dtype--)
        if (dtypes >> dtype & 1)
            common = dtype_promote(common, (gpuops_dtype)dtype);
    return common;
}

gpuops_dtype dtype_promote_weak(gpuops_dtype dtype, enum value_kind weak) {
    if (weak == VALUE_REAL)
        return dtype_as_float(dtype);
    if (weak == VALUE_INTEGER)
        return dtype > GPUOPS_BOOL ? dtype : GPUOPS_I64;
    return dtype ? dtype : GPUOPS_BOOL;
}

gpuops_dtype dtype_class(gpuops_dtype dtype) {
    return DTYPE_WIDENED(dtype);
}

gpuops_dtype dtype_intermediate(gpuops_dtype real) {
    return real == GPUOPS_BF16 ? GPUOPS_F64 : dtype_class(real);
}

wide_int dtype_lowest(gpuops_dtype integer) {
    return dtype_is_signed(integer) ? -dtype_highest(integer) - 1 : 0;
}

wide_int dtype_highest(gpuops_dtype integer) {
    if (integer == GPUOPS_BOOL)
        return 1;
    return ((wide_int)1 << (8 * dtype_size(integer) - dtype_is_signed(integer))) - 1;
}
