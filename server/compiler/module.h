/* An image of one client's, which any number of sandboxes may load in turn. It is described either
 * for one kernel or as a whole, and then has none to launch. */
#pragma once

#include "kernels/user_kernel.h"
#include "proto/limits.h"

#include <compile.pb-c.h>

enum {
    MAX_MODULE_KERNELS = 4096
};

struct module {
    Gpuops__Outcome *outcome; /* its image and its signature, which has been checked */
    uint32_t parameter_sizes[MAX_ARGUMENTS];
    uint32_t parameter_bytes;
};

/* From a packed Outcome, which is not trusted. */
bool module_unpack(struct module *module, const void *bytes, size_t size, struct error *error);
/* Packs an Outcome with no image, for one kernel of a whole module. The caller frees its data. */
bool module_pack_kernel(const struct module *whole, const char *name, ProtobufCBinaryData *packed,
                        struct error *error);
bool signature_check_parameter_count(const Gpuops__Signature *signature, struct error *error);
void module_free(struct module *module);
/* The symbol of `module`'s kernel in another image of the same source. Null if that lacks it. */
const char *module_symbol_in(const struct module *module, const struct module *other);
/* Whether `other` has the kernel of `module`, or all of a whole one's. */
bool module_is_in(const struct module *module, const struct module *other);
/* What a backend loads for `module`. `loaded_owner` is the loaded kernel of `owner`, whose image it
 * is to share; both are null for a module that runs in its own image. */
struct kernel_image module_image(const struct module *module, const struct module *owner,
                                 struct user_kernel *loaded_owner);

static inline const Gpuops__Signature *module_signature(const struct module *module) {
    return module->outcome->signature;
}

static inline bool module_is_whole(const struct module *module) {
    return !*module_signature(module)->symbol;
}

/* What it takes on the device while it is loaded. */
static inline uint64_t module_device_bytes(const struct module *module) {
    return module->outcome->image.len + module_signature(module)->data_bytes;
}
