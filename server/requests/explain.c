/* The answer to "explain: EXPRESSION": how its plan would run, as text. */
#include "server/requests/run.h"

#include "server/plan/batching.h"

#include <inttypes.h>
#include <stdio.h>

static const char *const step_names[] = {
#define STEP(kind, name, ...) [STEP_##kind] = #name,
#define SPECIAL_STEP STEP
#include "kernels/steps.def"
};

static void print_operand(FILE *file, const struct run *run, const struct operand *operand) {
    size_t result = operand->buffer - run->variable_count;
    if (operand->buffer < run->variable_count)
        fputs(expression_variable(run->program->expression, operand->buffer), file);
    else if (result < run->planned->plan->result_count)
        fprintf(file, "result %zu", result + 1);
    else
        fprintf(file, "temporary at %" PRId64, operand->offset);
}

/* An argument is copied to the device as bytes, whatever it holds. */
static gpuops_dtype shown_dtype(const struct run *run, const struct step *step,
                                const struct operand *operand) {
    bool copies_argument = step->kind == STEP_COPY && step->copy.source.on_host &&
                           step->copy.source.buffer < run->variable_count;
    return copies_argument ? run->arguments[step->copy.source.buffer].type.dtype : operand->dtype;
}

static void print_step(FILE *file, const struct run *run, size_t index) {
    const struct step *step = &run->planned->plan->steps[index];
    const struct prepared *prepared = run->planned->executable->prepared[index];
    fprintf(file, "%4zu  %-10s", index + 1, step_names[step->kind]);
    if (prepared)
        fprintf(file, "%8.1f us", (double)prepared->estimate_ns / MICROSECOND);
    else
        fprintf(file, "%11s", "");
    struct step_operands operands = step_operands(step);
    bool after_inputs = false;
    for (unsigned i = 0; i < operands.count; i++) {
        bool is_output = operands.all[i].traits & IS_OUTPUT;
        fputs(is_output && !after_inputs ? "  -> " : i ? ", " : "  ", file);
        after_inputs = is_output;
        print_operand(file, run, operands.all[i].operand);
        fprintf(file, " (%s)", dtype_name(shown_dtype(run, step, operands.all[i].operand)));
    }
    fputc('\n', file);
}

static void print_plan(FILE *file, const struct run *run) {
    const struct plan *plan = run->planned->plan;
    const struct executable *executable = run->planned->executable;
    for (size_t i = 0; i < plan->step_count; i++)
        print_step(file, run, i);
    if (plan->is_probe)
        fputs("These steps find a shape that depends on the data. The rest is planned then.\n",
              file);
    fprintf(file, "estimate: %.1f us\ntemporaries: %s\n",
            (double)executable->estimate_ns / MICROSECOND, size_text(plan->temporary_bytes).text);

    if (executable->express)
        fputs("express: yes\n", file);
    else
        fprintf(file, "express: no, %s\n", executable->express_obstacle);

    struct cohort_request request = run_cohort_request(run);
    const char *obstacle = cohort_obstacle(&request);
    if (obstacle)
        fprintf(file, "batched: no, %s\n", obstacle);
    else
        fprintf(file, "batched: yes, %swith jobs that have the same shapes%s and named arrays\n",
                executable->first_search < executable->count ? "up to the search, " : "",
                plan->specialised || !batching_takes_numbers(plan) ? ", numbers" : "");
}

OUT_OF_LINE enum job_state run_explain(struct request *request, struct run *run) {
    struct job *job = &request->job;
    char *text = NULL;
    size_t size;
    FILE *file = open_memstream(&text, &size);
    if (file)
        print_plan(file, run);
    if (!file || fclose(file)) {
        free(text);
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    }
    if (request_add_cleanup(request, free, text))
        results_reply_with_text(request, run, text, size);
    return JOB_DONE;
}
