/* Unpacks a module, and checks all that later code takes for granted in its signature. */
#include "server/compiler/module.h"

#include <stdlib.h>
#include <string.h>

static bool slot_is_valid(const Gpuops__Slot *slot) {
    if (slot->dtype && !dtype_is_valid(slot->dtype))
        return false;
    switch (slot->form) {
    case GPUOPS__SLOT__FORM__POINTER:
        return slot->size == sizeof(uint64_t);
    case GPUOPS__SLOT__FORM__SCALAR:
        return slot->dtype && slot->size == dtype_size((gpuops_dtype)slot->dtype);
    case GPUOPS__SLOT__FORM__INTEGER:
        return slot->size == 1 || slot->size == 2 || slot->size == 4 || slot->size == 8;
    default:
        return slot->form == GPUOPS__SLOT__FORM__OPAQUE || slot->form == GPUOPS__SLOT__FORM__BYTES;
    }
}

static bool take_signature(struct module *module) {
    const Gpuops__Signature *signature = module_signature(module);
    if (!signature || !module->outcome->image.len || signature->n_parameters > MAX_ARGUMENTS ||
        signature->n_variables > MAX_VARIABLES || signature->data_bytes > MAX_ARRAY_BYTES)
        return false;
    for (size_t i = 0; i < signature->n_parameters; i++) {
        const Gpuops__Slot *slot = signature->parameters[i];
        if (!slot_is_valid(slot) || slot->size > MAX_PARAMETER_BYTES - module->parameter_bytes)
            return false;
        module->parameter_sizes[i] = (uint32_t)slot->size;
        module->parameter_bytes += (uint32_t)slot->size;
    }
    for (size_t i = 0; i < signature->n_variables; i++)
        if (!slot_is_valid(signature->variables[i]))
            return false;
    return true;
}

bool module_unpack(struct module *module, const void *bytes, size_t size, struct error *error) {
    *module = (struct module){.outcome = gpuops__outcome__unpack(NULL, size, bytes)};
    if (!module->outcome)
        return fail_no_memory(error);
    if (take_signature(module))
        return true;
    module_free(module);
    return fail(error, GPUOPS_INVALID, "the image's description of its kernel is invalid");
}

void module_free(struct module *module) {
    if (module->outcome)
        gpuops__outcome__free_unpacked(module->outcome, NULL);
    module->outcome = NULL;
}

/* By spelling, since the symbols of an anonymous namespace differ between compilations. */
const char *module_symbol_in(const struct module *module, const struct module *other) {
    const Gpuops__Signature *own = module_signature(module), *theirs = module_signature(other);
    const char *spelling = NULL;
    for (size_t i = 0; i < own->n_kernels; i++)
        if (!strcmp(own->kernels[i]->symbol, own->symbol))
            spelling = own->kernels[i]->spelling;
    for (size_t i = 0; spelling && i < theirs->n_kernels; i++)
        if (!strcmp(theirs->kernels[i]->spelling, spelling))
            return theirs->kernels[i]->symbol;
    return NULL;
}

struct kernel_image module_image(const struct module *module, const struct module *owner,
                                 struct user_kernel *loaded_owner) {
    const Gpuops__Signature *signature = module_signature(module);
    return (struct kernel_image){
        .cubin = module->outcome->image.data,
        .owner = loaded_owner,
        .symbol = owner ? module_symbol_in(module, owner) : signature->symbol,
        .parameter_sizes = module->parameter_sizes,
        .parameter_count = (uint32_t)signature->n_parameters,
        .cooperative = signature->cooperative,
    };
}
