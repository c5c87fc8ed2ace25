/* Fuzzes what reads a user's image: the cubin reader, and the daemon's check of a signature. */
#include "server/compiler/program/cubin.h"

#include "server/compiler/module.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct error error;
    struct module module;
    if (module_unpack(&module, data, size, &error)) {
        REQUIRE(module.parameter_bytes <= MAX_PARAMETER_BYTES);
        ProtobufCBinaryData packed;
        if (module_is_whole(&module) && module_pack_kernel(&module, "k", &packed, &error))
            free(packed.data);
        module_free(&module);
    }
    struct cubin cubin;
    if (!cubin_open(&cubin, data, size, &error))
        return 0;
    for (size_t i = 0; i < cubin.symbol_count; i++) {
        uint32_t sizes[MAX_ARGUMENTS] = {0};
        REQUIRE(strlen(cubin_symbol(&cubin, i).name) < size);
        cubin_parameters(&cubin, i, sizes, MAX_ARGUMENTS);
        cubin_stack_bytes(&cubin, i);
    }
    return 0;
}
