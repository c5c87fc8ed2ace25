/* Turns a safetensors header into what the planner reads: members, parameters and a body. */
#include "server/plan/bundle_header.h"

#include "proto/json_text.h"
#include "proto/safetensors.h"
#include "server/plan/language/expr.h"

#include <inttypes.h>

bool bundle_header_bytes(const void *start, uint64_t total, uint64_t *bytes, struct error *error) {
    if (total < SAFETENSORS_LENGTH_BYTES)
        return fail(error, GPUOPS_INVALID, "this is not a safetensors file: it is too short");
    if (!safetensors_header_bytes(start, bytes, error))
        return false;
    if (*bytes > total)
        return fail(error, GPUOPS_INVALID, "the bundle is cut short, inside its header");
    return *bytes <= MAX_BUNDLE_HEADER_BYTES ||
           fail(error, GPUOPS_LIMIT, "a bundle's header has at most %d bytes, not %" PRIu64,
                MAX_BUNDLE_HEADER_BYTES, *bytes);
}

static void destroy(struct cached *cached) {
    struct bundle_header *header = (struct bundle_header *)cached;
    expression_free(header->bundle.body);
    free(header->bundle.members);
    free(header->names);
    free(header);
}

/* `next` points into the header's `names`. */
static bool keep_name(char **next, const char *name, const char **kept, struct error *error) {
    if (strlen(name) > MAX_BUNDLE_KEY_BYTES)
        return fail(error, GPUOPS_LIMIT,
                    "a key or a parameter's name has at most %d bytes, not %zu",
                    MAX_BUNDLE_KEY_BYTES, strlen(name));
    *kept = *next;
    *next = stpcpy(*next, name) + 1;
    return true;
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const struct member *)a)->key, ((const struct member *)b)->key);
}

static bool take_members(struct bundle_header *header, const struct safetensors *file,
                         char **next_name, struct error *error) {
    struct bundle *bundle = &header->bundle;
    if (file->count > MAX_BUNDLE_ARRAYS)
        return fail(error, GPUOPS_LIMIT, "a bundle has at most %d arrays, not %zu",
                    MAX_BUNDLE_ARRAYS, file->count);
    if (!(bundle->members = calloc(file->count + 1, sizeof *bundle->members)))
        return fail_no_memory(error);
    header->header_bytes = header->aligned_bytes = file->header_bytes;
    header->file_bytes = file->file_bytes;
    for (size_t i = 0; i < file->count; i++) {
        const struct tensor *tensor = &file->tensors[i];
        struct member *member = &bundle->members[bundle->member_count++];
        member->type = tensor->type;
        member->offset = bundle_place(&header->aligned_bytes, array_type_bytes(&tensor->type));
        member->file_offset = tensor->offset;
        if (!keep_name(next_name, tensor->key, &member->key, error))
            return false;
    }
    qsort(bundle->members, bundle->member_count, sizeof *bundle->members, compare_keys);
    return true;
}

static const char *metadata_text(const struct safetensors *file, const char *key) {
    return json_string_value(json_object_get(file->metadata, key));
}

/* The caller releases *names, also on failure. */
static bool read_names(const struct safetensors *file, const char *key, size_t most, json_t **names,
                       struct error *error) {
    const char *text = metadata_text(file, key);
    if (text && !(*names = json_parse(text, strlen(text), key, error)))
        return false;
    size_t count = json_array_size(*names);
    if (count > most)
        return fail(error, GPUOPS_LIMIT, "%s has at most %zu names, not %zu", key, most, count);
    bool is_valid = json_is_array(*names);
    for (size_t i = 0; i < count; i++)
        is_valid &= json_is_string(json_array_get(*names, i));
    return is_valid || fail(error, GPUOPS_INVALID, "%s is not a JSON list of names", key);
}

static bool take_parameters(struct bundle *bundle, const struct safetensors *file, char **next_name,
                            struct error *error) {
    json_auto_t *names = NULL;
    if (!read_names(file, FUNCTION_PARAMETERS_KEY, MAX_FUNCTION_PARAMETERS, &names, error))
        return false;
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (bundle_find_parameter(bundle, name) < i)
            return fail(error, GPUOPS_INVALID, "two parameters are called '%.200s'", name);
        if (!keep_name(next_name, name, &bundle->parameters[i], error))
            return false;
        bundle->parameter_count++;
    }
    return true;
}

static bool check_results(const struct bundle *bundle, const struct safetensors *file,
                          struct error *error) {
    if (!metadata_text(file, FUNCTION_RESULTS_KEY))
        return true;
    json_auto_t *names = NULL;
    size_t count = expression_result_count(bundle->body);
    return read_names(file, FUNCTION_RESULTS_KEY, MAX_RESULTS, &names, error) &&
           (json_array_size(names) == count ||
            fail(error, GPUOPS_INVALID, "the function's text gives %zu result%s, but it names %zu",
                 count, count == 1 ? "" : "s", json_array_size(names)));
}

static bool take_function(struct bundle *bundle, const struct safetensors *file, char **next_name,
                          struct error *error) {
    const char *format = metadata_text(file, FUNCTION_FORMAT_KEY);
    const char *text = metadata_text(file, FUNCTION_EXPRESSION_KEY);
    if (!format && !text)
        return true;
    if (format && strcmp(format, FUNCTION_FORMAT) != 0)
        return fail(error, GPUOPS_UNSUPPORTED,
                    "the function has format '%.20s', and this release reads only " FUNCTION_FORMAT,
                    format);
    if (!format || !text)
        return fail(error, GPUOPS_INVALID,
                    "a function needs both " FUNCTION_FORMAT_KEY " and " FUNCTION_EXPRESSION_KEY);
    return take_parameters(bundle, file, next_name, error) &&
           bundle_parse_body(bundle, text, strlen(text), error) &&
           check_results(bundle, file, error);
}

static bool check_size(const struct bundle_header *header, uint64_t total, struct error *error) {
    return total == header->file_bytes || total == header->aligned_bytes ||
           fail(error, GPUOPS_INVALID,
                "the bundle is %s: its header describes %" PRIu64 " bytes, not %" PRIu64,
                total < header->file_bytes ? "cut short" : "too long", header->file_bytes, total);
}

bool bundle_header_parse(const void *text, size_t bytes, uint64_t total,
                         struct bundle_header **result, struct error *error) {
    CLEANUP(safetensors_free) struct safetensors file;
    if (!safetensors_parse(text, bytes, &file, error))
        return false;
    struct bundle_header *header = calloc(1, sizeof *header);
    if (!header)
        return fail_no_memory(error);
    header->cached = (struct cached){.references = 1, .destroy = destroy};
    /* Each name is longer in JSON, with its quotes, than it is here. */
    char *next_name = header->names = malloc(bytes);
    struct bundle *bundle = &header->bundle;
    if (!(next_name || fail_no_memory(error)) || !take_members(header, &file, &next_name, error) ||
        !check_size(header, total, error) || !take_function(bundle, &file, &next_name, error)) {
        destroy(&header->cached);
        return false;
    }
    header->cached.weight = sizeof *header + bytes +
                            bundle->member_count * sizeof *bundle->members + bundle->body_bytes;
    *result = header;
    return true;
}
