/* The verbs that evaluate: run, eval, explain and search. */
#include "client/ctl/evaluate.h"

#include "client/ctl/collections.h"
#include "client/ctl/input.h"
#include "client/ctl/output.h"
#include "client/ctl/session.h"
#include "client/ctl/variables.h"
#include "client/ctl/verbs.h"

#include <string.h>

static struct words words_after(struct words words, size_t skipped) {
    return (struct words){words.items + skipped, words.count - skipped};
}

static void evaluate(const char *expression, struct words variables) {
    gpuops_job_options options = job_options();
    gpuops_program *program = NULL;
    check(gpuops_prepare(connection(), expression, &program));
    size_t result_count = gpuops_program_result_count(program);
    gpuops_value *results = output_results(result_count);
    struct bound bound = variables_bind(expression, variables);
    output_guard_names(results, result_count);
    if (bound.expression != expression)
        check(gpuops_prepare(connection(), bound.expression, &program));
    check(gpuops_run(program, bound.values, bound.count, results, result_count, &options));
    output_deliver_groups(results, result_count, bound.groups);
}

void verb_eval(struct words operands) {
    evaluate(operands.items[0], words_after(operands, 1));
}

void verb_explain(struct words operands) {
    struct bound bound = variables_bind(operands.items[0], words_after(operands, 1));
    gpuops_value text = {.kind = GPUOPS_NEW_HOST};
    gpuops_view view;
    check(gpuops_eval(connection(), text_of("explain:%s", bound.expression), bound.values,
                      bound.count, &text, 1, NULL));
    check(gpuops_array_view(text.as.array, &view));
    fwrite(view.data, 1, (size_t)view.shape[0], stdout);
    gpuops_array_free(text.as.array);
}

void verb_run(struct words operands) {
    struct words inputs = words_after(operands, 1);
    const char *call = text_of("%s(", operands.items[0]);
    for (size_t i = 0; i < inputs.count; i++) {
        call = text_of("%s%sinput%zu", call, i ? ", " : "", i + 1);
        inputs.items[i] = text_of("input%zu=%s", i + 1, inputs.items[i]);
    }
    evaluate(text_of("%s)", call), inputs);
}

/* Null if the option is not given. */
static const gpuops_value *value_for_each_row(const char *spec, gpuops_dtype text_dtype) {
    if (!spec)
        return NULL;
    gpuops_value *value = allocate(1, sizeof *value);
    *value = input_array(spec, text_dtype);
    return value;
}

gpuops_search_options search_options(struct words variables) {
    if (variables.count && !option_text(OPTION_WHERE))
        die(EXIT_USAGE, "\"%s\" would be a variable of --where, which is not given",
            variables.items[0]);
    int metric = option_choice(OPTION_METRIC);
    gpuops_job_options *job = allocate(1, sizeof *job);
    *job = job_options();
    struct bound where = variables_bind(option_text(OPTION_WHERE), variables);
    return (gpuops_search_options){
        .size = sizeof(gpuops_search_options),
        .metric = metric < 0 ? GPUOPS_DOT : (gpuops_metric)metric,
        .where = where.expression,
        .where_args = where.values,
        .where_arg_count = where.count,
        .job = job,
        .bias = value_for_each_row(option_text(OPTION_BIAS), GPUOPS_F32),
        .ids = value_for_each_row(option_text(OPTION_IDS), 0),
        .columns = option_count(OPTION_PREFIX, 1, UINT32_MAX, 0),
    };
}

void verb_search(struct words operands) {
    option_required(OPTION_K);
    uint32_t k = (uint32_t)option_count(OPTION_K, 1, UINT32_MAX, 0);
    gpuops_value *results = output_results(2);
    const char *name = input_name(operands.items[0]);
    gpuops_search_options options = search_options(words_after(operands, 2));
    gpuops_value rows = gpuops_named(NULL, name);
    gpuops_value queries =
        input_array(operands.items[1], options.metric == GPUOPS_HAMMING ? GPUOPS_U8 : GPUOPS_F32);
    if (option_text(OPTION_COLUMN) || option_text(OPTION_SELECT) || is_collection(name)) {
        search_records(name, &queries, k, &options);
        return;
    }
    output_guard_names(results, 2);
    check(gpuops_search(connection(), &rows, &queries, k, results, &options));
    output_deliver(results, 2);
}
