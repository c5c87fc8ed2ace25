/* Launch and Sequence: move the message's data to the device, run the kernels, and bring results
 * back. */
#include "server/base/counters.h"
#include "server/memory/staging.h"
#include "server/requests/kernel.h"
#include "server/requests/kernels.h"
#include "server/requests/launch_arguments.h"
#include "server/requests/named.h"

#include <string.h>

struct launching {
    struct request *request;
    struct bound_launches bound;
    bool trusted;
    uint32_t next_trusted; /* trusted kernels are launched one by one */
    /* Held only for a copy: a kernel may run for long, and staging is short and for everyone. */
    struct buffer *staging;
    uint64_t copy_ends[2];
    struct sandbox_work in_sandbox;
};

static struct launching *launching_of(struct job *job) {
    return request_of(job)->state;
}

static void clean_up(void *object) {
    struct launching *launching = object;
    buffer_drop(launching->staging);
    free(launching->in_sandbox.launch.output);
}

static uint8_t *staged_bytes(const struct launching *launching) {
    return (uint8_t *)(uintptr_t)launching->staging->address;
}

static enum job_state copy(struct job *job, const struct buffer *source,
                           const struct buffer *target, uint64_t size, job_stage *then) {
    struct launching *launching = launching_of(job);
    struct step *step = request_alloc(launching->request, 1, sizeof *step);
    if (!step)
        return JOB_DONE;
    step->kind = STEP_COPY;
    step->copy = (struct copy_step){
        {0, GPUOPS_U8, 0, source->on_host}, {1, GPUOPS_U8, 0, target->on_host}, size};
    launching->copy_ends[0] = source->address;
    launching->copy_ends[1] = target->address;
    return job_run_steps(job, step, 1, launching->copy_ends, then);
}

static enum job_state give_results(struct job *job) {
    const struct launching *launching = launching_of(job);
    for (uint32_t i = 0; i < launching->bound.part_count; i++) {
        const struct inline_part *part = &launching->bound.parts[i];
        if (part->reply && part->size)
            part->reply->data =
                (ProtobufCBinaryData){part->size, staged_bytes(launching) + part->offset};
    }
    return JOB_DONE;
}

static enum job_state download(struct job *job) {
    struct launching *launching = launching_of(job);
    uint64_t size = launching->bound.returned_bytes;
    if (!size)
        return JOB_DONE;
    if (!staging_alloc(job->queue->account, size, &launching->staging, &job->error))
        return JOB_DONE;
    if (!launching->staging)
        return request_await_staging(launching->request, download);
    return copy(job, launching->bound.block, launching->staging, size, give_results);
}

static bool is_news(const struct variable *variable) {
    return variable->changed_bytes && !variable->is_reported;
}

/* The client remembers them, for a daemon that no longer does. */
static enum job_state report_changes(struct job *job) {
    struct request *request = request_of(job);
    Gpuops__Reply *reply = &request->reply;
    const struct bound_launches *bound = &launching_of(job)->bound;
    size_t most = 0;
    for (uint32_t i = 0; i < bound->count; i++) {
        const struct variables *variables = &bound->calls[i].kernel->owner->variables;
        for (size_t j = 0; j < variables_count(variables); j++)
            most += is_news(&variables->each[j]);
    }
    if (most && (!(reply->variables = request_alloc(request, most, sizeof(char *))) ||
                 !(reply->variable_launches = request_alloc(request, most, sizeof(uint32_t)))))
        return JOB_DONE;
    for (uint32_t i = 0; most && i < bound->count; i++) {
        struct variables *variables = &bound->calls[i].kernel->owner->variables;
        for (size_t j = 0; j < variables_count(variables); j++) {
            if (!is_news(&variables->each[j]))
                continue;
            reply->variables[reply->n_variables++] = variables->signature->variables[j]->spelling;
            reply->variable_launches[reply->n_variable_launches++] = i;
            variables->each[j].is_reported = true;
        }
    }
    return download(job);
}

static struct kernel_launch trusted_launch(const struct kernel_call *call) {
    return (struct kernel_launch){
        .kernel = CONTAINER_OF(call->kernel, struct kernel, base)->trusted->loaded,
        .geometry = call->arguments.geometry,
        .parameters = call->arguments.parameters,
        .settings_only = call->arguments.settings_only};
}

static enum job_state run_next_trusted(struct job *job) {
    struct launching *launching = launching_of(job);
    if (launching->next_trusted == launching->bound.count)
        return report_changes(job);
    const struct kernel_call *call = &launching->bound.calls[launching->next_trusted++];
    const struct arguments *arguments = &call->arguments;
    struct variables *variables = &call->kernel->owner->variables;
    struct {
        struct step step;
        struct kernel_launch launch;
        struct kernel_setting settings[MAX_ARGUMENTS];
    } *run = request_alloc(launching->request, 1, sizeof *run);
    if (!run)
        return JOB_DONE;
    variables_note_launch(variables, arguments);
    run->launch = trusted_launch(call);
    run->launch.settings = run->settings;
    for (uint32_t i = 0; i < arguments->binding_count; i++) {
        const struct binding *binding = &arguments->bindings[i];
        uint64_t address = binding->buffer->address + binding->offset;
        if (binding->is_setting)
            run->settings[run->launch.setting_count++] =
                (struct kernel_setting){variables->signature->variables[binding->target]->symbol,
                                        address, binding->size, binding->is_read};
        else
            memcpy(arguments->parameters + binding->target, &address, sizeof address);
    }
    run->step.kind = STEP_LAUNCH;
    run->step.launch = &run->launch;
    return job_run_steps(job, &run->step, 1, launching->copy_ends, run_next_trusted);
}

static enum job_state run_trusted(struct job *job) {
    const struct bound_launches *bound = &launching_of(job)->bound;
    struct backend *backend = request_of(job)->client->server->backend;
    if (!calls_check_variables(bound->calls, bound->count, &job->error))
        return JOB_DONE;
    /* A lone launch is checked as it starts. */
    for (uint32_t i = 0; bound->count > 1 && i < bound->count; i++) {
        struct kernel_launch launch = trusted_launch(&bound->calls[i]);
        if (!launch.settings_only &&
            !backend->ops->user_kernel->check(backend, &launch, &job->error)) {
            launch_error_number(&job->error, i, bound->count);
            return JOB_DONE;
        }
    }
    return run_next_trusted(job);
}

static bool may_read(struct sandbox_launch *launch, const char *name, const struct span *span) {
    const struct client *client =
        CONTAINER_OF(launch, struct launching, in_sandbox.launch)->request->client;
    struct error unused;
    const struct entry *entry =
        catalog_find_readable(client->server->catalog, &client->who, name, &unused);
    return entry && entry->contents.version->buffer.span == span;
}

static enum job_state run_in_sandbox(struct job *job) {
    struct launching *launching = launching_of(job);
    struct sandbox_launch *launch = &launching->in_sandbox.launch;
    launch->calls = launching->bound.calls;
    launch->call_count = launching->bound.count;
    launch->may_read = may_read;
    launching->in_sandbox.text = &launching->request->reply.text;
    return job_run_in_sandbox(job, launching->request->client->server->kernels->executor,
                              &launching->in_sandbox, report_changes);
}

static enum job_state run_kernel(struct job *job) {
    struct launching *launching = launching_of(job);
    buffer_drop(launching->staging);
    launching->staging = NULL;
    for (uint32_t i = 0; i < launching->bound.count; i++)
        counters.kernel_launches += !launching->bound.calls[i].arguments.settings_only;
    return launching->trusted ? run_trusted(job) : run_in_sandbox(job);
}

static enum job_state upload(struct job *job) {
    struct launching *launching = launching_of(job);
    const struct bound_launches *bound = &launching->bound;
    if (!staging_alloc(job->queue->account, bound->block_bytes, &launching->staging, &job->error))
        return JOB_DONE;
    if (!launching->staging)
        return request_await_staging(launching->request, upload);
    /* The gaps too, where staging holds other uids' bytes. */
    memset(staged_bytes(launching), 0, bound->block_bytes);
    for (uint32_t i = 0; i < bound->part_count; i++) {
        const struct inline_part *part = &bound->parts[i];
        if (part->data && part->size)
            memcpy(staged_bytes(launching) + part->offset, part->data, part->size);
    }
    return copy(job, launching->staging, bound->block, bound->block_bytes, run_kernel);
}

static enum job_state bind_and_launch(struct job *job) {
    struct launching *launching = launching_of(job);
    if (!launches_bind(launching->request, &launching->bound))
        return request_restart_or_fail(launching->request);
    if (job->transaction && !transaction_write_in_place(job->transaction))
        return JOB_DONE;
    return launching->bound.block ? upload(job) : run_kernel(job);
}

struct used_names {
    const char *names[MAX_ARGUMENTS];
    bool written[MAX_ARGUMENTS];
    size_t count, written_count;
};

/* A kernel may write the named arrays that it is given, but for those that it takes as const. */
static bool add_names(struct used_names *used, const Gpuops__Launch *launch,
                      const Gpuops__Signature *signature, struct error *error) {
    for (size_t i = 0, number = 0; i < launch->n_args; i++) {
        const Gpuops__Value *value = launch->args[i];
        bool is_parameter = !*value->name && number++ < signature->n_parameters;
        if (value->place_case != GPUOPS__VALUE__PLACE_NAMED)
            continue;
        size_t at = 0;
        while (at < used->count && strcmp(used->names[at], value->named) != 0)
            at++;
        if (at == MAX_ARGUMENTS)
            return fail(error, GPUOPS_LIMIT, "a sequence may use %d named arrays", MAX_ARGUMENTS);
        if (at == used->count) {
            used->names[used->count++] = value->named;
            used->written[at] = false;
        }
        if (is_parameter && !used->written[at] &&
            !strstr(signature->parameters[number - 1]->spelling, " const*")) {
            used->written[at] = true;
            used->written_count++;
        }
    }
    return true;
}

static enum job_state lock_names(struct job *job) {
    const struct bound_launches *bound = &launching_of(job)->bound;
    struct used_names used;
    used.count = used.written_count = 0;
    for (uint32_t i = 0; i < bound->count; i++)
        if (!add_names(&used, bound->messages[i], module_signature(&bound->calls[i].kernel->module),
                       &job->error))
            return JOB_DONE;
    if (!used.written_count)
        return bind_and_launch(job);
    if (!named_begin(request_of(job), used.written_count, used.count))
        return request_restart_or_fail(request_of(job));
    /* The writes first, since one name can be spelt in two ways. */
    for (size_t i = 0; i < used.count; i++)
        if (used.written[i])
            transaction_add_write_in_place(job->transaction, used.names[i]);
    for (size_t i = 0; i < used.count; i++)
        transaction_add_read(job->transaction, used.names[i]);
    return transaction_lock(job->transaction, bind_and_launch);
}

static bool find_kernel(struct launching *launching, uint32_t index, struct error *error) {
    struct client *client = launching->request->client;
    const Gpuops__Launch *launch = launching->bound.messages[index];
    struct kernel *kernel = handle_find(client, HANDLE_KERNEL, launch->program, error);
    if (!kernel || (!index && !kernel_is_permitted(client, kernel->trusted, error)))
        return false;
    if (index && launching->trusted != (kernel->trusted != NULL))
        return fail(error, GPUOPS_INVALID, "a sequence's kernels must be all trusted, or none");
    if (launch->n_args > MAX_ARGUMENTS)
        return fail(error, GPUOPS_LIMIT, "a launch may have %d arguments and symbols, not %zu",
                    MAX_ARGUMENTS, launch->n_args);
    launching->trusted = kernel->trusted;
    launching->bound.calls[index].kernel = &kernel->base;
    return true;
}

static bool find_kernels(struct launching *launching, struct error *error) {
    const Gpuops__Request *message = launching->request->message;
    struct bound_launches *bound = &launching->bound;
    bool is_sequence = message->kind_case == GPUOPS__REQUEST__KIND_SEQUENCE;
    size_t count = is_sequence ? message->sequence->n_launches : 1;
    if (!count || count > MAX_LAUNCHES)
        return fail(error, count ? GPUOPS_LIMIT : GPUOPS_INVALID,
                    "a sequence has 1 to %d launches, not %zu", MAX_LAUNCHES, count);
    bound->messages = is_sequence ? message->sequence->launches : &message->launch;
    bound->count = (uint32_t)count;
    if (!(bound->calls = request_alloc(launching->request, count, sizeof *bound->calls)))
        return false;
    for (uint32_t i = 0; i < bound->count; i++)
        if (!find_kernel(launching, i, error)) {
            launch_error_number(error, i, bound->count);
            return false;
        }
    return true;
}

enum job_state handle_launch(struct job *job) {
    struct request *request = request_of(job);
    const struct server *server = request->client->server;
    const struct settings *settings = server->settings;
    struct launching *launching = request->state = request_alloc(request, 1, sizeof *launching);
    if (!launching || !request_add_cleanup(request, clean_up, launching))
        return JOB_DONE;
    launching->request = request;
    if (!find_kernels(launching, &job->error))
        return JOB_DONE;
    uint64_t asked_ms = request->message->deadline_ms ?: settings->kernel_deadline_ms;
    uint64_t deadline_ms = MIN(MIN(asked_ms, settings->max_kernel_deadline_ms), UINT32_MAX);
    launching->in_sandbox.deadline_ms = deadline_ms;
    job_limit(job, server->engine.now_ns + deadline_ms * MILLISECOND);
    return lock_names(job);
}
