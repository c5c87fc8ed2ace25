/* Lists the arrays of each kind of file, and reads any of them as if it were a .npy file. */
#include "proto/bundle_file.h"

#include "proto/bundle.h"
#include "proto/json_text.h"
#include "proto/zip.h"

#include <errno.h>
#include <strings.h>
#include <sys/stat.h>

/* Where a tensor is stored. Outside an archive, only `member.offset` is set. */
struct origin {
    const char *path;
    bool is_archived;
    struct zip_member member;
};

enum {
    MAX_INDEX_BYTES = 2 * MAX_BUNDLE_HEADER_BYTES
};

static bool ends_with(const char *text, const char *ending) {
    size_t length = strlen(text), ending_length = strlen(ending);
    return length >= ending_length && !strcasecmp(text + length - ending_length, ending);
}

enum format {
    NO_BUNDLE,
    SAFETENSORS,
    SHARD_INDEX,
    NPZ,
};

static enum format format_of(const char *path) {
    if (ends_with(path, ".index.json"))
        return SHARD_INDEX;
    char start[SAFETENSORS_LENGTH_BYTES + 1] = "";
    struct stat info;
    FILE *file = stat(path, &info) == 0 && S_ISREG(info.st_mode) ? fopen(path, "re") : NULL;
    bool has_start = file && fread(start, sizeof start, 1, file) == 1;
    if (file)
        fclose(file);
    if (has_start && !memcmp(start + 4, "\0\0\0\0{", 5))
        return SAFETENSORS;
    if (ends_with(path, ".npz"))
        return NPZ;
    return ends_with(path, ".safetensors") ? SAFETENSORS : NO_BUNDLE;
}

bool is_bundle_file(const char *path) {
    return format_of(path) != NO_BUNDLE;
}

static void close_array(struct bundle_file *bundle) {
    npy_close(&bundle->array);
    if (bundle->member)
        fclose(bundle->member);
    bundle->member = NULL;
}

static bool open_file(struct bundle_file *bundle, const char *path, struct error *error) {
    close_array(bundle);
    if (bundle->file)
        fclose(bundle->file);
    return (bundle->file = fopen(path, "re")) ||
           fail(error, GPUOPS_NOT_FOUND, "cannot open %s: %s", path, strerror(errno));
}

/* A copy that lasts as long as the bundle, or null. */
static const char *keep_text(struct bundle_file *bundle, const char *text, size_t length) {
    json_t *copy = json_stringn_nocheck(text, length);
    return json_array_append_new(bundle->texts, copy) ? NULL : json_string_value(copy);
}

static bool add_tensor(struct bundle_file *bundle, struct tensor tensor, struct origin origin,
                       struct error *error) {
    if (bundle->count == MAX_BUNDLE_ARRAYS)
        return fail(error, GPUOPS_LIMIT, "a bundle has at most %d arrays", MAX_BUNDLE_ARRAYS);
    bundle->tensors[bundle->count] = tensor;
    bundle->origins[bundle->count++] = origin;
    return (tensor.key && origin.path) || fail_no_memory(error);
}

/* `shards` is an index's map from keys to files, of which this one is called `name`; or null. */
static bool list_safetensors(struct bundle_file *bundle, const char *path, const json_t *shards,
                             const char *name, struct error *error) {
    CLEANUP(safetensors_free) struct safetensors parsed = {0};
    if (!open_file(bundle, path, error) || !safetensors_read_header(bundle->file, &parsed, error))
        return false;
    if (parsed.metadata && !bundle->metadata &&
        !(bundle->metadata = json_deep_copy(parsed.metadata)))
        return fail_no_memory(error);
    path = bundle->open_path = keep_text(bundle, path, strlen(path));
    for (size_t i = 0; i < parsed.count; i++) {
        struct tensor tensor = parsed.tensors[i];
        const char *listed = json_string_value(json_object_get(shards, tensor.key));
        if (shards && (!listed || strcmp(listed, name) != 0))
            return fail(error, GPUOPS_INVALID, "the index does not place '%.200s' there",
                        tensor.key);
        tensor.key = keep_text(bundle, tensor.key, strlen(tensor.key));
        if (!add_tensor(bundle, tensor, (struct origin){path, .member.offset = tensor.offset},
                        error))
            return false;
    }
    return true;
}

static bool list_shard(struct bundle_file *bundle, const char *index, const json_t *shards,
                       const char *name, struct error *error) {
    if (!name || strchr(name, '/'))
        return fail(error, GPUOPS_INVALID, "each shard must be a file in the index's own folder");
    const char *slash = strrchr(index, '/');
    CLEANUP(free_pointer) char *path = NULL;
    if (asprintf(&path, "%.*s%s", slash ? (int)(slash + 1 - index) : 0, index, name) < 0) {
        path = NULL;
        return fail_no_memory(error);
    }
    struct error cause;
    return list_safetensors(bundle, path, shards, name, &cause) ||
           fail(error, cause.status, "the shard %.200s: %s", name, cause.message);
}

static bool list_shards(struct bundle_file *bundle, const char *index, struct error *error) {
    if (!open_file(bundle, index, error))
        return false;
    struct stat info;
    if (fstat(fileno(bundle->file), &info) || !S_ISREG(info.st_mode))
        return fail(error, GPUOPS_INVALID, "an index of shards must be a regular file");
    if (info.st_size > MAX_INDEX_BYTES)
        return fail(error, GPUOPS_LIMIT, "an index of shards has at most %s",
                    size_text(MAX_INDEX_BYTES).text);
    CLEANUP(free_pointer) char *text = malloc((size_t)info.st_size + 1);
    if (!text)
        return fail_no_memory(error);
    size_t size = fread(text, 1, (size_t)info.st_size, bundle->file);
    if (ferror(bundle->file))
        return fail(error, GPUOPS_INVALID, "%s", strerror(errno));
    size_t mark = size >= 3 && !memcmp(text, "\xef\xbb\xbf", 3) ? 3 : 0; /* of byte order */
    json_auto_t *json = json_parse(text + mark, size - mark, "the index", error);
    if (!json)
        return false;
    json_auto_t *listed = json_object();
    json_t *shards = json_object_get(json, "weight_map"), *shard;
    if (!json_is_object(shards))
        return fail(error, GPUOPS_INVALID, "an index of shards is a JSON object with a weight_map");
    const char *key;
    json_object_foreach (shards, key, shard) {
        const char *name = json_string_value(shard);
        if (name && json_object_get(listed, name))
            continue;
        if (!list_shard(bundle, index, shards, name, error))
            return false;
        if (json_object_set(listed, name, shard))
            return fail_no_memory(error);
    }
    return bundle->count == json_object_size(shards) ||
           fail(error, GPUOPS_INVALID, "the index lists %zu arrays, but its shards have %zu",
                json_object_size(shards), bundle->count);
}

static bool open_member(struct bundle_file *bundle, const char *key,
                        const struct zip_member *member, struct error *error) {
    struct error cause;
    close_array(bundle);
    if (!(bundle->member = zip_open_member(bundle->file, member, error)))
        return false;
    if (!npy_open(&bundle->array, bundle->member, &cause))
        return fail(error, cause.status, "the array '%.200s': %s", key, cause.message);
    return array_type_bytes(&bundle->array.type) <= member->bytes ||
           fail(error, GPUOPS_INVALID, "the array '%.200s' is cut short", key);
}

static bool add_member(void *context, const char *name, const struct zip_member *member,
                       struct error *error) {
    struct bundle_file *bundle = context;
    size_t length = strlen(name) - (ends_with(name, ".npy") ? strlen(".npy") : 0);
    const char *key = keep_text(bundle, name, length);
    bool is_wanted = !key || !bundle->only_key || !strcmp(key, bundle->only_key);
    return (!is_wanted || open_member(bundle, key ? key : name, member, error)) &&
           add_tensor(bundle, (struct tensor){.key = key, .type = bundle->array.type},
                      (struct origin){bundle->open_path, true, *member}, error);
}

bool bundle_file_open(struct bundle_file *bundle, const char *path, struct error *error) {
    return bundle_file_open_for(bundle, path, NULL, error);
}

bool bundle_file_open_for(struct bundle_file *bundle, const char *path, const char *key,
                          struct error *error) {
    /* Pages of these that are never touched cost nothing. */
    *bundle = (struct bundle_file){.tensors = malloc(MAX_BUNDLE_ARRAYS * sizeof *bundle->tensors),
                                   .origins = malloc(MAX_BUNDLE_ARRAYS * sizeof *bundle->origins),
                                   .only_key = key,
                                   .texts = json_array()};
    if (!bundle->tensors || !bundle->origins || !bundle->texts)
        return fail_no_memory(error);
    switch (format_of(path)) {
    case SHARD_INDEX:
        return list_shards(bundle, path, error);
    case NPZ:
        bundle->open_path = keep_text(bundle, path, strlen(path));
        return open_file(bundle, path, error) && zip_list(bundle->file, add_member, bundle, error);
    default:
        return list_safetensors(bundle, path, NULL, NULL, error);
    }
}

void bundle_file_close(struct bundle_file *bundle) {
    close_array(bundle);
    if (bundle->file)
        fclose(bundle->file);
    json_decref(bundle->metadata);
    json_decref(bundle->texts);
    free(bundle->tensors);
    free(bundle->origins);
    free(bundle->header);
    *bundle = (struct bundle_file){0};
}

bool bundle_file_open_array(struct bundle_file *bundle, size_t index, struct error *error) {
    const struct origin *origin = &bundle->origins[index];
    const struct tensor *tensor = &bundle->tensors[index];
    /* A file stays open, so that one which is replaced meanwhile gives no mix of the two. */
    if (origin->path != bundle->open_path && !open_file(bundle, origin->path, error))
        return false;
    bundle->open_path = origin->path;
    if (origin->is_archived)
        return open_member(bundle, tensor->key, &origin->member, error) &&
               (array_type_equal(&bundle->array.type, &tensor->type) ||
                fail(error, GPUOPS_INVALID, "the file changed while it was being read"));
    bundle->array =
        (struct npy_reader){.type = tensor->type, .file = bundle->file, .size_known = true};
    return fseeko(bundle->file, (off_t)origin->member.offset, SEEK_SET) == 0 ||
           fail(error, GPUOPS_INVALID, "cannot seek in it: %s", strerror(errno));
}

bool bundle_file_lay_out(struct bundle_file *bundle, struct error *error) {
    if (!safetensors_make_header(bundle->tensors, bundle->count, bundle->metadata, &bundle->header,
                                 &bundle->header_bytes, error))
        return false;
    if (bundle->header_bytes > MAX_BUNDLE_HEADER_BYTES)
        return fail(error, GPUOPS_LIMIT, "a bundle's header has at most %d bytes, not %zu",
                    MAX_BUNDLE_HEADER_BYTES, bundle->header_bytes);
    bundle->bytes = bundle->header_bytes;
    for (struct tensor *tensor = bundle->tensors; tensor < bundle->tensors + bundle->count;
         tensor++)
        tensor->offset = bundle_place(&bundle->bytes, array_type_bytes(&tensor->type));
    return true;
}

bool bundle_file_read(struct bundle_file *bundle, void *buffer, size_t size, struct error *error) {
    uint64_t start = bundle->position, end = bundle->position += size;
    memset(buffer, 0, size);
    if (start < bundle->header_bytes)
        memcpy(buffer, bundle->header + start, MIN(size, bundle->header_bytes - start));
    for (; bundle->current < bundle->count; bundle->current++) {
        const struct tensor *tensor = &bundle->tensors[bundle->current];
        uint64_t tensor_end = tensor->offset + array_type_bytes(&tensor->type);
        uint64_t from = MAX(start, tensor->offset), to = MIN(end, tensor_end);
        struct error cause;
        if (from == tensor->offset && from < to &&
            !bundle_file_open_array(bundle, bundle->current, error))
            return false;
        if (from < to &&
            !npy_read(&bundle->array, (char *)buffer + (from - start), to - from, &cause))
            return fail(error, cause.status, "the array '%.200s': %s", tensor->key, cause.message);
        if (tensor_end > end)
            break;
    }
    return true;
}
