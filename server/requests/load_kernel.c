/* LoadKernel and Compile. */
#include "server/compiler/compiler.h"
#include "server/requests/kernel.h"
#include "server/requests/kernels.h"
#include "server/requests/request.h"

#include <string.h>

/* Where there is no GPU to ask. PTX for it runs on every GPU that the toolkit supports. */
#define OLDEST_ARCH "sm_75"

struct loading {
    struct compilation *compilation;
    struct kernel *kernel; /* until the client has it */
};

static void *request_copy(struct request *request, const void *bytes, size_t size) {
    void *copy = request_alloc(request, size + 1, 1);
    return copy && size ? memcpy(copy, bytes, size) : copy;
}

/* Ends the park. True if there is an image. */
static bool take_messages(struct request *request, const struct compiled *compiled) {
    struct loading *loading = request->state;
    loading->compilation = NULL;
    job_resume(&request->job);
    char *log = request_copy(request, compiled->log, strlen(compiled->log));
    if (!log)
        return false;
    request->reply.text = log;
    if (compiled->error.status)
        request->job.error = compiled->error;
    return !compiled->error.status;
}

static void abandon(struct job *job) {
    struct loading *loading = request_of(job)->state;
    compilation_abandon(loading->compilation);
    loading->compilation = NULL;
    job_resume(job);
}

static void end_loading(void *object) {
    const struct request *request = object;
    const struct loading *loading = request->state;
    account_refund(request->client->account, RESOURCE_DESCRIPTORS, 1);
    if (loading->kernel)
        kernel_drop(loading->kernel);
}

static enum job_state compile(struct request *request, struct compile_request *compile_request,
                              compile_callback *done, job_stage *then) {
    struct server *server = request->client->server;
    struct loading *loading = request->state = request_alloc(request, 1, sizeof *loading);
    /* The source waits for a compiler in a memfd. */
    if (!loading ||
        !account_charge(request->client->account, RESOURCE_DESCRIPTORS, 1, &request->job.error) ||
        !request_add_cleanup(request, end_loading, request))
        return JOB_DONE;
    compile_request->uid = request->client->who.uid;
    compile_request->trusted_folder = server->settings->trusted_folder;
    loading->compilation =
        compiler_start(server->compiler, compile_request, done, request, &request->job.error);
    return loading->compilation ? job_park(&request->job, "compile", abandon, then) : JOB_DONE;
}

static void take_image(void *context, const struct compiled *compiled) {
    struct request *request = context;
    uint8_t *image = take_messages(request, compiled)
                         ? request_copy(request, compiled->image, compiled->image_size)
                         : NULL;
    if (image)
        request->reply.image = (ProtobufCBinaryData){compiled->image_size, image};
}

enum job_state handle_compile(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__Compile *wanted = request->message->compile;
    const char *own_arch = request->client->server->backend->device.arch;
    if (!kernel_source_is_permitted(request->client, wanted->source && wanted->source->trusted,
                                    &job->error))
        return JOB_DONE;
    if ((unsigned)wanted->format > GPUOPS_CUBIN)
        return job_fail(job, GPUOPS_INVALID, "unknown format %d", wanted->format);
    struct compile_request compile_request = {.source = wanted->source,
                                              .format = (gpuops_format)wanted->format,
                                              .arch = *wanted->arch ? wanted->arch : own_arch};
    if (!*compile_request.arch && compile_request.format == GPUOPS_CUBIN)
        return job_fail(
            job, GPUOPS_INVALID,
            "the daemon has no GPU, so a cubin needs an architecture: --arch sm_90, say");
    if (!*compile_request.arch)
        compile_request.arch = OLDEST_ARCH;
    return compile(request, &compile_request, take_image, job_succeed);
}

static bool share_variables(struct kernel *kernel, const Gpuops__LoadKernel *wanted,
                            struct error *error) {
    CLEANUP(free_pointer)
    uint8_t *packed = malloc(gpuops__source__get_packed_size(wanted->source) + 1);
    if (!packed)
        return fail_no_memory(error);
    ProtobufCBinaryData source = {gpuops__source__pack(wanted->source, packed), packed};
    struct kernel *owner = kernel_find_owner(kernel, source);
    if (owner) {
        kernel_set_owner(kernel, owner);
        variables_accept_loss(&owner->base.variables);
        return true;
    }
    if (!kernel_become_owner(kernel, source, error))
        return false;
    for (size_t i = 0; i < MIN(wanted->n_changed_variables, (size_t)MAX_VARIABLES); i++)
        variables_lose_earlier(&kernel->base.variables, wanted->changed_variables[i]);
    return true;
}

static void take_kernel(void *context, const struct compiled *compiled) {
    struct request *request = context;
    struct loading *loading = request->state;
    struct error *error = &request->job.error;
    ProtobufCBinaryData outcome = {compiled->packed_size, (uint8_t *)compiled->packed};
    if (take_messages(request, compiled) &&
        kernel_new(request->client, outcome, &loading->kernel, error))
        share_variables(loading->kernel, request->message->load_kernel, error);
}

static enum job_state give_kernel(struct job *job) {
    struct request *request = request_of(job);
    struct loading *loading = request->state;
    const Gpuops__Signature *signature = module_signature(&loading->kernel->base.module);
    for (size_t i = 0; i < signature->n_parameters; i++) {
        Gpuops__Value *value = request_reply_value(request, NULL);
        if (!value)
            return JOB_DONE;
        value->dtype = signature->parameters[i]->dtype;
    }
    if (handle_add(request->client, HANDLE_KERNEL, loading->kernel, kernel_drop,
                   &request->reply.handle, &job->error))
        loading->kernel = NULL;
    return JOB_DONE;
}

static enum job_state load_trusted(struct job *job) {
    struct kernel *kernel = ((struct loading *)request_of(job)->state)->kernel;
    return kernel_load_trusted(kernel, &job->error) ? give_kernel(job) : JOB_DONE;
}

static enum job_state await_drain(struct job *job) {
    return job_defer(job, true, load_trusted);
}

enum job_state handle_load_kernel(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__LoadKernel *wanted = request->message->load_kernel;
    bool trusted = wanted->source && wanted->source->trusted;
    if (!kernel_is_permitted(request->client, trusted, &job->error))
        return JOB_DONE;
    struct compile_request compile_request = {.source = wanted->source,
                                              .kernel = wanted->kernel,
                                              .arch =
                                                  request->client->server->backend->device.arch};
    return compile(request, &compile_request, take_kernel, trusted ? await_drain : give_kernel);
}
