/* Prepare and Run: binds an expression's arguments, plans, probes where needed, and runs. */
#include "server/requests/run.h"

#include "server/catalog/catalog.h"
#include "server/plan/language/spelling.h"
#include "server/requests/bundles.h"

#include <string.h>

static void drop_cached(void *cached) {
    cached_drop(cached);
}

enum job_state handle_prepare(struct job *job) {
    struct request *request = request_of(job);
    struct program *program;
    if (!plans_parse(request->client->server->plans, request->message->prepare->expression,
                     &program, &job->error))
        return JOB_DONE;
    Gpuops__Reply *reply = &request->reply;
    reply->n_variables = expression_required_count(program->expression);
    reply->result_count =
        program->explains ? 1 : (uint32_t)expression_result_count(program->expression);
    reply->variables = request_alloc(request, reply->n_variables, sizeof *reply->variables);
    for (size_t i = 0; reply->variables && i < reply->n_variables; i++)
        reply->variables[i] = (char *)expression_variable(program->expression, i);
    if (!reply->variables || !handle_add(request->client, HANDLE_EXPRESSION, program, drop_cached,
                                         &reply->handle, &job->error))
        cached_drop(program);
    return JOB_DONE;
}

/* Sets *found to null if it is not given. */
static OUT_OF_LINE bool find_by_name(const Gpuops__Run *message,
                                     const struct expression *expression, size_t variable,
                                     const Gpuops__Value **found, struct error *error) {
    *found = NULL;
    const char *name = expression_variable(expression, variable);
    for (size_t i = 0; i < message->n_args; i++) {
        if (message->args[i]->name[0] != name[0] || strcmp(message->args[i]->name, name) != 0)
            continue;
        if (*found)
            return fail(error, GPUOPS_INVALID, "the variable '%s' is given twice", name);
        *found = message->args[i];
    }
    return true;
}

static bool check_spare_arguments(const Gpuops__Run *message, const struct expression *expression,
                                  struct error *error) {
    if (message->n_args == expression_required_count(expression))
        return true;
    for (size_t i = 0; i < message->n_args; i++)
        if (!expression_check_spare(expression, message->args[i]->name, error))
            return false;
    return true;
}

static bool refuse_missing(const Gpuops__Run *message, const char *name, struct error *error) {
    struct spelling spelling = spelling_start(name, strlen(name));
    for (size_t i = 0; i < message->n_args; i++)
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): protobuf-c leaves no element null
        spelling_offer(&spelling, message->args[i]->name);
    return fail(error, GPUOPS_INVALID, "no value is given for '%s'%s", name,
                spelling_hint(&spelling).text);
}

/* Gives false with no error if the header has to be read first. */
static bool bind_header(struct request *request, struct run *run, const struct array *array,
                        uint64_t serial, struct argument *argument) {
    struct bundle_header *header = plans_find_header(request->client->server->plans, serial);
    if (!header) {
        if ((run->unread = request_alloc(request, 1, sizeof *run->unread))) {
            run->unread->array = *array;
            run->unread->serial = serial;
        }
        return false;
    }
    argument->bundle = &header->bundle;
    run->header_weight += header->cached.weight;
    return request_add_cleanup(request, drop_cached, header) &&
           (run->header_weight <= MAX_HEADER_WEIGHT ||
            fail(&request->job.error, GPUOPS_LIMIT,
                 "the parsed headers of one request's bundles may take %s",
                 size_text(MAX_HEADER_WEIGHT).text));
}

/* w["key"], after w. */
static OUT_OF_LINE bool bind_member(struct request *request, struct run *run, size_t variable) {
    const struct expression *expression = run->program->expression;
    size_t parent = expression_member_parent(expression, variable);
    const char *key = expression_variable(expression, variable);
    if (run->arguments[parent].part == PART_COLLECTION)
        return run_bind_column(request, run, variable, parent);
    const struct bundle *bundle = run->arguments[parent].bundle;
    if (!bundle)
        return fail(
            &request->job.error, GPUOPS_INVALID,
            "'%s' is indexed by the string '%.200s', but it is no named bundle or collection",
            expression_variable(expression, parent), key);
    const struct member *member = bundle_find(bundle, key, &request->job.error);
    if (!member)
        return false;
    run->arguments[variable].type = member->type;
    run->named_variables |= 1ULL << variable;
    run->buffers[variable] = run->buffers[parent] + member->offset;
    return true;
}

static INLINE void set_array(struct run *run, size_t variable, const struct array *array,
                             uint64_t size) {
    struct argument *argument = &run->arguments[variable];
    argument->on_host = array->buffer->on_host;
    argument->type = array->type;
    results_note_overlaps(run, array, size, argument);
    run->buffers[variable] = array_address(array);
}

static OUT_OF_LINE bool bind_name(struct request *request, struct run *run, size_t variable,
                                  const Gpuops__Value *value) {
    if (strchr(value->named, ':'))
        return run_bind_stored_name(request, run, variable, value->named);
    struct array array;
    const struct contents *contents;
    if (!request_named(request, value, &array, &contents))
        return run_bind_collection(request, run, variable, value->named);
    if (name_kind_is_bundle(contents->kind) &&
        !bind_header(request, run, &array, contents->version->serial, &run->arguments[variable]))
        return false;
    run->named_variables |= 1ULL << variable;
    set_array(run, variable, &array, array_type_bytes(&array.type));
    return true;
}

static OUT_OF_LINE bool bind_absent(struct request *request, struct run *run, size_t variable) {
    const Gpuops__Run *message = request->message->run;
    const struct expression *expression = run->program->expression;
    const char *name = expression_variable(expression, variable);
    if (message->collection[0] && variable < expression_required_count(expression))
        return run_bind_stored_column(request, run, variable, message->collection, name);
    return expression_variable_default(expression, variable, &run->arguments[variable]) ||
           refuse_missing(message, name, &request->job.error);
}

/* Its argument is still zero. */
static INLINE bool bind_argument(struct request *request, struct run *run, size_t variable,
                                 const Gpuops__Value *value) {
    struct argument *argument = &run->arguments[variable];
    switch (value->place_case) {
    case GPUOPS__VALUE__PLACE_INTEGER:
        argument->kind = ARGUMENT_INT;
        argument->integer = value->integer;
        return true;
    case GPUOPS__VALUE__PLACE_NATURAL:
        argument->kind = ARGUMENT_UINT;
        argument->natural = value->natural;
        return true;
    case GPUOPS__VALUE__PLACE_REAL:
        argument->kind = ARGUMENT_FLOAT;
        argument->real = value->real;
        return true;
    case GPUOPS__VALUE__PLACE_TRUTH:
        argument->kind = ARGUMENT_TRUTH;
        argument->truth = value->truth;
        return true;
    case GPUOPS__VALUE__PLACE_NAMED:
        return bind_name(request, run, variable, value);
    default:
        break;
    }
    struct array array;
    uint64_t size;
    if (!request_sized_array(request, value, &array, &size))
        return false;
    set_array(run, variable, &array, size);
    return true;
}

static void clean_up(void *object) {
    struct request *request = object;
    struct run *run = request->state;
    if (request->job.error.status)
        results_take_back(request, run);
    if (run->planning)
        task_release(&run->planning->task);
    buffer_drop(run->temporary);
    cached_drop(run->cohort);
    cached_drop(run->planned);
    cached_drop(run->program);
}

/* Gives a reference, or null. */
static struct program *find_program(struct request *request) {
    const Gpuops__Run *message = request->message->run;
    struct error *error = &request->job.error;
    struct program *program;
    if (message->what_case == GPUOPS__RUN__WHAT_EXPRESSION)
        return plans_parse(request->client->server->plans, message->expression, &program, error)
                   ? program
                   : NULL;
    program = handle_find(request->client, HANDLE_EXPRESSION, message->program, error);
    return program ? cached_hold(program) : NULL;
}

/* Takes the reference. The run's lists follow it, and binding fills in its results and buffers. */
static struct run *new_run(struct request *request, struct program *program) {
    size_t variable_count = expression_variable_count(program->expression);
    size_t result_count = expression_result_count(program->expression);
    struct run *run =
        arena_alloc(&request->arena, sizeof *run + result_count * sizeof *run->results +
                                         variable_count * sizeof *run->arguments +
                                         plan_buffer_count(variable_count) * sizeof *run->buffers);
    if (!run) {
        cached_drop(program);
        (void)fail_no_memory(&request->job.error);
        return NULL;
    }
    ZERO(run);
    request->state = run;
    run->program = program;
    run->variable_count = variable_count;
    run->result_count = result_count;
    run->results = (struct result *)(run + 1);
    run->plan_request.arguments = run->arguments = (struct argument *)(run->results + result_count);
    run->buffers = (uint64_t *)(run->arguments + variable_count);
    for (size_t i = 0; i < variable_count; i++)
        ZERO(&run->arguments[i]);
    return request_add_cleanup(request, clean_up, request) ? run : NULL;
}

static INLINE bool bind_all(struct request *request, struct run *run) {
    const Gpuops__Run *message = request->message->run;
    const struct expression *expression = run->program->expression;
    struct error *error = &request->job.error;
    if (!results_bind(request, run))
        return false;
    size_t required = expression_required_count(expression);
    size_t named_count = expression_named_count(expression);
    bool is_in_order = message->n_args && !message->args[0]->name[0];
    if (is_in_order && message->n_args != required)
        return fail(error, GPUOPS_INVALID, "the expression takes %zu arguments, not %zu", required,
                    message->n_args);
    for (size_t variable = 0; variable < named_count; variable++) {
        const Gpuops__Value *value = NULL;
        if (is_in_order && variable < required)
            value = message->args[variable];
        else if (!is_in_order && !find_by_name(message, expression, variable, &value, error))
            return false;
        if (value ? !bind_argument(request, run, variable, value)
                  : !bind_absent(request, run, variable))
            return false;
    }
    for (size_t variable = named_count; variable < run->variable_count; variable++)
        if (!bind_member(request, run, variable))
            return false;
    return message->collection[0] ? run_check_filter_values(request, run)
                                  : check_spare_arguments(message, expression, error);
}

static INLINE bool find_plan(struct request *request, struct run *run) {
    struct cached_plan *found;
    if (!plans_find(request->client->server->plans, run->program, &run->plan_request, run->buffers,
                    &run->planning, &found, &request->job.error))
        return false;
    cached_drop(run->planned);
    run->planned = found;
    return true;
}

/* Each of a probe's results has an aligned place of its own. */
enum {
    PROBE_STRIDE = ARRAY_ALIGNMENT / sizeof(int64_t)
};

static OUT_OF_LINE bool place_probe(struct request *request, struct run *run) {
    const struct plan *plan = run->planned->plan;
    if (run->plan_request.probed_count + plan->result_count > MAX_PROBED)
        return fail(&request->job.error, GPUOPS_LIMIT,
                    "an expression may have at most %d shapes and checks that depend on data",
                    MAX_PROBED);
    if (!run->probed) {
        struct array output;
        const struct array_type type = {GPUOPS_I64, 1, {MAX_RESULTS * PROBE_STRIDE}};
        run->plan_request.probed = run->probed =
            request_alloc(request, MAX_PROBED, sizeof(int64_t));
        if (!run->probed || !request_staged_array(request, &type, &output))
            return false;
        run->probe_output = (const int64_t *)(uintptr_t)array_address(&output);
    }
    for (size_t i = 0; i < plan->result_count; i++)
        run->buffers[run->variable_count + i] = (uintptr_t)&run->probe_output[i * PROBE_STRIDE];
    return true;
}

static job_stage plan_and_run;

static enum job_state after_probe(struct job *job) {
    struct run *run = request_of(job)->state;
    for (size_t i = 0; i < run->planned->plan->result_count; i++)
        run->probed[run->plan_request.probed_count++] = run->probe_output[i * PROBE_STRIDE];
    /* Through the loop, so that a chain of probes neither nests nor keeps others waiting. */
    job_resume(job);
    return job_park(job, "planning", NULL, plan_and_run);
}

static enum job_state deliver(struct job *job) {
    struct request *request = request_of(job);
    return results_deliver(request, request->state);
}

static bool place_temporaries(struct request *request, struct run *run) {
    const struct plan *plan = run->planned->plan;
    buffer_drop(run->temporary);
    run->temporary = NULL;
    if (!plan->temporary_bytes || job_would_run_express(&request->job, run->planned->executable))
        return true;
    if (!job_alloc(&request->job, PURPOSE_SCRATCH, plan->temporary_bytes, &run->temporary))
        return request_block_on_memory(request);
    run->buffers[run->variable_count + plan->result_count] = run->temporary->address;
    return true;
}

/* An early job that cannot join a batch or a pass, for whatever reason, starts over later. */
static enum job_state restart_or_fail(struct request *request) {
    if (job_is_early(&request->job)) {
        request->lacks_staging = false;
        request_block(request, &request->job.queue->advanced, "its turn");
    }
    return request_restart_or_fail(request);
}

static void let_next_start(struct job *job) {
    if (!job->transaction && !request_of(job)->client->has_twin_regions)
        job_let_next_start(job);
}

static enum job_state run_in_batch(struct job *job, struct run *run) {
    let_next_start(job);
    return job_run_in_batch(job, &run->cohort->batches, run->planned->executable, run->buffers,
                            deliver);
}

static enum job_state await_plan(struct request *request, struct run *run) {
    struct job *job = &request->job;
    if (run->planning)
        return job_await_task(job, &run->planning->task, "planning", plan_and_run);
    return job->error.status ? restart_or_fail(request)
                             : job_wait(job, plans_queue(request->client->server->plans),
                                        "planning", plan_and_run);
}

static enum job_state plan_and_run(struct job *job) {
    struct request *request = request_of(job);
    struct run *run = request->state;
    do {
        if (!find_plan(request, run))
            return await_plan(request, run);
    } while (!run->planned->plan->is_probe && results_spill(run));
    if (run->program->explains)
        return run_explain(request, run);
    const struct plan *plan = run->planned->plan;
    if (!(plan->is_probe ? place_probe(request, run) : results_place(request, run)) ||
        !place_temporaries(request, run))
        return restart_or_fail(request);
    if (run_joins_batch(request, run))
        return run_in_batch(job, run);
    if (run_shares_search_pass(job, run))
        let_next_start(job);
    else if (job_is_early(job))
        return restart_or_fail(request);
    return job_run(job, run->planned->executable, run->buffers,
                   plan->is_probe ? after_probe : deliver);
}

static enum job_state bind_and_run(struct job *job) {
    struct request *request = request_of(job);
    struct program *program = find_program(request);
    struct run *run = program ? new_run(request, program) : NULL;
    if (!run)
        return restart_or_fail(request);
    if (bind_all(request, run))
        return plan_and_run(job);
    return run->unread && !job_is_early(job)
               ? bundle_find_header(request, &run->unread->array, run->unread->serial)
               : restart_or_fail(request);
}

bool run_may_start_early(const Gpuops__Request *message) {
    return message->kind_case == GPUOPS__REQUEST__KIND_RUN && !results_named_count(message->run);
}

enum job_state handle_run(struct job *job) {
    struct request *request = request_of(job);
    if (request->message->run->n_args > MAX_ARGUMENTS)
        return job_fail(job, GPUOPS_LIMIT, "a job takes at most %d arguments, not %zu",
                        MAX_ARGUMENTS, request->message->run->n_args);
    return results_named_count(request->message->run) ? results_lock_names(request, bind_and_run)
                                                      : bind_and_run(job);
}
