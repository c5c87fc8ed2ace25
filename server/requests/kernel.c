/* A client's kernel: its memory, the kernels that share its variables, and loading a trusted one.
 */
#include "server/requests/kernel.h"

#include <string.h>

enum {
    /* Changed variables outlive their kernels' handles, as the next kernel may be loaded later. */
    MAX_RELEASED_OWNERS = 8
};

/* Unloading needs a drained device, so these wait for the next load. */
static struct trusted *released;

void kernel_unload_released(struct backend *backend) {
    for (struct trusted *trusted; (trusted = released); free(trusted)) {
        released = trusted->next_released;
        backend->ops->user_kernel->unload(backend, trusted->loaded);
    }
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

void kernel_free_unused_owners(struct client *client, size_t keep) {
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

void kernel_drop(void *object) {
    struct kernel *kernel = object, *owner = owner_of(kernel);
    bool is_shared = owner->source.data;
    owner->references--;
    if (kernel != owner || !is_shared)
        free_kernel(kernel);
    if (is_shared)
        kernel_free_unused_owners(owner->client, MAX_RELEASED_OWNERS);
}

static bool charge_pinned(struct kernel *kernel, uint64_t bytes, struct error *error) {
    if (!account_charge(kernel->client->account, RESOURCE_PINNED, bytes, error))
        return false;
    kernel->pinned_bytes += bytes;
    return true;
}

static bool can_own(const struct kernel *owner, const struct kernel *kernel) {
    const struct module *theirs = &owner->base.module, *own = &kernel->base.module;
    return module_signature(theirs)->folder_changed_ns ==
               module_signature(own)->folder_changed_ns &&
           module_is_in(own, theirs);
}

bool kernel_new(struct client *client, ProtobufCBinaryData outcome, struct kernel **result,
                struct error *error) {
    struct kernel *kernel = *result = malloc(sizeof *kernel);
    if (!kernel)
        return fail_no_memory(error);
    *kernel = (struct kernel){.base.owner = &kernel->base, .client = client, .references = 1};
    return charge_pinned(kernel, outcome.len, error) &&
           module_unpack(&kernel->base.module, outcome.data, outcome.len, error);
}

/* The first owner of that source, from this one on; or null. */
static struct kernel *next_of_source(struct kernel *owner, ProtobufCBinaryData source) {
    while (owner && (owner->source.len != source.len ||
                     memcmp(owner->source.data, source.data, source.len) != 0))
        owner = owner->next_owner;
    return owner;
}

struct kernel *kernel_find_owner(const struct kernel *kernel, ProtobufCBinaryData source) {
    struct kernel *owner = next_of_source(kernel->client->owners, source);
    while (owner && !can_own(owner, kernel))
        owner = next_of_source(owner->next_owner, source);
    return owner;
}

void kernel_set_owner(struct kernel *kernel, struct kernel *owner) {
    kernel->base.owner = &owner->base;
    owner->references++;
}

bool kernel_become_owner(struct kernel *kernel, ProtobufCBinaryData source, struct error *error) {
    struct client *client = kernel->client;
    const Gpuops__Signature *signature = module_signature(&kernel->base.module);
    struct kernel *copy = next_of_source(client->owners, source);
    if (!kernel->base.module.outcome->image.len)
        return fail(error, GPUOPS_INVALID, "the kernel has no image");
    if (!variables_init(&kernel->base.variables, signature, client->account,
                        copy ? &copy->base.variables : NULL, error))
        return false;
    if (!signature->n_variables && !module_is_whole(&kernel->base.module))
        return true;
    if (!charge_pinned(kernel, source.len, error))
        return false;
    if (!(kernel->source.data = malloc(source.len)))
        return fail_no_memory(error);
    memcpy(kernel->source.data, source.data, source.len);
    kernel->source.len = source.len;
    kernel->next_owner = client->owners;
    client->owners = kernel;
    return true;
}

static bool load_here(struct backend *backend, struct kernel *kernel, struct error *error) {
    struct account *account = kernel->client->account;
    const struct kernel *owner = owner_of(kernel);
    struct kernel_image image =
        owner == kernel
            ? module_image(&kernel->base.module, NULL, NULL)
            : module_image(&kernel->base.module, &owner->base.module, owner->trusted->loaded);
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

bool kernel_load_trusted(struct kernel *kernel, struct error *error) {
    struct backend *backend = kernel->client->server->backend;
    kernel_unload_released(backend);
    /* An owner is kept even if its own load failed or was cancelled. */
    return (owner_of(kernel)->trusted || load_here(backend, owner_of(kernel), error)) &&
           (kernel->trusted || load_here(backend, kernel, error));
}
