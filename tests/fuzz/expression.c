/* Parses and plans any text, answers its probes, holds each plan to the rules of step.h, and makes
 * a batch of it. */
#include "proto/util.h"
#include "server/plan/batching.h"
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

/* Arrays on the host are each job's own. The daemon batches no plan of huge ones. */
static void check_batch(const struct plan *plan, const struct argument *arguments, size_t count,
                        size_t twist) {
    uint64_t own_bytes[MAX_ARGUMENTS], largest = plan->temporary_bytes;
    for (size_t i = 0; i < count; i++) {
        bool is_array = arguments[i].kind == ARGUMENT_ARRAY;
        uint64_t bytes = is_array ? array_type_bytes(&arguments[i].type) : 0;
        own_bytes[i] = arguments[i].on_host ? bytes : 0;
        largest = MAX(largest, bytes);
    }
    for (size_t i = 0; i < plan->result_count; i++)
        largest = MAX(largest, array_type_bytes(&plan->results[i]));
    struct batch_request request = {plan,
                                    0,
                                    count,
                                    own_bytes,
                                    !batching_takes_numbers(plan),
                                    BATCH_SIZES[twist % BATCH_SIZE_COUNT]};
    while (request.step_count < plan->step_count &&
           plan->steps[request.step_count].kind != STEP_SEARCH)
        request.step_count++;
    struct batch_plan *batch = largest <= 1 << 20 ? batch_plan_make(&request) : NULL;
    for (size_t i = 0; batch && i < batch->input_count + batch->output_count; i++) {
        const struct batch_array *it = &batch->arrays[i];
        REQUIRE(it->offset + (batch->size - 1) * it->job_stride + it->bytes <= batch->arena_bytes);
    }
    for (size_t i = 0; batch && i < batch->step_count; i++) {
        struct step_operands operands = step_operands(&batch->steps[i]);
        for (unsigned j = 0; j < operands.count; j++) {
            const struct operand *it = operands.all[j].operand;
            REQUIRE(it->buffer != batch->arena_buffer ||
                    (uint64_t)it->offset <= batch->arena_bytes);
        }
    }
    batch_plan_free(batch);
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
        if (!is_probe)
            check_batch(plan, arguments, count, size);
        plan_free(plan);
    }
    expression_free(expression);
    return 0;
}
