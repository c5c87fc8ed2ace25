/* Any text as a backup's header. What is accepted lists only tensors that the header has. */
#include "client/ctl/backup_file.h"
#include "proto/util.h"
#include "tests/fuzz/fuzz.h"

static void check_name(const struct backup_name *name, const struct safetensors *header) {
    bool is_collection = name->kind == GPUOPS_NAME_COLLECTION;
    REQUIRE(name->count >= 1 && name->count <= (is_collection ? MAX_COLUMNS : 1));
    for (size_t i = 0; i < name->count; i++) {
        const struct array_type *type = &name->tensors[i]->type;
        REQUIRE(name->tensors[i]->offset + array_type_bytes(type) <= header->file_bytes);
        REQUIRE(!is_collection ||
                (type->rank && type->shape[0] == name->tensors[0]->type.shape[0]));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint64_t length = size;
    CLEANUP(free_pointer) char *bytes = malloc(sizeof length + size);
    memcpy(mempcpy(bytes, &length, sizeof length), data, size);
    FILE *file = fmemopen(bytes, sizeof length + size, "r");
    REQUIRE(file);
    struct backup_file backup;
    struct error error = {0};
    if (backup_file_read(file, &backup, &error))
        for (size_t i = 0; i < backup.count; i++)
            check_name(&backup.names[i], &backup.header);
    else
        REQUIRE(error.status && error.message[0]);
    backup_file_free(&backup);
    fclose(file);
    return 0; // NOLINT(clang-analyzer-unix.Malloc): it does not see CLEANUP
}
