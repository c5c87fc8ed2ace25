/* backup and restore: names to a safetensors file and back. docs/formats.md describes the file. */
#include "client/ctl/backup_file.h"
#include "client/ctl/input.h"
#include "client/ctl/progress.h"
#include "client/ctl/replace.h"
#include "client/ctl/session.h"
#include "client/ctl/verbs.h"
#include "proto/json_text.h"

#include <errno.h>
#include <inttypes.h>

static bool is_collection(const json_t *name) {
    return !strcmp(text_in(name, "kind"), "collection");
}

static bool is_shared_array(const json_t *name) {
    return !strcmp(text_in(name, "kind"), "shared");
}

static uint64_t row_bytes(const struct array_type *type) {
    uint64_t bytes = dtype_size(type->dtype);
    for (uint32_t axis = 1; axis < type->rank; axis++)
        bytes *= (uint64_t)type->shape[axis];
    return bytes;
}

/* In a list that the daemon gave. With an owner in front, `word` is another user's name. */
static const json_t *find_listed(const json_t *list, const char *word) {
    size_t index;
    const json_t *each;
    json_array_foreach (list, index, each) {
        const char *name = text_in(each, "name");
        json_int_t uid = json_integer_value(json_object_get(each, "uid"));
        if (!strchr(word, '/') ? !strcmp(word, name)
                               : !strcmp(word, text_of("%s/%s", text_in(each, "owner"), name)) ||
                                     !strcmp(word, text_of("%lld/%s", uid, name)))
            return each;
    }
    return NULL;
}

/* Backup */

/* A snapshot that is to be taken: a tensor, or a collection's list of dead rows, which has no key.
 */
struct piece {
    const char *key;
    bool is_column;
    const bool *is_dead; /* for each of a column's rows */
};

struct backup {
    const char **sources;
    struct piece *pieces;
    size_t count;
};

static void add_piece(struct backup *backup, const char *source, const char *key, bool is_column) {
    backup->sources[backup->count] = source;
    backup->pieces[backup->count++] = (struct piece){.key = key, .is_column = is_column};
}

/* Gives its description for the metadata. */
static json_t *add_name(struct backup *backup, const char *word, const json_t *listed) {
    const char *name = text_in(listed, "name");
    json_t *described =
        json_pack("{ss ss ss}", "name", name, "kind", text_in(listed, "kind"), "sharing",
                  strchr(word, '/') ? "none" : text_in(listed, "sharing"));
    if (!is_collection(listed)) {
        add_piece(backup, word, backup_key(name), false);
        return described;
    }
    gpuops_collection_info info;
    check(gpuops_collection_open(connection(), word, NULL, 0, NULL, &info));
    add_piece(backup, text_of("%s:dead", word), NULL, false);
    json_t *columns = json_array();
    for (size_t i = 0; i < info.column_count; i++) {
        const gpuops_column *column = &info.columns[i];
        add_piece(backup, text_of("%s:%zu", word, i), text_of("%s:%s", name, column->name), true);
        if (json_array_append_new(
                columns, json_pack("{ss sb}", "name", column->name, "is_text", column->is_text)))
            die(EXIT_FAILURE, "out of memory");
    }
    if (json_object_set_new(described, "columns", columns))
        die(EXIT_FAILURE, "out of memory");
    return described;
}

static struct array_type type_of(gpuops_array *array) {
    gpuops_view view;
    struct array_type type;
    struct error error;
    check(gpuops_array_view(array, &view));
    if (!array_type_init(&type, view.dtype, view.rank, view.shape, &error))
        die(EXIT_FAILURE, "%s", error.message);
    return type;
}

static const bool *read_dead_rows(gpuops_array *head, int64_t rows, int64_t *live) {
    struct array_type type = type_of(head);
    uint64_t bytes = array_type_bytes(&type) - SCHEMA_BYTES;
    int64_t *dead = allocate(bytes + 1, 1);
    bool *is_dead = allocate((size_t)rows + 1, sizeof *is_dead);
    check(gpuops_array_read(head, SCHEMA_BYTES, dead, bytes));
    *live = rows;
    for (size_t i = 0; i < bytes / sizeof *dead; i++)
        if (dead[i] >= 0 && dead[i] < rows && !is_dead[dead[i]]) {
            is_dead[dead[i]] = true;
            --*live;
        }
    return is_dead;
}

static void write_piece(FILE *file, gpuops_array *array, const struct piece *piece, char *buffer) {
    struct array_type type = type_of(array);
    uint64_t total = array_type_bytes(&type), each = piece->is_dead ? row_bytes(&type) : total;
    for (uint64_t done = 0, size; done < total && !ferror(file); done += size) {
        size = MIN(PIECE_BYTES, total - done);
        check(gpuops_array_read(array, done, buffer, size));
        for (uint64_t at = done, end; at < done + size; at = end) {
            end = MIN(done + size, (at / each + 1) * each);
            if (!piece->is_dead || !piece->is_dead[at / each])
                fwrite(buffer + (at - done), 1, end - at, file);
        }
        progress_show(piece->key, done + size, total);
    }
}

static void write_header(FILE *file, struct backup *backup, gpuops_array **arrays, json_t *names) {
    struct tensor *tensors = allocate(backup->count + 1, sizeof *tensors);
    size_t count = 0, bytes;
    const bool *is_dead = NULL;
    int64_t live = 0;
    for (size_t i = 0; i < backup->count; i++) {
        struct piece *piece = &backup->pieces[i];
        if (!piece->key) {
            is_dead = read_dead_rows(arrays[i], type_of(arrays[i + 1]).shape[0], &live);
            continue;
        }
        tensors[count] = (struct tensor){.key = piece->key, .type = type_of(arrays[i])};
        if (piece->is_column) {
            piece->is_dead = is_dead;
            tensors[count].type.shape[0] = live;
        }
        count++;
    }
    json_auto_t *described = json_pack("{si sO}", "format", BACKUP_FORMAT, "names", names);
    json_auto_t *metadata = json_pack("{ss}", BACKUP_METADATA_KEY, keep(json_text(described)));
    struct error error = {.message = "out of memory"};
    char *header;
    if (!metadata || !safetensors_make_header(tensors, count, metadata, &header, &bytes, &error))
        die(EXIT_FAILURE, "%s", error.message);
    fwrite(keep(header), 1, bytes, file);
}

void verb_backup(struct words operands) {
    const char *path = operands.items[0], *ending = strrchr(path, '.');
    /* So that a forgotten FILE does not turn the first name into one. */
    if (!ending || strcasecmp(ending, ".safetensors") != 0)
        die(EXIT_USAGE, "end the backup's file in .safetensors: %s does not", path);
    replace_check(path);
    json_auto_t *own = query("arrays"), *all = query("all-arrays"), *names = json_array();
    size_t count = operands.count > 1 ? operands.count - 1 : json_array_size(own);
    size_t most = count * (1 + MAX_COLUMNS) + 1;
    struct backup backup = {allocate(most, sizeof *backup.sources),
                            allocate(most, sizeof *backup.pieces), 0};
    for (size_t i = 0; i < count; i++) {
        const char *word = operands.count > 1 ? input_name(operands.items[i + 1])
                                              : text_in(json_array_get(own, i), "name");
        const json_t *listed = find_listed(strchr(word, '/') ? all : own, word);
        if (!listed)
            die(EXIT_FAILURE, "there is no array @%s", word);
        /* A shared array is its clients' own memory, of which the daemon can take no snapshot. */
        if (operands.count == 1 && is_shared_array(listed))
            continue;
        if (json_array_append_new(names, add_name(&backup, word, listed)))
            die(EXIT_FAILURE, "out of memory");
    }
    if (!backup.count)
        die(EXIT_FAILURE, "you have no names to back up");
    gpuops_array **arrays = allocate(backup.count, sizeof *arrays);
    check(gpuops_snapshot(connection(), backup.sources, backup.count, arrays));
    FILE *file = replace_begin(path);
    write_header(file, &backup, arrays, names);
    char *buffer = allocate(PIECE_BYTES, 1);
    for (size_t i = 0; i < backup.count; i++) {
        if (backup.pieces[i].key)
            write_piece(file, arrays[i], &backup.pieces[i], buffer);
        gpuops_array_free(arrays[i]);
    }
    replace_finish(file, path);
    replace_commit();
}

/* Restore */

static struct {
    const char *path;
    FILE *file;
} source;

static void read_tensor(const struct tensor *tensor, uint64_t offset, void *bytes, size_t size) {
    if (fseeko(source.file, (off_t)(tensor->offset + offset), SEEK_SET) ||
        fread(bytes, 1, size, source.file) != size)
        die(EXIT_FAILURE, "cannot read %s: %s", source.path,
            feof(source.file) ? "it is cut short" : strerror(errno));
}

static gpuops_array *upload(const struct tensor *tensor, char *buffer) {
    const struct array_type *type = &tensor->type;
    gpuops_array *array;
    check(gpuops_array_new(connection(), GPUOPS_DEVICE, type->dtype, type->rank, type->shape,
                           &array));
    uint64_t total = array_type_bytes(type);
    for (uint64_t done = 0, size; done < total; done += size) {
        size = MIN(PIECE_BYTES, total - done);
        read_tensor(tensor, done, buffer, size);
        check(gpuops_array_write(array, done, buffer, size));
        progress_show(tensor->key, done + size, total);
    }
    return array;
}

/* A put keeps a name's sharing, so any other than the backup's ends before it. */
static void end_other_sharing(const struct backup_name *name, const json_t *existing) {
    const json_t *listed = find_listed(existing, name->name);
    if (listed && strcmp(text_in(listed, "sharing"), name->sharing) != 0)
        check(gpuops_share(connection(), name->name, "none"));
}

static void restore_collection(const struct backup_name *name, const json_t *existing,
                               char *buffer) {
    gpuops_value values[MAX_COLUMNS];
    for (size_t i = 0; i < name->count; i++)
        values[i] = gpuops_use(name->columns[i], upload(name->tensors[i], buffer));
    end_other_sharing(name, existing);
    gpuops_collection_options options = {.size = sizeof options, .no_sync = true};
    check(gpuops_collection_put(connection(), name->name, values, name->is_text, name->count,
                                &options));
    for (size_t i = 0; i < name->count; i++)
        gpuops_array_free(values[i].as.array);
}

/* In one transaction. */
static void restore_arrays(const struct backup_name *const *names, size_t count,
                           const json_t *existing, char *buffer) {
    gpuops_value values[MAX_ARGUMENTS];
    gpuops_name_kind their_kinds[MAX_ARGUMENTS];
    for (size_t i = 0; i < count; i++) {
        values[i] = gpuops_use(names[i]->name, upload(names[i]->tensors[0], buffer));
        their_kinds[i] = names[i]->kind;
    }
    for (size_t i = 0; i < count; i++)
        end_other_sharing(names[i], existing);
    gpuops_store_options options = {.size = sizeof options, .take = true, .kinds = their_kinds};
    check(gpuops_store(connection(), values, count, &options, NULL));
    for (size_t i = 0; i < count; i++)
        gpuops_array_free(values[i].as.array);
}

/* Finds what would stop the restore halfway. */
static void check_name(const struct backup_name *name, const json_t *existing) {
    const json_t *listed = find_listed(existing, name->name);
    const char *state = text_in(listed, "state");
    if (listed &&
        ((name->kind == GPUOPS_NAME_COLLECTION) != is_collection(listed) ||
         is_shared_array(listed) || !strcmp(state, "damaged") || !strcmp(state, "not loaded")))
        die(EXIT_FAILURE,
            "@%s exists, and cannot be replaced: remove it first. Nothing was restored",
            name->name);
}

void verb_restore(struct words operands) {
    static struct backup_file backup;
    struct error error;
    source.path = operands.items[0];
    if (!(source.file = fopen(source.path, "rbe")))
        die(EXIT_FAILURE, "cannot read %s: %s", source.path, strerror(errno));
    if (!backup_file_read(source.file, &backup, &error))
        die(EXIT_FAILURE, "%s: %s", source.path, error.message);
    json_auto_t *existing = query("arrays");
    const struct backup_name *end = backup.names + backup.count, *batch[MAX_ARGUMENTS];
    size_t count = 0;
    for (const struct backup_name *name = backup.names; name < end; name++)
        check_name(name, existing);
    char *buffer = allocate(PIECE_BYTES, 1);
    for (const struct backup_name *name = backup.names; name < end; name++) {
        if (name->kind == GPUOPS_NAME_COLLECTION)
            restore_collection(name, existing, buffer);
        else
            batch[count++] = name;
        if (count == MAX_ARGUMENTS || (count && name + 1 == end)) {
            restore_arrays(batch, count, existing, buffer);
            count = 0;
        }
    }
    for (const struct backup_name *name = backup.names; name < end; name++)
        if (strcmp(name->sharing, "none") != 0)
            check(gpuops_share(connection(), name->name, name->sharing));
    /* A daemon that saves nothing has done all that it can. */
    gpuops_status status = gpuops_sync(connection());
    check(status == GPUOPS_UNSUPPORTED ? GPUOPS_OK : status);
    backup_file_free(&backup);
    fclose(source.file);
}
