/* The expression language's plans and messages. System tests compare its results with NumPy. */
#include "proto/util.h"
#include "tests/unit/plan_rules.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* cmocka has a `fail` of its own. */
#undef fail
#include <cmocka.h>

static long allocations_left = -1;

void *__real_malloc(size_t size);
void *__wrap_malloc(size_t size);
void *__wrap_malloc(size_t size) {
    return allocations_left-- ? __real_malloc(size) : NULL;
}

struct setting {
    int64_t size;  /* of the last axes; 300 unless given */
    double scalar; /* the value of `s` */
    bool on_host;
    uint16_t results_on_host;
    const char *outputs; /* for each result, the first letter of the variable that it overwrites */
    bool is_shifted;     /* those results overlap their variables, but start elsewhere */
    int64_t probed[MAX_PROBED];
    size_t probed_count;
};

/* The first letter of a variable's name gives its type. */
static struct argument argument_for(char letter, const struct setting *setting) {
    int64_t size = setting->size ? setting->size : 300;
    struct argument argument = {.on_host = setting->on_host, .type = {GPUOPS_F32, 2, {size, size}}};
    if (letter == 's')
        return (struct argument){.kind = ARGUMENT_FLOAT, .real = setting->scalar};
    if (strchr("vimu", letter)) {
        argument.type = (struct array_type){GPUOPS_F32, 1, {size}};
        if (letter != 'v')
            argument.type.dtype = letter == 'i'   ? GPUOPS_I64
                                  : letter == 'm' ? GPUOPS_BOOL
                                                  : GPUOPS_U8;
    }
    if (letter == 't')
        argument.type = (struct array_type){GPUOPS_F32, 3, {4, 5, size}};
    for (size_t i = 0; setting->outputs && setting->outputs[i]; i++)
        argument.overlaps |= (uint16_t)((setting->outputs[i] == letter) << i);
    argument.coincides = setting->is_shifted ? 0 : argument.overlaps;
    return argument;
}

static struct plan *try_plan(const char *text, struct setting setting, struct error *error) {
    struct expression *expression;
    if (!expression_parse(text, strlen(text), &expression, error))
        return NULL;
    struct argument arguments[MAX_ARGUMENTS];
    size_t count = expression_variable_count(expression);
    for (size_t i = 0; i < count; i++)
        if (!expression_variable_default(expression, i, &arguments[i]))
            arguments[i] = argument_for(expression_variable(expression, i)[0], &setting);
    struct plan_request request = {
        arguments, setting.results_on_host, setting.probed, setting.probed_count, 0, false};
    struct plan *plan = NULL;
    bool planned = plan_make(expression, &request, &plan, error);
    expression_free(expression);
    const char *broken = planned ? plan_broken_rule(plan, &request, count) : NULL;
    if (broken)
        fail_msg("%.200s breaks the rule %s", text, broken);
    return plan;
}

/* Its steps must be of these kinds. It lasts until the next call. */
static const struct plan *expect(const char *text, struct setting setting, const char *kinds) {
    static const char *const names[STEP_KIND_COUNT] = {
#define STEP(kind, name, ...) #name,
#define SPECIAL_STEP STEP
#include "kernels/steps.def"
    };
    static struct plan *plan;
    struct error error;
    plan_free(plan);
    plan = try_plan(text, setting, &error);
    if (!plan) {
        fail_msg("%.200s: %s", text, error.message);
        abort();
    }
    char found[512] = "";
    for (size_t i = 0; kinds && i < plan->step_count; i++)
        snprintf(found + strlen(found), sizeof found - strlen(found), "%s%s", i ? " " : "",
                 names[plan->steps[i].kind]);
    if (kinds && strcmp(found, kinds) != 0)
        fail_msg("%.200s has the steps '%s', not '%s'", text, found, kinds);
    return plan;
}

static const struct setting device = {0};

static void expect_refusal(const char *text, gpuops_status status, const char *part) {
    struct error error = {0};
    plan_free(try_plan(text, device, &error));
    if (error.status != status || !strstr(error.message, part))
        fail_msg("%.200s gave status %d and '%s', not '%s'", text, error.status, error.message,
                 part);
}

/* `pattern` repeats, with its number in place of each '#'. The last result may be the `head`. */
static const char *repeated(const char *head, const char *pattern, int times, const char *tail) {
    static char text[4 * MAX_EXPRESSION_BYTES];
    char *end = head == text ? strchr(text, 0) : stpcpy(text, head);
    for (int i = 0; i < times; i++)
        for (const char *next = pattern; *next; next++)
            end += *next == '#' ? sprintf(end, "%d", i) : sprintf(end, "%c", *next);
    stpcpy(end, tail);
    return text;
}

static void one_step_and_no_temporary(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"x", "copy"},
        {"x[1:]", "copy"},
        {"x + 1", "map"},
        {"x.T", "map"},
        {"mul2(x)", "map"},
        {"tanh(a * b + 1) * 0.5 + a", "map"},
        {"(exp(a) + v).T[::-2, 3:, None]", "map"},
        {"reshape(a * b, (-1, 3))[:, 1]", "map"},
        {"x.T.reshape(-1)", "map"},
        {"arange(10**9) % 7", "map"},
        {"zeros((3, 4), f16)", "map"},
        {"y = sort(x); x * 2", "map"},
        {"sum(x, axis=0)", "reduce"},
        {"sum((a - b) ** 2)", "reduce"},
        {"nansum(t, axis=(0, -1), keepdims=True)", "reduce"},
        {"argmax(abs(x), 1)", "reduce"},
        {"v @ v2", "reduce"},
        {"cumsum(x)", "scan"},
        {"cumsum(x, axis=0)", "scan"},
        {"sort(x)", "sort"},
        {"topk(x, 10)", "topk"},
        {"topk(x, 10)[1]", "topk"},
        {"softmax(x)", "softmax"},
        {"x[i]", "gather"},
        {"x[:, i]", "gather"},
        {"a @ b", "matmul"},
        {"a @ b.T", "matmul"},
        {"a[:7, 1:].T @ b[:7]", "matmul"},
        {"t @ x", "matmul"},
        {"x @ v", "matmul"},
        {"search(x, v, 5, metric='l2', where=m)", "search"},
        {"search(x[:, 2:9], v[:7], 5, where=(i > 3) & ~m, bias=v, ids=i)", "search"},
        {"concatenate((a + 1, b), axis=1)", "map map"},
        {"x[:0] + 1", ""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(expect(cases[i][0], device, cases[i][1])->temporary_bytes, 0);
}

static void axes_merge_and_sort(void **state) {
    (void)state;
    assert_int_equal(expect("t * 2", device, "map")->steps[0].map.elements.rank, 1);
    assert_int_equal(expect("t + v", device, "map")->steps[0].map.elements.rank, 2);
    assert_int_equal(expect("sum(t.T)", device, "reduce")->steps[0].reduce.elements.rank, 1);
    assert_int_equal(expect("argmax(t.T)", device, "reduce")->steps[0].reduce.elements.rank, 3);
    assert_int_equal(expect("t @ x", device, "matmul")->steps[0].matmul.m, 20);
}

static void work_is_shared(void **state) {
    (void)state;
    const struct plan *plan = expect("exp(x + 1) * exp(x + 1)", device, "map");
    assert_int_equal(plan->steps[0].map.elements.formula.length, 5);
    expect("(x - mean(x, axis=0)) / std(x, axis=0)", device, "reduce map reduce map map");
    expect("y = exp(x); sort(y), cumsum(y)", device, "map sort scan");
    plan = expect("exp(v) * x", device, "map map");
    assert_int_equal(plan->temporary_bytes, 1280);
    expect("broadcast_to(exp(v), x.shape)", device, "map map");
    expect("(v + 1) * x", device, "map");
}

static void long_chains_split_and_reuse_temporaries(void **state) {
    (void)state;
    expect(repeated("x", " + a#", FORMULA_MAX_INPUTS - 1, ""), device, "map");
    expect(repeated("x", " + a#", FORMULA_MAX_INPUTS, ""), device, "map map");
    expect(repeated("x", " + #", FORMULA_MAX_CONSTANTS + 1, ""), device, "map map");
    const struct plan *plan =
        expect(repeated("x", "+1", 8000, ""), (struct setting){.size = 64}, NULL);
    assert_int_equal(plan->step_count, 8000 / FORMULA_MAX_CONSTANTS);
    assert_int_equal(plan->temporary_bytes, sizeof(float[2][64][64]));
    /* Every y is needed twice, far apart, so they outnumber the registers. */
    const char *text = repeated(repeated("", "y# = x + #; ", 14, "("), "y# + ", 14, "x) * (x");
    assert_true(expect(repeated(text, " - y#", 14, ")"), device, NULL)->step_count > 1);
}

static void formulas_depend_on_structure_alone(void **state) {
    (void)state;
    const char *text = "(x - mean(x)) * s + 2 * s2 + arange(len(x))";
    struct error error;
    struct plan *first = try_plan(text, (struct setting){.size = 2, .scalar = 2}, &error);
    const struct plan *second =
        expect(text, (struct setting){.size = 100000, .scalar = 4}, "reduce map map map");
    assert_int_equal(first->step_count, second->step_count);
    for (size_t i = 1; i < first->step_count; i++)
        assert_memory_equal(&first->steps[i].map.elements.formula,
                            &second->steps[i].map.elements.formula, sizeof(struct formula));
    plan_free(first);
    struct formula equal = expect("x * 2 + 2", device, "map")->steps[0].map.elements.formula;
    assert_memory_equal(&equal, &expect("x * 2 + 3", device, "map")->steps[0].map.elements.formula,
                        sizeof equal);
}

static void host_arrays_cross_the_bus_once(void **state) {
    (void)state;
    const struct setting host = {.on_host = true, .results_on_host = 3};
    expect("a * b + 1", host, "map");
    expect("sum(x)", host, "reduce");
    expect("x + v", host, "copy map");
    expect("cumsum(x)", host, "copy scan");
    expect("a @ a.T", host, "copy matmul copy");
    expect("search(x, v, 3)", host, "copy search");
    const struct setting to_host = {.results_on_host = 3};
    expect("search(x, v, 3, where=i % 2 == 1)", to_host, "map search");
    expect("search(x, v, 3, where=isin(i, i[:9]) & m)", to_host, "make_set search");
}

static void outputs_may_be_inputs(void **state) {
    (void)state;
    expect("x * 2 + a.T", (struct setting){.outputs = "x"}, "map");
    expect("x - mean(x)", (struct setting){.outputs = "x"}, "reduce map map");
    expect("x * 2", (struct setting){.outputs = "x", .is_shifted = true}, "map copy");
    expect("x + x.T", (struct setting){.outputs = "x"}, "map copy");
    expect("cumsum(x)", (struct setting){.outputs = "x"}, "scan copy");
    expect("b, a", (struct setting){.outputs = "ab"}, "copy copy copy");
    expect("a + b, a - b", (struct setting){.outputs = "ab"}, "map map copy");
}

static void probes_go_together(void **state) {
    (void)state;
    const char *text = "x[m], v[m], bincount(i), v[v > 0]";
    const struct plan *plan = expect(text, device, "reduce reduce reduce reduce");
    assert_true(plan->is_probe);
    assert_int_equal(plan->result_count, 4);
    plan = expect(text, (struct setting){.probed = {7, 0, 9, 0}, .probed_count = 4},
                  "nonzero gather gather histogram");
    assert_false(plan->is_probe);
    const int64_t lengths[] = {7, 7, 10, 0};
    for (size_t i = 0; i < COUNT_OF(lengths); i++)
        assert_int_equal(plan->results[i].shape[0], lengths[i]);

    text = "y = v[m]; y[y > 0], i[i > 0]";
    assert_int_equal(expect(text, device, NULL)->result_count, 2);
    assert_true(
        expect(text, (struct setting){.probed = {5, 6}, .probed_count = 2}, NULL)->is_probe);
    plan = expect(text, (struct setting){.probed = {5, 6, 2}, .probed_count = 3}, NULL);
    assert_int_equal(plan->results[0].shape[0], 2);
    assert_int_equal(plan->results[1].shape[0], 6);
    assert_false(expect("histogram(x, 4, (0, 1))", device, NULL)->is_probe);
}

static void variables_and_results(void **state) {
    (void)state;
    const char *text =
        "y = e * sum; v, i = topk(y, k); (v, i), topk(y.astype(f32), np.e), nonzero(x)";
    struct expression *expression;
    struct error error;
    assert_true(expression_parse(text, strlen(text), &expression, &error));
    const char *const names[] = {"sum", "k", "x", "e"};
    assert_int_equal(expression_variable_count(expression), COUNT_OF(names));
    assert_int_equal(expression_required_count(expression), 3);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        assert_string_equal(expression_variable(expression, i), names[i]);
    assert_int_equal(expression_result_count(expression), 5);
    expression_free(expression);
}

static void messages_name_the_cause(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "column 1: expected a result"},
        {"x +", "column 4: expected a value, but the text ends"},
        {"(x + 1", "column 7: expected ')'"},
        {"y = x\ny y", "line 2, column 3: expected an operator, not 'y'"},
        {"x and x", "write (a) & (b)"},
        {"0 < x < 1", "column 7: comparisons do not chain"},
        {"x; x", "column 4: only the last statement"},
        {"x * 1e", "column 5: '1e' is not a number"},
        {"x \xc3\x97 2", "column 3: unexpected byte 0xc3"},
        {"1 + sqr(x)", "column 5: unknown function 'sqr'; did you mean 'sqrt'?"},
        {"sum(x, axsi=0)", "has no parameter 'axsi'; did you mean 'axis'?"},
        {"sum(x, 0, axis=0)", "is given 'axis' twice"},
        {"topk(x)", "needs its argument 'k'"},
        {"sqrt(x, x)", "column 9: too many arguments for sqrt(x)"},
        {"astype(x, f23)", "did you mean 'f32'?"},
        {"x.shpe", "did you mean 'shape'?"},
        {"a, b, c = topk(x, 1); a", "cannot unpack 2 values into 3 names"},
        {"a, b = nonzero(x[:0, :0, None]); a", "cannot unpack a tuple of 3 into 2 names"},
        {"x + t", "column 3: add: shapes (300, 300) and (4, 5, 300) do not broadcast"},
        {" vector_add(x, t)", "column 2: add: shapes"},
        {"x @ t", "shapes (300, 300) and (4, 5, 300) do not match"},
        {"x & i", "got f32 and i64"},
        {"u + 256", "256 is out of range for u8"},
        {"i ** -1", "negative power"},
        {"x * (1 / 0)", "column 8: divide: division of a plain number by zero"},
        {"sum(x, axis=2)", "sum: axis 2 is out of range for shape (300, 300)"},
        {"sum(x, axis=(0, -2))", "axis 0 of shape (300, 300) is named twice"},
        {"max(x[:0])", "no value over an empty axis"},
        {"max(a, b)", "use maximum(a, b)"},
        {"x[:, 300]", "column 2: index 300 is out of range for axis 1 of shape (300, 300)"},
        {"t[m]", "a mask of shape (300,) does not match shape (4, 5, 300)"},
        {"x[v]", "an index must be of integers or bools, not an array of f32"},
        {"reshape(v, (7, -1))", "shape (300,) cannot become (7, -1)"},
        {"search(x, v, 1, 'cosin')", "did you mean 'cosine'?"},
        {"search(x, v, 1, where=i)", "where must be bool with shape (300,)"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refusal(cases[i][0], GPUOPS_INVALID, cases[i][1]);
}

static void limits_are_kept(void **state) {
    (void)state;
    const char *opened = repeated("", "(", MAX_EXPRESSION_DEPTH, "x");
    expect(repeated(opened, ")", MAX_EXPRESSION_DEPTH, ""), device, "copy");
    const char *const nests[] = {"(", "-", "x**", "abs(", "x["};
    for (size_t i = 0; i < COUNT_OF(nests); i++)
        expect_refusal(repeated("", nests[i], MAX_EXPRESSION_DEPTH + 1, "x"), GPUOPS_LIMIT,
                       "nests");
    expect(repeated("x", " ", MAX_EXPRESSION_BYTES - 1, ""), device, "copy");
    expect_refusal(repeated("x", " ", MAX_EXPRESSION_BYTES, ""), GPUOPS_LIMIT, "16384 bytes");
    expect_refusal(repeated("x", "+a#", MAX_ARGUMENTS, ""), GPUOPS_LIMIT, "64 variables");
    expect_refusal(repeated("", "x=x,x;", 100, "x"), GPUOPS_LIMIT, "deep");
    expect_refusal(repeated("x", ",x", MAX_RESULTS, ""), GPUOPS_LIMIT, "16 results");
    expect_refusal(repeated("x", ".sort()", MAX_PLAN_STEPS + 1, ""), GPUOPS_LIMIT, "1024 steps");
    expect_refusal(repeated("", "y=v[v>#];", MAX_PROBED + 1, "y"), GPUOPS_LIMIT, "on the data");
    expect_refusal(repeated("y=(1,);", "y=y+y;", 60, "y"), GPUOPS_LIMIT, "too complex");
    expect_refusal(repeated("y=[];", "y=[y,y];", 60, "y"), GPUOPS_LIMIT, "16 axes");
    expect_refusal("zeros((2**40, 2**40))", GPUOPS_LIMIT, "too large");
    expect_refusal("y = arange(2**40); y[:, None] + y", GPUOPS_LIMIT, "too large");
    expect_refusal("x * 9**9**9", GPUOPS_LIMIT, "127 bits");
    expect_refusal("search(x, v, 8193)", GPUOPS_LIMIT, "from 1 to 8192");
}

static void each_allocation_may_fail(void **state) {
    (void)state;
    const char *text = repeated("y = sort(x)", " + std(x * #)", 20, "; y, topk(y, 3)");
    struct plan *plan = NULL;
    long allowed = 0;
    for (struct error error; !plan; allowed++) {
        allocations_left = allowed;
        plan = try_plan(text, device, &error);
        assert_true(plan || error.status == GPUOPS_NO_MEMORY);
    }
    allocations_left = -1;
    assert_true(allowed > 10);
    plan_free(plan);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_step_and_no_temporary),
        cmocka_unit_test(axes_merge_and_sort),
        cmocka_unit_test(work_is_shared),
        cmocka_unit_test(long_chains_split_and_reuse_temporaries),
        cmocka_unit_test(formulas_depend_on_structure_alone),
        cmocka_unit_test(host_arrays_cross_the_bus_once),
        cmocka_unit_test(outputs_may_be_inputs),
        cmocka_unit_test(probes_go_together),
        cmocka_unit_test(variables_and_results),
        cmocka_unit_test(messages_name_the_cause),
        cmocka_unit_test(limits_are_kept),
        cmocka_unit_test(each_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
