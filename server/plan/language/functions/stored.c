/* Functions that are stored as expression text, which the parser puts in place of each call. */
#include "server/plan/language/function.h"

#define STORED(name, parameters, text_) FUNCTION(name, parameters, text_, .text = (text_))
#define REDUCING "x, axis=None, *, keepdims=False"

const struct function stored_functions[] = {
    STORED("mul2", "x", "x * 2"),
    STORED("increment", "x", "x + 1"),
    STORED("vector_add", "a, b", "a + b"),
    STORED("matrix_add", "a, b", "a + b"),

    STORED("zeros", "shape, dtype=None", "full(shape, 0.0, dtype)"),
    STORED("ones", "shape, dtype=None", "full(shape, 1.0, dtype)"),
    STORED("zeros_like", "x, dtype=None", "full_like(x, 0, dtype)"),
    STORED("ones_like", "x, dtype=None", "full_like(x, 1, dtype)"),
    STORED("eye", "n, *, dtype=np.float64", "astype(arange(n)[:, None] == arange(n), dtype)"),
    STORED("logical_and", "a, b", "bool(a) & bool(b)"),
    STORED("logical_or", "a, b", "bool(a) | bool(b)"),
    STORED("logical_xor", "a, b", "bool(a) ^ bool(b)"),
    STORED("matrix_transpose", "x", "swapaxes(x, -1, -2)"),
    STORED("outer", "a, b", "ravel(a)[:, None] * ravel(b)"),
    STORED("count_nonzero", REDUCING, "sum(bool(x), axis, keepdims=keepdims)"),
    STORED("ptp", REDUCING, "max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims)"),
    /* The parser reads this one itself. Its text is that of the function which it is given. */
    FUNCTION("call", "function, ...", "the results of a named function", .text = NULL),
    {0},
};
