/* Parses and plans any text, answers its probes, and holds each plan to the rules of step.h. */
#include "proto/util.h"
#include "tests/fuzz/fuzz.h"
#include "tests/unit/plan_rules.h"

/* The first letter of a variable's name gives its shape, and the last one its dtype. */
static struct argument argument_for(const char *name, size_t twist) {
    static const struct array_type shapes[] = {
        {.rank = 2, .shape = {6, 6}},    {.rank = 1, .shape = {6}},
        {.rank = 3, .shape = {2, 1, 6}}, {.rank = 0},
        {.rank = 2, .shape = {0, 6}},    {.rank = 2, .shape = {1 << 20, 1 << 20}},
    };
    const char *last = name;
    while (last[1])
        last++;
    if (name[0] == 'k')
        return (struct argument){.kind = ARGUMENT_INT, .integer = *last - 'h'};
    struct argument argument = {.type = shapes[(size_t)name[0] % COUNT_OF(shapes)],
                                .on_host = twist & 1,
                                .overlaps = twist & 6,
                                .coincides = twist & 2};
    argument.type.dtype = (gpuops_dtype)(GPUOPS_BOOL + *last % GPUOPS_F64);
    return argument;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const int64_t answers[] = {0, 3, 0, 1, 6, -1, INT64_MAX};
    struct expression *expression;
    struct error error = {0};
    if (!expression_parse((const char *)data, size, &expression, &error)) {
        REQUIRE(error.status && error.message[0]);
        return 0;
    }
    struct argument arguments[MAX_ARGUMENTS];
    size_t count = expression_variable_count(expression);
    for (size_t i = 0; i < count; i++)
        if (!expression_variable_default(expression, i, &arguments[i]))
            arguments[i] = argument_for(expression_variable(expression, i), size + i);
    int64_t probed[MAX_PROBED];
    struct plan_request request = {arguments, (uint16_t)size, probed, 0, 0, false};
    for (size_t i = 0; size % 2 && i < count; i++)
        request.free_variables |= (uint64_t)(arguments[i].kind != ARGUMENT_ARRAY) << i;
    struct plan *plan;
    for (bool is_probe = true; is_probe && plan_make(expression, &request, &plan, &error);) {
        const char *broken = plan_broken_rule(plan, &request, count);
        if (broken)
            fprintf(stderr, "the plan breaks the rule %s\n", broken);
        REQUIRE(!broken);
        is_probe = plan->is_probe;
        REQUIRE(is_probe
                    ? plan->result_count && plan->result_count + request.probed_count <= MAX_PROBED
                    : plan->result_count == expression_result_count(expression));
        for (size_t i = 0; is_probe && i < plan->result_count; i++, request.probed_count++)
            probed[request.probed_count] =
                answers[(size + request.probed_count) % COUNT_OF(answers)];
        plan_free(plan);
    }
    expression_free(expression);
    return 0;
}
