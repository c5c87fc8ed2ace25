/* Unpacks a module, and checks all that later code takes for granted in its signature. */
#include "server/compiler/module.h"

#include "server/compiler/kernel_names.h"

#include <stdlib.h>
#include <string.h>

static bool slot_is_valid(const Gpuops__Slot *slot) {
    if ((slot->dtype && !dtype_is_valid(slot->dtype)) ||
        (slot->element && !dtype_is_valid(slot->element)))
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
    if (!signature || signature->n_parameters > MAX_ARGUMENTS ||
        (module_is_whole(module) &&
         (signature->n_parameters || signature->n_entries != signature->n_kernels ||
          signature->n_kernels > MAX_MODULE_KERNELS)) ||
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

bool signature_check_parameter_count(const Gpuops__Signature *signature, struct error *error) {
    return signature->n_parameters <= MAX_ARGUMENTS ||
           fail(error, GPUOPS_LIMIT, "the kernel's parameters are over the limit of %d",
                MAX_ARGUMENTS);
}

bool module_pack_kernel(const struct module *whole, const char *name, ProtobufCBinaryData *packed,
                        struct error *error) {
    const Gpuops__Signature *all = module_signature(whole);
    size_t index = 0;
    if (!kernel_name_check(name, error) || !kernel_name_find(all, name, &index, error) ||
        !signature_check_parameter_count(all->entries[index], error))
        return false;
    Gpuops__Signature own = *all->entries[index];
    own.cooperative = all->cooperative;
    own.folder_changed_ns = all->folder_changed_ns;
    own.n_kernels = 1;
    own.kernels = &all->kernels[index];
    Gpuops__Outcome outcome = GPUOPS__OUTCOME__INIT;
    outcome.signature = &own;
    if (!(packed->data = malloc(gpuops__outcome__get_packed_size(&outcome))))
        return fail_no_memory(error);
    packed->len = gpuops__outcome__pack(&outcome, packed->data);
    return true;
}

void module_free(struct module *module) {
    if (module->outcome)
        gpuops__outcome__free_unpacked(module->outcome, NULL);
    module->outcome = NULL;
}

/* By spelling, since the symbols of an anonymous namespace differ between compilations. Two
 * compilations mostly list their kernels in the same order, so the search begins at `start`. */
static const char *symbol_spelt(const Gpuops__Signature *signature, const char *spelling,
                                size_t start) {
    for (size_t i = 0; i < signature->n_kernels; i++) {
        const Gpuops__Slot *kernel = signature->kernels[(start + i) % signature->n_kernels];
        if (!strcmp(kernel->spelling, spelling))
            return kernel->symbol;
    }
    return NULL;
}

const char *module_symbol_in(const struct module *module, const struct module *other) {
    const Gpuops__Signature *own = module_signature(module);
    for (size_t i = 0; i < own->n_kernels; i++)
        if (!strcmp(own->kernels[i]->symbol, own->symbol))
            return symbol_spelt(module_signature(other), own->kernels[i]->spelling, i);
    return NULL;
}

bool module_is_in(const struct module *module, const struct module *other) {
    if (!module_is_whole(module))
        return module_symbol_in(module, other);
    const Gpuops__Signature *own = module_signature(module);
    for (size_t i = 0; i < own->n_kernels; i++)
        if (!symbol_spelt(module_signature(other), own->kernels[i]->spelling, i))
            return false;
    return true;
}

struct kernel_image module_image(const struct module *module, const struct module *owner,
                                 struct user_kernel *loaded_owner) {
    const Gpuops__Signature *signature = module_signature(module);
    return (struct kernel_image){
        .cubin = module->outcome->image.data,
        .owner = loaded_owner,
        .symbol =
            owner && !module_is_whole(module) ? module_symbol_in(module, owner) : signature->symbol,
        .parameter_sizes = module->parameter_sizes,
        .parameter_count = (uint32_t)signature->n_parameters,
        .cooperative = signature->cooperative,
    };
}
