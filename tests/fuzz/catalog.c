/* Any bytes as a stored catalog. Reading must change none, what is accepted must describe only
 * memory that it lists, and a commit to it must count wholly or not at all. */
#include "proto/util.h"
#include "server/catalog/catalog_file.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>
#include <sys/mman.h>

static const struct backend_ops ops = {.name = "cpu"};
static const struct backend backend = {.ops = &ops, .device.uuid = "cpu"};

static void check_record(const struct slot_record *record) {
    struct array_type type = record_type(record);
    uint64_t capacity = 0;
    for (size_t i = 0; i < record->slab_count; i++)
        capacity += record->slabs[i].size;
    REQUIRE(name_is_valid(record->name) && array_type_bytes(&type) <= capacity);
    unsigned __int128 redo_bytes = (unsigned __int128)record->redo_rows * bytes_per_row(&type);
    REQUIRE(redo_data_offset(record->redo_rows) + redo_bytes <= record->redo.size);
}

static void remove_name(struct catalog_file *file, uint32_t slot) {
    const struct slot_record *before = catalog_file_read(file, slot);
    catalog_file_write(file, slot);
    REQUIRE(catalog_file_read(file, slot) == before);
    catalog_file_recover(file);
    catalog_file_commit(file);
    REQUIRE(catalog_file_read(file, slot) == before);
    catalog_file_write(file, slot);
    catalog_file_commit(file);
    REQUIRE(!catalog_file_read(file, slot));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    CLEANUP(close_fd) int fd = memfd_create("catalog", MFD_CLOEXEC);
    REQUIRE(write(fd, data, size) == (ssize_t)size);
    struct catalog_file file;
    struct error error;
    if (!catalog_file_attach(&file, fd, &backend, &error))
        return 0;
    REQUIRE(!memcmp(file.image, data, size));
    catalog_file_recover(&file);
    for (uint32_t slot = 0; slot < file.image->slot_count; slot++) {
        const struct slot_record *record = catalog_file_read(&file, slot);
        if (record)
            check_record(record);
        remove_name(&file, slot);
    }
    catalog_file_detach(&file);
    return 0;
}
