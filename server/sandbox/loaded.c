/* The daemon's record of the kernels that one sandbox has loaded. */
#include "server/sandbox/loaded.h"

void sandbox_kernel_free(struct sandbox_kernel *kernel) {
    if (kernel->loaded)
        loaded_retire(kernel->loaded, LOSS_EARLIER_IMAGE);
    variables_free(&kernel->variables);
    module_free(&kernel->module);
}

bool calls_check_variables(const struct kernel_call *calls, uint32_t count, struct error *error) {
    for (uint32_t i = 0; i < count; i++)
        variables_begin_check(&calls[i].kernel->owner->variables);
    for (uint32_t i = 0; i < count; i++)
        if (!variables_check_launch(&calls[i].kernel->owner->variables, &calls[i].arguments,
                                    error)) {
            launch_error_number(error, i, count);
            return false;
        }
    return true;
}

void loaded_init(struct loaded_kernels *all, struct account *account, struct event *unload_due) {
    *all = (struct loaded_kernels){.account = account, .unload_due = unload_due};
    list_init(&all->in_use);
    list_init(&all->to_unload);
}

bool loaded_add(struct loaded_kernels *all, struct sandbox_kernel *kernel, uint64_t id,
                struct error *error) {
    uint64_t bytes = kernel->owner == kernel ? module_device_bytes(&kernel->module) : 0;
    if (!account_charge(all->account, RESOURCE_DEVICE, bytes, error))
        return false;
    if (!(kernel->loaded = malloc(sizeof *kernel->loaded))) {
        account_refund(all->account, RESOURCE_DEVICE, bytes);
        return fail_no_memory(error);
    }
    *kernel->loaded =
        (struct loaded_kernel){.all = all, .kernel = kernel, .id = id, .charged_bytes = bytes};
    list_append(&all->in_use, &kernel->loaded->link);
    return true;
}

struct loaded_kernel *loaded_find(struct loaded_kernels *all, uint64_t id) {
    LIST_FOR_EACH (struct loaded_kernel, loaded, &all->in_use, link)
        if (loaded->id == id)
            return loaded;
    return NULL;
}

void loaded_retire(struct loaded_kernel *loaded, enum loss loss) {
    variables_note_unload(&loaded->kernel->variables, loss);
    loaded->kernel->loaded = NULL;
    loaded->kernel = NULL;
    list_remove(&loaded->link);
    list_append(&loaded->all->to_unload, &loaded->link);
    event_active(loaded->all->unload_due, 0, 0);
}

void loaded_remove(struct loaded_kernel *loaded) {
    if (loaded->kernel)
        loaded_retire(loaded, LOSS_SANDBOX_ENDED);
    account_refund(loaded->all->account, RESOURCE_DEVICE, loaded->charged_bytes);
    list_remove(&loaded->link);
    free(loaded);
}

void loaded_remove_all(struct loaded_kernels *all) {
    LIST_FOR_EACH (struct loaded_kernel, loaded, &all->in_use, link)
        loaded_remove(loaded);
    LIST_FOR_EACH (struct loaded_kernel, loaded, &all->to_unload, link)
        loaded_remove(loaded);
}
