/* Launch: moves the message's data to the device, runs the kernel, and brings results back. */
#include "server/base/counters.h"
#include "server/memory/staging.h"
#include "server/requests/kernel.h"
#include "server/requests/kernels.h"
#include "server/requests/launch_arguments.h"
#include "server/requests/named.h"

#include <string.h>

struct launching {
    struct request *request;
    struct kernel *kernel;
    struct bound_launch bound;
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

/* The client remembers them, for a daemon that no longer does. */
static enum job_state report_changes(struct job *job) {
    struct request *request = request_of(job);
    Gpuops__Reply *reply = &request->reply;
    struct variables *variables = &launching_of(job)->kernel->base.owner->variables;
    size_t count = variables->signature->n_variables;
    for (size_t i = 0; i < count; i++) {
        struct variable *variable = &variables->each[i];
        if (!variable->changed_bytes || variable->is_reported)
            continue;
        if (!reply->variables &&
            !(reply->variables = request_alloc(request, count, sizeof(char *))))
            return JOB_DONE;
        reply->variables[reply->n_variables++] = variables->signature->variables[i]->spelling;
        variable->is_reported = true;
    }
    return download(job);
}

static enum job_state run_trusted(struct job *job) {
    struct launching *launching = launching_of(job);
    const struct arguments *arguments = &launching->bound.arguments;
    struct variables *variables = &launching->kernel->base.owner->variables;
    const Gpuops__Signature *signature = variables->signature;
    struct {
        struct step step;
        struct kernel_launch launch;
        struct kernel_setting settings[MAX_ARGUMENTS];
    } *run = request_alloc(launching->request, 1, sizeof *run);
    if (!run || !variables_note_launch(variables, arguments, &job->error))
        return JOB_DONE;
    run->launch = (struct kernel_launch){launching->kernel->trusted->loaded, arguments->geometry,
                                         arguments->parameters, run->settings, 0};
    for (uint32_t i = 0; i < arguments->binding_count; i++) {
        const struct binding *binding = &arguments->bindings[i];
        uint64_t address = binding->buffer->address + binding->offset;
        if (binding->is_setting)
            run->settings[run->launch.setting_count++] = (struct kernel_setting){
                signature->variables[binding->target]->symbol, address, binding->size};
        else
            memcpy(arguments->parameters + binding->target, &address, sizeof address);
    }
    run->step.kind = STEP_LAUNCH;
    run->step.launch = &run->launch;
    return job_run_steps(job, &run->step, 1, launching->copy_ends, report_changes);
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
    launch->kernel = &launching->kernel->base;
    launch->arguments = &launching->bound.arguments;
    launch->may_read = may_read;
    launching->in_sandbox.text = &launching->request->reply.text;
    return job_run_in_sandbox(job, launching->request->client->server->kernels->executor,
                              &launching->in_sandbox, report_changes);
}

static enum job_state run_kernel(struct job *job) {
    struct launching *launching = launching_of(job);
    buffer_drop(launching->staging);
    launching->staging = NULL;
    counters.kernel_launches++;
    return launching->kernel->trusted ? run_trusted(job) : run_in_sandbox(job);
}

static enum job_state upload(struct job *job) {
    struct launching *launching = launching_of(job);
    const struct bound_launch *bound = &launching->bound;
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
    if (!launch_bind(launching->request, &launching->kernel->base, &launching->bound))
        return request_restart_or_fail(launching->request);
    if (job->transaction && !transaction_write_in_place(job->transaction))
        return JOB_DONE;
    return launching->bound.block ? upload(job) : run_kernel(job);
}

/* A kernel may write the named arrays that it is given, but for those that it takes as const. */
static enum job_state lock_names(struct job *job, const Gpuops__Signature *signature) {
    const Gpuops__Launch *launch = request_of(job)->message->launch;
    for (size_t i = 0, number = 0; i < launch->n_args && number < signature->n_parameters; i++) {
        const Gpuops__Value *value = launch->args[i];
        if (*value->name)
            continue;
        const char *type = signature->parameters[number++]->spelling;
        if (value->place_case != GPUOPS__VALUE__PLACE_NAMED || strstr(type, " const*"))
            continue;
        if (!job->transaction &&
            !named_begin(request_of(job), signature->n_parameters, launch->n_args))
            return request_restart_or_fail(request_of(job));
        transaction_add_write_in_place(job->transaction, value->named);
    }
    if (!job->transaction)
        return bind_and_launch(job);
    named_add_reads(request_of(job), launch->args, launch->n_args);
    return transaction_lock(job->transaction, bind_and_launch);
}

enum job_state handle_launch(struct job *job) {
    struct request *request = request_of(job);
    struct client *client = request->client;
    const struct settings *settings = client->server->settings;
    struct kernel *kernel =
        handle_find(client, HANDLE_KERNEL, request->message->launch->program, &job->error);
    if (!kernel || !kernel_is_permitted(client, kernel->trusted, &job->error))
        return JOB_DONE;
    struct launching *launching = request->state = request_alloc(request, 1, sizeof *launching);
    if (!launching || !request_add_cleanup(request, clean_up, launching))
        return JOB_DONE;
    launching->request = request;
    launching->kernel = kernel;
    uint64_t asked_ms = request->message->deadline_ms ?: settings->kernel_deadline_ms;
    uint64_t deadline_ms = MIN(MIN(asked_ms, settings->max_kernel_deadline_ms), UINT32_MAX);
    launching->in_sandbox.deadline_ms = deadline_ms;
    job_limit(job, client->server->engine.now_ns + deadline_ms * MILLISECOND);
    return lock_names(job, module_signature(&kernel->base.module));
}
