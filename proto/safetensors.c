/* Reads, checks and makes the headers of safetensors files. */
#include "proto/safetensors.h"

#include "proto/json_text.h"
#include "proto/limits.h"
#include "proto/read_exactly.h"
#include "proto/util.h"

#include <errno.h>
#include <inttypes.h>
#include <strings.h>
#include <sys/stat.h>

enum {
    MAX_HEADER_BYTES = 100 * 1000 * 1000, /* the format's own limit */
    HEADER_ALIGNMENT = 8,
};

static const char metadata_key[] = "__metadata__";

bool safetensors_header_bytes(const void *start, uint64_t *bytes, struct error *error) {
    uint64_t length;
    memcpy(&length, start, sizeof length);
    if (length < strlen("{}") || length > MAX_HEADER_BYTES)
        return fail(error, GPUOPS_INVALID,
                    "this is not a safetensors file: it does not start with a header's length");
    *bytes = SAFETENSORS_LENGTH_BYTES + length;
    return true;
}

/* The format's names are ours in capitals. */
static gpuops_dtype find_dtype(const char *name) {
    for (int dtype = GPUOPS_BOOL; dtype < DTYPE_END; dtype++)
        if (!strcasecmp(name, dtype_name((gpuops_dtype)dtype)))
            return (gpuops_dtype)dtype;
    return 0;
}

static bool parse_tensor(json_t *entry, uint64_t header_bytes, struct tensor *tensor,
                         struct error *error) {
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    const json_t *lengths = json_object_get(entry, "shape");
    const json_t *offsets = json_object_get(entry, "data_offsets");
    const json_t *first = json_array_get(offsets, 0), *last = json_array_get(offsets, 1);
    if (!dtype || !json_is_array(lengths) || json_array_size(offsets) != 2 ||
        !json_is_integer(first) || !json_is_integer(last))
        return fail(error, GPUOPS_INVALID, "it needs a dtype, a shape and two data_offsets");
    json_int_t start = json_integer_value(first), end = json_integer_value(last);
    if (!find_dtype(dtype))
        return fail(error, GPUOPS_UNSUPPORTED, "the dtype %.32s is not supported", dtype);
    int64_t shape[GPUOPS_MAX_RANK];
    size_t rank = json_array_size(lengths);
    for (size_t axis = 0; axis < MIN(rank, GPUOPS_MAX_RANK); axis++) {
        if (!json_is_integer(json_array_get(lengths, axis)))
            return fail(error, GPUOPS_INVALID, "its shape is not a list of integers");
        shape[axis] = json_integer_value(json_array_get(lengths, axis));
    }
    if (!array_type_init(&tensor->type, find_dtype(dtype), rank, shape, error))
        return false;
    uint64_t bytes = array_type_bytes(&tensor->type);
    if (start < 0 || end < start || (uint64_t)(end - start) != bytes)
        return fail(error, GPUOPS_INVALID,
                    "its shape takes %" PRIu64 " bytes, but its data_offsets are %lld and %lld",
                    bytes, start, end);
    tensor->offset = header_bytes + (uint64_t)start;
    return true;
}

/* Empty tensors come before the one that shares their offset. */
static int compare_places(const void *first, const void *second) {
    const struct tensor *a = first, *b = second;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    int by_size = (array_type_bytes(&a->type) != 0) - (array_type_bytes(&b->type) != 0);
    return by_size ? by_size : strcmp(a->key, b->key);
}

static bool check_places(struct safetensors *parsed, struct error *error) {
    qsort(parsed->tensors, parsed->count, sizeof *parsed->tensors, compare_places);
    parsed->file_bytes = parsed->header_bytes;
    for (size_t i = 0; i < parsed->count; i++) {
        const struct tensor *tensor = &parsed->tensors[i];
        if (tensor->offset != parsed->file_bytes)
            return fail(error, GPUOPS_INVALID, "the array '%.200s' %s", tensor->key,
                        tensor->offset < parsed->file_bytes ? "overlaps another" : "follows a gap");
        parsed->file_bytes += array_type_bytes(&tensor->type);
        if (parsed->file_bytes > MAX_ARRAY_BYTES)
            return fail(error, GPUOPS_LIMIT, "the arrays take more than %s",
                        size_text(MAX_ARRAY_BYTES).text);
    }
    return true;
}

static bool take_metadata(struct safetensors *parsed, json_t *metadata, struct error *error) {
    const char *key;
    json_t *value;
    bool is_valid = json_is_object(metadata) || json_is_null(metadata);
    json_object_foreach (metadata, key, value)
        is_valid &= json_is_string(value);
    parsed->metadata = json_is_object(metadata) ? metadata : NULL;
    return is_valid || fail(error, GPUOPS_INVALID, "%s is not an object of strings", metadata_key);
}

bool safetensors_parse(const void *header, size_t bytes, struct safetensors *parsed,
                       struct error *error) {
    *parsed = (struct safetensors){.header_bytes = bytes};
    parsed->json = json_parse((const char *)header + SAFETENSORS_LENGTH_BYTES,
                              bytes - SAFETENSORS_LENGTH_BYTES, "the safetensors header", error);
    if (!parsed->json)
        return false;
    if (!json_is_object(parsed->json))
        return fail(error, GPUOPS_INVALID, "the safetensors header is not a JSON object");
    parsed->tensors = calloc(json_object_size(parsed->json) + 1, sizeof *parsed->tensors);
    if (!parsed->tensors)
        return fail_no_memory(error);
    const char *key;
    json_t *entry;
    json_object_foreach (parsed->json, key, entry) {
        if (!strcmp(key, metadata_key)) {
            if (!take_metadata(parsed, entry, error))
                return false;
            continue;
        }
        struct error cause;
        struct tensor *tensor = &parsed->tensors[parsed->count++];
        tensor->key = key;
        if (!parse_tensor(entry, bytes, tensor, &cause))
            return fail(error, cause.status, "the array '%.200s': %s", key, cause.message);
    }
    return check_places(parsed, error);
}

bool safetensors_read_header(FILE *file, struct safetensors *parsed, struct error *error) {
    *parsed = (struct safetensors){0};
    char start[SAFETENSORS_LENGTH_BYTES];
    uint64_t bytes;
    if (!read_exactly(file, start, sizeof start, error) ||
        !safetensors_header_bytes(start, &bytes, error))
        return false;
    CLEANUP(free_pointer) char *header = malloc(bytes);
    if (!header)
        return fail_no_memory(error);
    if (!read_exactly(file, header + sizeof start, bytes - sizeof start, error) ||
        !safetensors_parse(header, bytes, parsed, error))
        return false;
    struct stat info;
    if (fstat(fileno(file), &info) != 0 || !S_ISREG(info.st_mode) ||
        (uint64_t)info.st_size == parsed->file_bytes)
        return true;
    return fail(error, GPUOPS_INVALID,
                "the file is %s: its header describes %" PRIu64 " bytes, not %jd",
                (uint64_t)info.st_size < parsed->file_bytes ? "cut short" : "too long",
                parsed->file_bytes, (intmax_t)info.st_size);
}

void safetensors_free(struct safetensors *parsed) {
    json_decref(parsed->json);
    free(parsed->tensors);
    *parsed = (struct safetensors){0};
}

static json_t *describe_tensor(const struct tensor *tensor) {
    char dtype[8] = "";
    const char *name = dtype_name(tensor->type.dtype);
    for (size_t i = 0; name[i]; i++)
        dtype[i] = (char)(name[i] >= 'a' ? name[i] - 'a' + 'A' : name[i]);
    json_t *shape = json_array();
    for (uint32_t axis = 0; axis < tensor->type.rank; axis++)
        if (json_array_append_new(shape, json_integer(tensor->type.shape[axis]))) {
            json_decref(shape);
            return NULL;
        }
    uint64_t end = tensor->offset + array_type_bytes(&tensor->type);
    return json_pack("{ss so s[II]}", "dtype", dtype, "shape", shape, "data_offsets",
                     (json_int_t)tensor->offset, (json_int_t)end);
}

bool safetensors_make_header(struct tensor *tensors, size_t count, const json_t *metadata,
                             char **header, size_t *bytes, struct error *error) {
    json_auto_t *json = json_object();
    if (!json || (metadata && json_object_set_new(json, metadata_key, json_deep_copy(metadata))))
        return fail_no_memory(error);
    uint64_t offset = 0;
    for (struct tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        tensor->offset = offset;
        offset += array_type_bytes(&tensor->type);
        if (json_object_get(json, tensor->key) || !strcmp(tensor->key, metadata_key))
            return fail(error, GPUOPS_INVALID, "the key '%.200s' is taken", tensor->key);
        errno = 0;
        if (json_object_set_new(json, tensor->key, describe_tensor(tensor)))
            return errno == ENOMEM
                       ? fail_no_memory(error)
                       : fail(error, GPUOPS_INVALID, "the key '%.200s' is not UTF-8", tensor->key);
    }
    CLEANUP(free_pointer) char *text = json_text(json);
    if (!text)
        return fail_no_memory(error);
    size_t length = strlen(text);
    uint64_t padded = round_up(length, HEADER_ALIGNMENT);
    if (padded > MAX_HEADER_BYTES)
        return fail(error, GPUOPS_LIMIT, "a safetensors header has at most 100 MB");
    *bytes = SAFETENSORS_LENGTH_BYTES + padded;
    if (!(*header = malloc(*bytes)))
        return fail_no_memory(error);
    memset(*header, ' ', *bytes);
    memcpy(*header, &padded, sizeof padded);
    memcpy(*header + SAFETENSORS_LENGTH_BYTES, text, length);
    for (size_t i = 0; i < count; i++)
        tensors[i].offset += *bytes;
    return true;
}
