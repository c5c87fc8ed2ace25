/* LoadKernel and Compile, and the daemon's state for users' kernels. */
#include "server/requests/kernels.h"

#include "server/compiler/compiler.h"
#include "server/requests/kernel.h"

#include <string.h>

/* Where there is no GPU to ask. PTX for it runs on every GPU that the toolkit supports. */
#define OLDEST_ARCH "sm_75"

enum {
    /* Changed variables outlive their kernels' handles, as the next kernel may be loaded later. */
    MAX_RELEASED_OWNERS = 8
};

struct loading {
    struct compilation *compilation;
    struct kernel *kernel; /* until the client has it */
};

/* Unloading needs a drained device, so these wait for the next load. */
static struct trusted *released;

static bool take_turn(struct poller *poller) {
    return sandboxes_turn(CONTAINER_OF(poller, struct kernels, poller)->sandboxes);
}

bool kernels_open(struct server *server, struct error *error) {
    struct kernels *kernels = calloc(1, sizeof *kernels);
    if (!kernels || !(kernels->sandboxes = sandboxes_new(&server->allocator, server->events,
                                                         &kernels->poller.busy))) {
        free(kernels);
        return fail_no_memory(error);
    }
    kernels->poller.turn = take_turn;
    engine_add_poller(&server->engine, &kernels->poller);
    server->kernels = kernels;
    return true;
}

static void unload_released(struct backend *backend) {
    for (struct trusted *trusted; (trusted = released); free(trusted)) {
        released = trusted->next_released;
        backend->ops->user_kernel->unload(backend, trusted->loaded);
    }
}

void kernels_close(struct server *server) {
    if (!server->kernels)
        return;
    /* A kernel that is stuck would hold this up for ever. */
    if (!server->engine.fatal_error.status)
        unload_released(server->backend);
    sandboxes_free(server->kernels->sandboxes);
    list_remove(&server->kernels->poller.link);
    free(server->kernels);
    server->kernels = NULL;
}

size_t kernels_sandbox_count(const struct server *server) {
    return server->kernels ? sandboxes_count(server->kernels->sandboxes) : 0;
}

static bool may_use_source(const struct client *client, bool trusted, struct error *error) {
    const struct settings *settings = client->server->settings;
    if (!trusted)
        return settings->user_kernels ||
               fail(error, GPUOPS_DENIED,
                    "the operator has turned users' kernels off (user_kernels in the config)");
    if (!*settings->trusted_folder)
        return fail(error, GPUOPS_DENIED,
                    "there are no trusted kernels: the config names no trusted_folder");
    const struct user_settings *user = settings_user(settings, client->who.uid);
    return (user && user->trusted) ||
           fail(error, GPUOPS_DENIED,
                "uid %u may not use trusted kernels: that takes 'trusted = yes' in its [user] "
                "section of the config",
                client->who.uid);
}

bool kernel_is_permitted(const struct client *client, bool trusted, struct error *error) {
    const struct server *server = client->server;
    if (!may_use_source(client, trusted, error))
        return false;
    if (!server->backend->ops->user_kernel)
        return fail(error, GPUOPS_UNSUPPORTED,
                    "launching a kernel needs a GPU, and this daemon runs on the %s backend",
                    server->backend->ops->name);
    if (!trusted && !server->settings->max_sandboxes)
        return fail(error, GPUOPS_DENIED, "the operator allows no sandbox (max_sandboxes is 0)");
    return server->kernels || fail(error, GPUOPS_UNSUPPORTED, "the daemon is handing over");
}

static uint64_t device_bytes(const struct kernel *kernel) {
    return owner_of(kernel) == kernel ? module_device_bytes(&kernel->base.module) : 0;
}

static void free_kernel(struct kernel *kernel) {
    struct client *client = kernel->client;
    if (kernel->trusted) {
        account_refund(client->account, RESOURCE_DEVICE, device_bytes(kernel));
        kernel->trusted->next_released = released;
        released = kernel->trusted;
    }
    account_refund(client->account, RESOURCE_PINNED, kernel->pinned_bytes);
    sandbox_kernel_free(&kernel->base);
    free(kernel->source.data);
    free(kernel);
}

void kernels_release_owners(struct client *client, size_t keep) {
    for (struct kernel **link = &client->owners, *owner; (owner = *link);) {
        bool is_kept = !owner->references && keep && variables_have_changed(&owner->base.variables);
        keep -= is_kept;
        if (owner->references || is_kept) {
            link = &owner->next_owner;
        } else {
            *link = owner->next_owner;
            free_kernel(owner);
        }
    }
}

static void drop_kernel(void *object) {
    struct kernel *kernel = object, *owner = owner_of(kernel);
    bool is_shared = owner->source.data;
    owner->references--;
    if (kernel != owner || !is_shared)
        free_kernel(kernel);
    if (is_shared)
        kernels_release_owners(owner->client, MAX_RELEASED_OWNERS);
}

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

static void end_loading(struct request *request) {
    const struct loading *loading = request->state;
    account_refund(request->client->account, RESOURCE_DESCRIPTORS, 1);
    if (loading->kernel)
        drop_kernel(loading->kernel);
}

static enum job_state compile(struct request *request, struct compile_request *compile_request,
                              compile_callback *done, job_stage *then) {
    struct server *server = request->client->server;
    struct loading *loading = request->state = request_alloc(request, 1, sizeof *loading);
    /* The source waits for a compiler in a memfd. */
    if (!loading ||
        !account_charge(request->client->account, RESOURCE_DESCRIPTORS, 1, &request->job.error))
        return JOB_DONE;
    request->cleanup = end_loading;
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
    if (!may_use_source(request->client, wanted->source && wanted->source->trusted, &job->error))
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

static bool charge_pinned(struct kernel *kernel, uint64_t bytes, struct error *error) {
    if (!account_charge(kernel->client->account, RESOURCE_PINNED, bytes, error))
        return false;
    kernel->pinned_bytes += bytes;
    return true;
}

static bool can_hold(const struct kernel *owner, const struct kernel *kernel) {
    const struct module *theirs = &owner->base.module, *own = &kernel->base.module;
    return module_signature(theirs)->folder_changed_ns ==
               module_signature(own)->folder_changed_ns &&
           module_symbol_in(own, theirs);
}

/* Finds the kernel an owner, or else makes it one. */
static bool share_variables(struct kernel *kernel, ProtobufCBinaryData source,
                            struct error *error) {
    const Gpuops__Signature *signature = module_signature(&kernel->base.module);
    struct variables *variables = &kernel->base.variables, *copy = NULL;
    if (!signature->n_variables || !source.len)
        return variables_init(variables, signature, NULL, error);
    for (struct kernel *owner = kernel->client->owners; owner; owner = owner->next_owner) {
        if (owner->source.len != source.len ||
            memcmp(owner->source.data, source.data, source.len) != 0)
            continue;
        copy = &owner->base.variables;
        if (can_hold(owner, kernel)) {
            kernel->base.owner = &owner->base;
            owner->references++;
            variables_accept_loss(copy);
            return true;
        }
    }
    if (!charge_pinned(kernel, source.len, error) ||
        !variables_init(variables, signature, copy, error))
        return false;
    if (!(kernel->source.data = malloc(source.len)))
        return fail_no_memory(error);
    memcpy(kernel->source.data, source.data, source.len);
    kernel->source.len = source.len;
    kernel->next_owner = kernel->client->owners;
    kernel->client->owners = kernel;
    return true;
}

/* Also when it fails, *result may be set, and is then to be dropped. */
static bool unpack_kernel(struct client *client, const void *outcome, size_t size,
                          ProtobufCBinaryData source, struct kernel **result, struct error *error) {
    struct kernel *kernel = *result = malloc(sizeof *kernel);
    if (!kernel)
        return fail_no_memory(error);
    *kernel = (struct kernel){.base.owner = &kernel->base, .client = client, .references = 1};
    return charge_pinned(kernel, size, error) &&
           module_unpack(&kernel->base.module, outcome, size, error) &&
           share_variables(kernel, source, error);
}

static void take_kernel(void *context, const struct compiled *compiled) {
    struct request *request = context;
    struct loading *loading = request->state;
    const Gpuops__LoadKernel *wanted = request->message->load_kernel;
    if (!take_messages(request, compiled))
        return;
    uint8_t *packed = malloc(gpuops__source__get_packed_size(wanted->source) + 1);
    if (!packed) {
        (void)fail_no_memory(&request->job.error);
        return;
    }
    ProtobufCBinaryData source = {gpuops__source__pack(wanted->source, packed), packed};
    bool unpacked = unpack_kernel(request->client, compiled->packed, compiled->packed_size, source,
                                  &loading->kernel, &request->job.error);
    free(packed);
    if (!unpacked)
        return;
    /* An owner that was there knows better. How much of each had changed is not known. */
    for (size_t i = 0; loading->kernel->source.data &&
                       i < MIN(wanted->n_changed_variables, (size_t)MAX_VARIABLES);
         i++)
        variables_lose_earlier(&loading->kernel->base.variables, wanted->changed_variables[i], 1);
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
    if (handle_add(request->client, HANDLE_KERNEL, loading->kernel, drop_kernel,
                   &request->reply.handle, &job->error))
        loading->kernel = NULL;
    return JOB_DONE;
}

static bool load_here(struct backend *backend, struct kernel *kernel, struct error *error) {
    struct account *account = kernel->client->account;
    const struct kernel *owner = owner_of(kernel);
    struct kernel_image image = kernel->base.module.image;
    if (owner != kernel) {
        image.owner = owner->trusted->loaded;
        image.symbol = module_symbol_in(&kernel->base.module, &owner->base.module);
    }
    if (!account_charge(account, RESOURCE_DEVICE, device_bytes(kernel), error))
        return false;
    struct trusted *trusted = malloc(sizeof *trusted);
    if (trusted ? backend->ops->user_kernel->load(backend, &image, &trusted->loaded, error)
                : fail_no_memory(error)) {
        kernel->trusted = trusted;
        return true;
    }
    free(trusted);
    account_refund(account, RESOURCE_DEVICE, device_bytes(kernel));
    return false;
}

static bool load_into_daemon(struct kernel *kernel, struct error *error) {
    struct backend *backend = kernel->client->server->backend;
    unload_released(backend);
    /* An owner is kept even if its own load failed or was cancelled. */
    return (owner_of(kernel)->trusted || load_here(backend, owner_of(kernel), error)) &&
           (kernel->trusted || load_here(backend, kernel, error));
}

static enum job_state load_trusted(struct job *job) {
    struct kernel *kernel = ((struct loading *)request_of(job)->state)->kernel;
    return load_into_daemon(kernel, &job->error) ? give_kernel(job) : JOB_DONE;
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

bool kernel_restore(struct client *client, const Gpuops__SavedKernel *saved, struct error *error) {
    struct kernel *kernel;
    uint64_t handle;
    if (!unpack_kernel(client, saved->outcome.data, saved->outcome.len, saved->source, &kernel,
                       error) ||
        (saved->trusted && !load_into_daemon(kernel, error)) ||
        !handle_add(client, HANDLE_KERNEL, kernel, drop_kernel, &handle, error)) {
        if (kernel)
            drop_kernel(kernel);
        return false;
    }
    const Gpuops__Signature *signature = module_signature(&kernel->base.module);
    for (size_t i = 0; i < MIN(saved->n_changed_bytes, signature->n_variables); i++)
        variables_lose_earlier(&kernel->base.owner->variables, signature->variables[i]->spelling,
                               saved->changed_bytes[i]);
    return true;
}
