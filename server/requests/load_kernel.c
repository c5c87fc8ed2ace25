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
    const struct loading *loading = object;
    if (loading->kernel)
        kernel_drop(loading->kernel);
}

/* Null on failure. */
static struct loading *begin_loading(struct request *request) {
    struct loading *loading = request->state = request_alloc(request, 1, sizeof *loading);
    return loading && request_add_cleanup(request, end_loading, loading) ? loading : NULL;
}

static void refund_descriptor(void *account) {
    account_refund(account, RESOURCE_DESCRIPTORS, 1);
}

static enum job_state compile(struct request *request, struct compile_request *compile_request,
                              compile_callback *done, job_stage *then) {
    struct server *server = request->client->server;
    struct loading *loading = begin_loading(request);
    /* The source waits for a compiler in a memfd. */
    if (!loading ||
        !account_charge(request->client->account, RESOURCE_DESCRIPTORS, 1, &request->job.error) ||
        !request_add_cleanup(request, refund_descriptor, request->client->account))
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

static bool list_parameters(struct request *request, const Gpuops__Signature *signature) {
    for (size_t i = 0; i < signature->n_parameters; i++) {
        Gpuops__Value *value = request_reply_value(request, NULL);
        if (!value)
            return false;
        value->dtype = signature->parameters[i]->dtype;
    }
    return true;
}

/* Bytes, where the image does not say. */
static bool variable_type(const Gpuops__Slot *slot, struct array_type *type, struct error *error) {
    struct error unused;
    if (array_type_init(type, slot->element, slot->n_shape, slot->shape, &unused) &&
        array_type_bytes(type) == slot->size)
        return true;
    gpuops_dtype dtype = slot->dtype ? (gpuops_dtype)slot->dtype : GPUOPS_U8;
    int64_t length = (int64_t)(slot->size / dtype_size(dtype));
    return array_type_init(type, dtype, slot->form != GPUOPS__SLOT__FORM__SCALAR, &length, error);
}

static bool list_contents(struct request *request, const Gpuops__Signature *signature) {
    Gpuops__Reply *reply = &request->reply;
    if (!(reply->kernels = request_alloc(request, signature->n_kernels + 1, sizeof(char *))))
        return false;
    for (size_t i = 0; i < signature->n_kernels; i++)
        reply->kernels[reply->n_kernels++] = signature->kernels[i]->name;
    for (size_t i = 0; i < signature->n_variables; i++) {
        const Gpuops__Slot *slot = signature->variables[i];
        struct array_type type;
        Gpuops__Value *value;
        if (!*slot->name)
            continue;
        if (!variable_type(slot, &type, &request->job.error) ||
            !(value = request_reply_value(request, &type)))
            return false;
        value->name = slot->name;
    }
    return true;
}

static enum job_state give_kernel(struct job *job) {
    struct request *request = request_of(job);
    struct loading *loading = request->state;
    const struct module *module = &loading->kernel->base.module;
    const Gpuops__Signature *signature = module_signature(module);
    if ((module_is_whole(module) ? list_contents(request, signature)
                                 : list_parameters(request, signature)) &&
        handle_add(request->client, HANDLE_KERNEL, loading->kernel, kernel_drop,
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

static enum job_state take_from_module(struct job *job, const Gpuops__LoadKernel *wanted) {
    struct request *request = request_of(job);
    struct client *client = request->client;
    struct kernel *whole = handle_find(client, HANDLE_KERNEL, wanted->module, &job->error);
    if (!whole || !kernel_is_permitted(client, whole->trusted, &job->error))
        return JOB_DONE;
    if (!module_is_whole(&whole->base.module) || wanted->source || wanted->as_module)
        return job_fail(job, GPUOPS_INVALID,
                        "`module` takes a module's handle, and goes with `kernel` alone");
    struct loading *loading = begin_loading(request);
    ProtobufCBinaryData outcome;
    if (!loading || !module_pack_kernel(&whole->base.module, wanted->kernel, &outcome, &job->error))
        return JOB_DONE;
    bool made = kernel_new(client, outcome, &loading->kernel, &job->error);
    free(outcome.data);
    if (!made)
        return JOB_DONE;
    if (!module_symbol_in(&loading->kernel->base.module, &owner_of(whole)->base.module))
        return job_fail(job, GPUOPS_INVALID, "the image's description of its kernel is invalid");
    kernel_set_owner(loading->kernel, owner_of(whole));
    return whole->trusted ? await_drain(job) : give_kernel(job);
}

enum job_state handle_load_kernel(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__LoadKernel *wanted = request->message->load_kernel;
    if (wanted->module)
        return take_from_module(job, wanted);
    bool trusted = wanted->source && wanted->source->trusted;
    if (!kernel_is_permitted(request->client, trusted, &job->error))
        return JOB_DONE;
    struct compile_request compile_request = {.source = wanted->source,
                                              .kernel = wanted->as_module ? NULL : wanted->kernel,
                                              .as_module = wanted->as_module,
                                              .arch =
                                                  request->client->server->backend->device.arch};
    return compile(request, &compile_request, take_kernel, trusted ? await_drain : give_kernel);
}
