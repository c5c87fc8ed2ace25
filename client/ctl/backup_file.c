/* Matches the names that a backup lists with its tensors. */
#include "client/ctl/backup_file.h"

#include "proto/json_text.h"
#include "proto/util.h"

const char *text_in(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* safetensors keeps one key for itself. */
const char *backup_key(const char *name) {
    return strcmp(name, "__metadata__") ? name : "__metadata__:";
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const struct tensor *)a)->key, ((const struct tensor *)b)->key);
}

static bool add_tensor(const struct safetensors *header, const char *key, struct backup_name *name,
                       struct error *error) {
    const struct tensor *found = bsearch(&(struct tensor){.key = key}, header->tensors,
                                         header->count, sizeof *found, compare_keys);
    name->tensors[name->count++] = found;
    return found || fail(error, GPUOPS_INVALID, "it lacks the array '%.200s' that it lists", key);
}

static bool take_columns(const struct safetensors *header, const json_t *columns,
                         struct backup_name *name, struct error *error) {
    size_t count = json_array_size(columns);
    if (!count || count > MAX_COLUMNS)
        return fail(error, GPUOPS_INVALID, "it has a collection of %zu columns", count);
    for (size_t i = 0; i < count; i++) {
        const json_t *column = json_array_get(columns, i);
        char key[4 * MAX_NAME_LENGTH];
        snprintf(key, sizeof key, "%s:%s", name->name, text_in(column, "name"));
        if (!add_tensor(header, key, name, error))
            return false;
        const struct array_type *type = &name->tensors[i]->type;
        if (!type->rank || type->shape[0] != name->tensors[0]->type.shape[0])
            return fail(error, GPUOPS_INVALID, "'%s' has no row for each key", key);
        name->columns[i] = text_in(column, "name");
        name->is_text[i] = json_is_true(json_object_get(column, "is_text"));
    }
    return true;
}

static bool take_name(const struct safetensors *header, const json_t *described,
                      struct backup_name *name, struct error *error) {
    static const char *const kinds[] = {
        [GPUOPS_NAME_ARRAY] = "array",
        [GPUOPS_NAME_BUNDLE] = "bundle",
        [GPUOPS_NAME_FUNCTION] = "function",
        [GPUOPS_NAME_COLLECTION] = "collection",
    };
    name->name = text_in(described, "name");
    name->sharing = text_in(described, "sharing");
    const char *kind = text_in(described, "kind");
    while (name->kind < COUNT_OF(kinds) &&
           (!kinds[name->kind] || strcmp(kind, kinds[name->kind]) != 0))
        name->kind++;
    if (name->kind == COUNT_OF(kinds))
        return fail(error, GPUOPS_INVALID, "it has a name of the unknown kind '%.200s'", kind);
    return name->kind == GPUOPS_NAME_COLLECTION
               ? take_columns(header, json_object_get(described, "columns"), name, error)
               : add_tensor(header, backup_key(name->name), name, error);
}

bool backup_file_read(FILE *file, struct backup_file *backup, struct error *error) {
    *backup = (struct backup_file){0};
    struct safetensors *header = &backup->header;
    if (!safetensors_read_header(file, header, error))
        return false;
    const char *text = text_in(header->metadata, BACKUP_METADATA_KEY);
    if (*text && !(backup->described = json_parse(text, strlen(text), "its list of names", error)))
        return false;
    json_int_t format = json_integer_value(json_object_get(backup->described, "format"));
    const json_t *names = json_object_get(backup->described, "names");
    if (format && format != BACKUP_FORMAT)
        return fail(error, GPUOPS_UNSUPPORTED,
                    "it is a backup of format %lld, and this release reads %d", format,
                    BACKUP_FORMAT);
    size_t count = json_array_size(names);
    if (!format || !count)
        return fail(error, GPUOPS_INVALID, "it is no backup: to keep it as a bundle, use put");
    if (count > MAX_BACKUP_NAMES)
        return fail(error, GPUOPS_LIMIT, "a backup has at most %d names, not %zu", MAX_BACKUP_NAMES,
                    count);
    if (!(backup->names = calloc(count, sizeof *backup->names)))
        return fail_no_memory(error);
    qsort(header->tensors, header->count, sizeof *header->tensors, compare_keys);
    for (; backup->count < count; backup->count++)
        if (!take_name(header, json_array_get(names, backup->count), &backup->names[backup->count],
                       error))
            return false;
    return true;
}

void backup_file_free(struct backup_file *backup) {
    free(backup->names);
    json_decref(backup->described);
    safetensors_free(&backup->header);
}
