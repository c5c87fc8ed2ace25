/* Composite functions: each is an expression, which the parser puts in place of a call. */
#include "server/plan/language/function.h"

#define COMPOSITE(name, parameters, text_) FUNCTION(name, parameters, text_, .text = (text_))
#define REDUCING "x, axis=None, *, keepdims=False"
#define DIAGONAL "arange(x.shape[-1]) - arange(x.shape[-2:][0])[:, None]"

/* A layer computes in at least f32, and rounds once to the float dtype of x. */
#define LAYER(name, parameters, summary, text_) \
    FUNCTION(name, parameters, summary, .text = "astype(" text_ ", (x * 1.0).dtype)")
#define WIDE "astype(x, (array(x) * 1.0 * f32(1)).dtype)"
#define BELOW_MAX "(" WIDE " - max(" WIDE ", axis, keepdims=True, initial=-np.inf))"

/* Each distinct value starts a run of the sorted elements. */
#define ORDER "argsort(x, None)"
#define ORDERED "ravel(x)[" ORDER "]"
#define SORTED "sort(x, None)"
#define DIFFERS(sorted) "(" sorted "[1:] != " sorted "[:-1])"
#define IS_START(sorted, differs) "concatenate((ones_like(" sorted "[:1], bool), " differs "))"
#define STARTS(sorted) "flatnonzero(" IS_START(sorted, DIFFERS(sorted)) ")"
#define VALUES(sorted) sorted "[" STARTS(sorted) "]"
#define COUNTS(sorted) "diff(concatenate((" STARTS(sorted) ", full(1, size(x)))))"
#define INVERSE \
    "reshape((cumsum(" IS_START(ORDERED, DIFFERS(ORDERED)) ") - 1)[argsort(" ORDER ")], shape(x))"

const struct function composite_functions[] = {
    COMPOSITE("mul2", "x", "x * 2"),
    COMPOSITE("increment", "x", "x + 1"),
    COMPOSITE("vector_add", "a, b", "a + b"),
    COMPOSITE("matrix_add", "a, b", "a + b"),

    COMPOSITE("zeros", "shape, dtype=None", "full(shape, 0.0, dtype)"),
    COMPOSITE("ones", "shape, dtype=None", "full(shape, 1.0, dtype)"),
    COMPOSITE("zeros_like", "x, dtype=None", "full_like(x, 0, dtype)"),
    COMPOSITE("ones_like", "x, dtype=None", "full_like(x, 1, dtype)"),
    COMPOSITE("eye", "n, *, dtype=np.float64", "astype(arange(n)[:, None] == arange(n), dtype)"),
    COMPOSITE("logical_and", "a, b", "bool(a) & bool(b)"),
    COMPOSITE("logical_or", "a, b", "bool(a) | bool(b)"),
    COMPOSITE("logical_xor", "a, b", "bool(a) ^ bool(b)"),
    COMPOSITE("signbit", "x", "copysign(True, x) < 0"),
    COMPOSITE("matrix_transpose", "x", "swapaxes(x, -1, -2)"),
    COMPOSITE("outer", "a, b", "ravel(a)[:, None] * ravel(b)"),
    COMPOSITE("count_nonzero", REDUCING, "sum(bool(x), axis, keepdims=keepdims)"),
    COMPOSITE("ptp", REDUCING, "max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims)"),
    /* The parser reads this one itself. Its text is that of the function which it is given. */
    FUNCTION("call", "function, ...", "the results of a named function", .text = NULL),
    COMPOSITE("tril", "x, k=0", "where(" DIAGONAL " <= k, x, zeros((), x.dtype))"),
    COMPOSITE("triu", "x, k=0", "where(" DIAGONAL " >= k, x, zeros((), x.dtype))"),

    FUNCTION("unique", "x", "the distinct values in order, with at most one NaN",
             .text = SORTED "[" IS_START(SORTED, DIFFERS(SORTED) " & ~isnan(" SORTED "[:-1])") "]"),
    FUNCTION("unique_values", "x", "the distinct values in order; each NaN is one",
             .text = VALUES(SORTED)),
    FUNCTION("unique_counts", "x", "(unique_values, how often each occurs)",
             .text = "(" VALUES(SORTED) ", " COUNTS(SORTED) ")"),
    FUNCTION("unique_inverse", "x", "(unique_values, which of them each element is)",
             .text = "(" VALUES(ORDERED) ", " INVERSE ")"),
    FUNCTION("unique_all", "x", "(unique_values, the first index of each, inverse, counts)",
             .text = "(" VALUES(ORDERED) ", " ORDER "[" STARTS(ORDERED) "], " INVERSE
                                                                        ", " COUNTS(ORDERED) ")"),

    LAYER("gelu", "x", "x times the normal distribution function of x",
          WIDE " * 0.5 * (1 + erf(" WIDE " * 0.7071067811865476))"),
    LAYER("gelu_tanh", "x", "gelu, approximated with tanh",
          WIDE " * 0.5 * (1 + tanh(" WIDE " * (0.7978845608028654 + 0.035677408136300125 * " WIDE
               " ** 2)))"),
    LAYER("silu", "x", "x * sigmoid(x)", WIDE " * sigmoid(" WIDE ")"),
    LAYER("softplus", "x", "log(1 + exp(x)), with no overflow",
          "relu(" WIDE ") + log1p(exp(-abs(" WIDE ")))"),
    /* The largest element's term, 1, stays out of the sum, where it would round the others away. */
    LAYER("log_softmax", "x, axis=-1", "log(softmax(x)), with no underflow",
          BELOW_MAX " - log1p(sum(where(" BELOW_MAX " == 0, 0, exp(" BELOW_MAX
                    ")), axis, keepdims=True) + (sum(" BELOW_MAX " == 0, axis, " WIDE
                    ".dtype, keepdims=True) - 1))"),
    LAYER("layer_norm", "x, weight=1, bias=0, *, axis=-1, eps=1e-5",
          "(x - mean) / sqrt(var + eps) * weight + bias",
          "(" WIDE " - mean(" WIDE ", axis, keepdims=True)) / sqrt(var(" WIDE
          ", axis, keepdims=True) + eps) * weight + bias"),
    LAYER("rms_norm", "x, weight=1, *, axis=-1, eps=1e-5", "x / sqrt(mean(x ** 2) + eps) * weight",
          WIDE " / sqrt(mean(" WIDE " ** 2, axis, keepdims=True) + eps) * weight"),
    {0},
};
