/* The catalog as it is stored. */
#include "server/catalog/catalog_file.h"

#include "proto/util.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

_Static_assert(sizeof(struct slot_record) == 2048 && sizeof(struct catalog_image) == 96,
               "a change of layout needs a new CATALOG_FORMAT");

static const char MAGIC[8] = "GPUOPSCT";

#define IS_TEXT(field) (memchr(field, '\0', sizeof(field)) != NULL)

static bool is_name_character(char c) {
    return ((c | ' ') >= 'a' && (c | ' ') <= 'z') || (c >= '0' && c <= '9') || c == '_' ||
           c == '.' || c == '-';
}

/* On a request's path, where strspn would take longer to set up than to scan. */
bool name_is_valid(const char *name) {
    size_t length = 0;
    while (is_name_character(name[length]))
        length++;
    size_t digits = name[length] == ':' ? strspn(name + length + 1, "0123456789") : 0;
    return length > 0 && length <= MAX_NAME_LENGTH && digits <= 2 &&
           !name[length + (digits ? 1 + digits : 0)];
}

static size_t image_bytes(uint32_t slots) {
    return sizeof(struct catalog_image) + 2 * sizeof(struct slot_record) * slots;
}

static bool fail_with_errno(struct error *error) {
    return fail(error, GPUOPS_NO_MEMORY, "no room for the catalog: %s", strerror(errno));
}

/* At its largest size, so that it never moves. */
static bool map_image(struct catalog_file *file, int fd, struct error *error) {
    void *image = mmap(NULL, image_bytes(MAX_NAMES), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (image == MAP_FAILED)
        return fail_with_errno(error);
    *file = (struct catalog_file){fd, image};
    return true;
}

bool catalog_file_create(struct catalog_file *file, const struct backend *backend,
                         struct error *error) {
    int fd = memfd_create("gpuops-catalog", MFD_CLOEXEC);
    bool has_room = fd >= 0 && !fallocate(fd, 0, 0, (off_t)image_bytes(0));
    if (!(has_room ? map_image(file, fd, error) : fail_with_errno(error))) {
        close_fd(&fd);
        return false;
    }
    struct catalog_image *image = file->image;
    memcpy(image->magic, MAGIC, sizeof MAGIC);
    image->format = CATALOG_FORMAT;
    /* Revisions and generations come from commit numbers, and a client may remember one from a
     * catalog that is gone, even from before a reboot. A commit takes over a microsecond. Where
     * there is a state folder, its manifest raises this if the clock has been set back. */
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    image->committed = ((uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec) / MICROSECOND;
    snprintf(image->backend, sizeof image->backend, "%s", backend->ops->name);
    snprintf(image->device, sizeof image->device, "%s", backend->device.uuid);
    return true;
}

static int newer_record(const struct catalog_image *image, uint32_t slot) {
    uint64_t first = image->slots[slot][0].stamp, second = image->slots[slot][1].stamp;
    return first > image->committed || (second > first && second <= image->committed);
}

const struct slot_record *catalog_file_read(const struct catalog_file *file, uint32_t slot) {
    const struct slot_record *record = &file->image->slots[slot][newer_record(file->image, slot)];
    return record->stamp && record->stamp <= file->image->committed && record->name[0] ? record
                                                                                       : NULL;
}

uint64_t catalog_file_removal(const struct catalog_file *file, uint32_t slot,
                              struct name_key *key) {
    const struct slot_record *record = &file->image->slots[slot][newer_record(file->image, slot)];
    key->uid = record->owner;
    memcpy(key->name, record->removed, sizeof key->name);
    return record->removed[0] ? record->stamp : 0;
}

struct array_type record_type(const struct slot_record *record) {
    struct array_type type = {.dtype = (gpuops_dtype)record->dtype, .rank = record->rank};
    memcpy(type.shape, record->shape, record->rank * sizeof type.shape[0]);
    return type;
}

static bool slab_is_sound(const struct catalog_image *image, struct slab_record slab) {
    return slab.id && slab.id <= image->last_slab_id && slab.size && slab.size <= MAX_ARRAY_BYTES &&
           slab.size % SLAB_GRAIN == 0;
}

static bool redo_is_sound(const struct catalog_image *image, const struct slot_record *record,
                          const struct array_type *type) {
    uint64_t rows = record->redo_rows, size = record->redo.size;
    return type->rank > 0 && array_type_bytes(type) > 0 && slab_is_sound(image, record->redo) &&
           rows <= size / sizeof(int64_t) &&
           rows <= (size - redo_data_offset(rows)) / bytes_per_row(type);
}

static bool record_is_sound(const struct catalog_image *image, const struct slot_record *record) {
    struct array_type type;
    struct error unused;
    if (!IS_TEXT(record->name) || !name_is_valid(record->name) || !IS_TEXT(record->audience.text) ||
        record->audience.kind > AUDIENCE_GROUP || record->generation > MAX_COMMIT ||
        record->slab_count > MAX_VERSION_SLABS || record->kind > LAST_NAME_KIND ||
        (record->kind == GPUOPS_NAME_SHARED && (record->slab_count != 1 || record->redo_rows)) ||
        !array_type_init(&type, record->dtype, record->rank, record->shape, &unused))
        return false;
    uint64_t capacity = 0;
    for (size_t i = 0; i < record->slab_count; i++) {
        if (!slab_is_sound(image, record->slabs[i]))
            return false;
        capacity += record->slabs[i].size;
    }
    return array_type_bytes(&type) <= capacity &&
           (!record->redo_rows || redo_is_sound(image, record, &type));
}

static bool check_image(const struct catalog_file *file, size_t size, const struct backend *backend,
                        struct error *error) {
    const struct catalog_image *image = file->image;
    if (size < offsetof(struct catalog_image, slot_count) || memcmp(image->magic, MAGIC, 8) != 0)
        return fail(error, GPUOPS_INVALID, "what was stored is not a catalog");
    if (image->format != CATALOG_FORMAT)
        return fail(error, GPUOPS_UNSUPPORTED,
                    "the catalog has format %u, and this release reads %d", image->format,
                    CATALOG_FORMAT);
    if (image->slot_count > MAX_NAMES || size < image_bytes(image->slot_count) ||
        image->committed > MAX_COMMIT || image->last_slab_id > MAX_COMMIT ||
        !IS_TEXT(image->backend) || !IS_TEXT(image->device))
        return fail(error, GPUOPS_INVALID, "the catalog's header is damaged");
    if (strcmp(image->backend, backend->ops->name) != 0 ||
        strcmp(image->device, backend->device.uuid) != 0)
        return fail(error, GPUOPS_UNSUPPORTED,
                    "the catalog is of the %s backend on %s, and this is the %s backend on %s",
                    image->backend, image->device, backend->ops->name, backend->device.uuid);
    for (uint32_t slot = 0; slot < image->slot_count; slot++) {
        const struct slot_record *record = catalog_file_read(file, slot);
        if (record && !record_is_sound(image, record))
            return fail(error, GPUOPS_INVALID, "slot %u of the catalog is damaged", slot);
    }
    return true;
}

bool catalog_file_attach(struct catalog_file *file, int fd, const struct backend *backend,
                         struct error *error) {
    struct stat status;
    if (fstat(fd, &status))
        return fail_with_errno(error);
    if (!map_image(file, fd, error))
        return false;
    if (check_image(file, (size_t)status.st_size, backend, error))
        return true;
    catalog_file_detach(file);
    return false;
}

void catalog_file_recover(struct catalog_file *file) {
    struct catalog_image *image = file->image;
    for (uint32_t slot = 0; slot < image->slot_count; slot++)
        for (size_t i = 0; i < 2; i++)
            if (image->slots[slot][i].stamp > image->committed)
                image->slots[slot][i].stamp = 0;
}

void catalog_file_detach(struct catalog_file *file) {
    if (file->image)
        munmap(file->image, image_bytes(MAX_NAMES));
    *file = (struct catalog_file){.fd = -1};
}

/* Only a dead writer's memory is ever read, so it is enough that the compiler keeps the order. */
static void keep_order(void) {
    atomic_signal_fence(memory_order_seq_cst);
}

bool catalog_file_extend(struct catalog_file *file, struct error *error) {
    uint32_t slot = file->image->slot_count;
    if (slot == MAX_NAMES)
        return fail(error, GPUOPS_LIMIT, "the catalog is full: it holds %d names", MAX_NAMES);
    if (fallocate(file->fd, 0, 0, (off_t)image_bytes(slot + 1)))
        return fail_with_errno(error);
    memset(file->image->slots[slot], 0, sizeof file->image->slots[slot]);
    keep_order();
    file->image->slot_count++;
    return true;
}

struct slot_record *catalog_file_write(struct catalog_file *file, uint32_t slot) {
    struct slot_record *record = &file->image->slots[slot][!newer_record(file->image, slot)];
    *(volatile uint64_t *)&record->stamp = file->image->committed + 1;
    keep_order();
    memset((char *)record + sizeof record->stamp, 0, sizeof *record - sizeof record->stamp);
    return record;
}

void catalog_file_commit(struct catalog_file *file) {
    keep_order();
    *(volatile uint64_t *)&file->image->committed = file->image->committed + 1;
    keep_order();
}
