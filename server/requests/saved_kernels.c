/* A client's kernels and their variables in a handover. */
#include "server/requests/saved_kernels.h"

#include <string.h>

/* Between a trusted kernel's variable and its saved value. */
static bool copy_trusted(struct kernel *owner, struct variable *variable, bool to_device,
                         struct error *error) {
    struct backend *backend = owner->client->server->backend;
    const struct variables *variables = &owner->base.variables;
    struct variable_copy copy = {
        .symbol = variables->signature->variables[variable - variables->each]->symbol,
        .size = variable->saved.size,
        .memory = variable->saved.bytes,
        .to_device = to_device,
    };
    return backend->ops->user_kernel->copy_variable(backend, owner->trusted->loaded, &copy, error);
}

static void read_trusted(struct kernel *owner) {
    struct variables *variables = &owner->base.variables;
    struct error unused;
    variables_begin_saving(variables);
    for (struct variable *variable; (variable = variables_next_to_read(variables));)
        if (copy_trusted(owner, variable, false, &unused))
            variable->saved.read_bytes = variable->saved.size;
        else
            variable_free_saved(variables, variable);
}

static bool write_trusted(struct kernel *owner, struct error *error) {
    struct variables *variables = &owner->base.variables;
    for (struct variable *variable; (variable = variables_next_to_write(variables));) {
        if (!copy_trusted(owner, variable, true, error))
            return false;
        variable_free_saved(variables, variable);
    }
    return true;
}

static void save_variable(const struct variable *variable, Gpuops__SavedVariable *saved) {
    gpuops__saved_variable__init(saved);
    saved->changed_bytes = variable->changed_bytes;
    saved->lost_bytes = variable->lost_bytes;
    saved->loss = variable->loss;
    if (variable->saved.size && variable->saved.read_bytes == variable->saved.size) {
        saved->value = (ProtobufCBinaryData){variable->saved.size, variable->saved.bytes};
    } else if (variable->changed_bytes > variable->lost_bytes) {
        saved->lost_bytes = variable->changed_bytes;
        saved->loss = LOSS_NOT_SAVED;
    }
}

static bool save_owner(struct kernel *owner, struct saving *saving, Gpuops__SavedOwner **result) {
    const struct variables *variables = &owner->base.variables;
    size_t count = variables_count(variables);
    Gpuops__SavedOwner *saved = *result = saving_alloc(saving, 1, sizeof *saved);
    Gpuops__SavedVariable *each = saving_alloc(saving, count, sizeof *each);
    if (!saved || !each)
        return false;
    gpuops__saved_owner__init(saved);
    saved->trusted = owner->trusted != NULL;
    saved->source = owner->source;
    saved->has_refused = variables->has_refused;
    saved->n_variables = count;
    if (!(saved->variables = saving_alloc(saving, count, sizeof(Gpuops__SavedVariable *))))
        return false;
    if (owner->trusted)
        read_trusted(owner);
    for (size_t i = 0; i < count; i++)
        save_variable(&variables->each[i], saved->variables[i] = &each[i]);
    return saving_pack(saving, &owner->base.module.outcome->base, &saved->outcome);
}

bool kernel_owners_save(struct client *client, struct saving *saving, Gpuops__SavedClient *saved) {
    size_t count = 0;
    for (const struct kernel *owner = client->owners; owner; owner = owner->next_owner)
        count++;
    if (!(saved->owners = saving_alloc(saving, count, sizeof(Gpuops__SavedOwner *))))
        return false;
    for (struct kernel *owner = client->owners; owner; owner = owner->next_owner)
        if (!save_owner(owner, saving, &saved->owners[saved->n_owners++]))
            return false;
    return true;
}

bool kernel_save(struct kernel *kernel, struct saving *saving, Gpuops__SavedKernel **result) {
    Gpuops__SavedKernel *saved = *result = saving_alloc(saving, 1, sizeof *saved);
    if (!saved)
        return false;
    gpuops__saved_kernel__init(saved);
    saved->trusted = kernel->trusted != NULL;
    uint32_t number = 1;
    for (const struct kernel *owner = kernel->client->owners; owner;
         owner = owner->next_owner, number++)
        if (owner == owner_of(kernel))
            saved->owner = number;
    return (saved->owner && owner_of(kernel) == kernel) ||
           saving_pack(saving, &kernel->base.module.outcome->base, &saved->outcome);
}

static bool restore_variables(struct variables *variables, const Gpuops__SavedOwner *saved,
                              struct error *error) {
    variables->has_refused = saved->has_refused;
    for (size_t i = 0; i < MIN(saved->n_variables, variables_count(variables)); i++) {
        const Gpuops__SavedVariable *from = saved->variables[i];
        struct variable *variable = &variables->each[i];
        variable->changed_bytes = from->changed_bytes;
        variable->lost_bytes = from->lost_bytes;
        variable->loss = from->loss < LOSS_COUNT ? (enum loss)from->loss : LOSS_EARLIER_IMAGE;
        if (!from->value.len)
            continue;
        if (!variable_allocate_saved(variables, variable, from->value.len))
            return fail_no_memory(error);
        memcpy(variable->saved.bytes, from->value.data, from->value.len);
        variable->saved.read_bytes = from->value.len;
    }
    return true;
}

static bool restore_owner(struct client *client, const Gpuops__SavedOwner *saved,
                          struct error *error) {
    struct kernel *owner;
    if (!kernel_new(client, saved->outcome, &owner, error) ||
        !kernel_become_owner(owner, saved->source, error)) {
        if (owner)
            kernel_drop(owner);
        return false;
    }
    /* The client's list keeps it, until its handles come. */
    owner->references = 0;
    return restore_variables(&owner->base.variables, saved, error) &&
           (!saved->trusted || (kernel_load_trusted(owner, error) && write_trusted(owner, error)));
}

bool kernel_owners_restore(struct client *client, const Gpuops__SavedClient *saved,
                           struct error *error) {
    for (size_t i = saved->n_owners; i--;)
        if (!restore_owner(client, saved->owners[i], error))
            return false;
    return true;
}

/* Also when this fails, *result may be set, and is then to be dropped. */
static bool make_kernel(struct client *client, const Gpuops__SavedKernel *saved,
                        struct kernel **result, struct error *error) {
    struct kernel *owner = saved->owner ? client->owners : NULL;
    for (uint32_t number = 1; owner && number < saved->owner; number++)
        owner = owner->next_owner;
    if (owner && !saved->outcome.len) {
        owner->references++;
        *result = owner;
        return true;
    }
    if (!kernel_new(client, saved->outcome, result, error))
        return false;
    if (!owner)
        return kernel_become_owner(*result, (ProtobufCBinaryData){0}, error);
    kernel_set_owner(*result, owner);
    return true;
}

bool kernel_restore(struct client *client, const Gpuops__SavedKernel *saved, struct error *error) {
    struct kernel *kernel;
    uint64_t handle;
    if (make_kernel(client, saved, &kernel, error) &&
        (!saved->trusted || kernel_load_trusted(kernel, error)) &&
        handle_add(client, HANDLE_KERNEL, kernel, kernel_drop, &handle, error))
        return true;
    if (kernel)
        kernel_drop(kernel);
    return false;
}
