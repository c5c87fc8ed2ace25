/* Moves bundles between files and the daemon, and has the verbs define and call. */
#include "client/ctl/bundles.h"

#include "client/ctl/input.h"
#include "client/ctl/listing.h"
#include "client/ctl/output.h"
#include "client/ctl/progress.h"
#include "client/ctl/replace.h"
#include "client/ctl/session.h"
#include "client/ctl/verbs.h"
#include "proto/bundle.h"
#include "proto/bundle_file.h"

gpuops_value bundle_upload(const char *path) {
    CLEANUP(bundle_file_close) struct bundle_file file;
    struct error error;
    if (!bundle_file_open(&file, path, &error) || !bundle_file_lay_out(&file, &error))
        die(EXIT_FAILURE, "%s: %s", path, error.message);
    gpuops_array *array = NULL;
    check(gpuops_array_new(connection(), GPUOPS_DEVICE, GPUOPS_U8, 1,
                           (int64_t[]){(int64_t)file.bytes}, &array));
    char *piece = allocate(MIN(file.bytes, PIECE_BYTES), 1);
    for (uint64_t done = 0, size; done < file.bytes; done += size) {
        size = MIN(PIECE_BYTES, file.bytes - done);
        if (!bundle_file_read(&file, piece, size, &error))
            die(EXIT_FAILURE, "%s: %s", path, error.message);
        check(gpuops_array_write(array, done, piece, size));
        progress_show(path, done + size, file.bytes);
    }
    return gpuops_use(NULL, array);
}

static void list_keys(const struct safetensors *header) {
    static const struct column columns[] = {{"KEY", "key", STYLE_TEXT},
                                            {"DTYPE", "dtype", STYLE_TEXT},
                                            {"SHAPE", "shape", STYLE_SHAPE},
                                            {0}};
    json_auto_t *rows = json_array();
    for (const struct tensor *tensor = header->tensors; tensor < header->tensors + header->count;
         tensor++) {
        json_t *shape = json_object_get(json_object_get(header->json, tensor->key), "shape");
        if (json_array_append_new(rows, json_pack("{ss ss sO}", "key", tensor->key, "dtype",
                                                  dtype_name(tensor->type.dtype), "shape", shape)))
            die(EXIT_FAILURE, "out of memory");
    }
    option_text(OPTION_JSON) ? print_json(rows) : listing_print(stdout, columns, rows);
}

static void write_tensors(FILE *file, const char *path, gpuops_array *snapshot,
                          const struct safetensors *header) {
    char *piece = allocate(MIN(header->file_bytes, PIECE_BYTES), 1);
    uint64_t end = header->header_bytes;
    for (const struct tensor *tensor = header->tensors; tensor < header->tensors + header->count;
         tensor++) {
        uint64_t bytes = array_type_bytes(&tensor->type), offset = bundle_place(&end, bytes);
        for (uint64_t done = 0, size; done < bytes && !ferror(file); done += size) {
            size = MIN(PIECE_BYTES, bytes - done);
            check(gpuops_array_read(snapshot, offset + done, piece, size));
            fwrite(piece, 1, size, file);
            progress_show(path, tensor->offset + done + size, header->file_bytes);
        }
    }
}

void bundle_deliver(gpuops_array *snapshot) {
    const char *path = option_text(OPTION_OUTPUT);
    char start[SAFETENSORS_LENGTH_BYTES];
    uint64_t bytes;
    struct error error;
    check(gpuops_array_read(snapshot, 0, start, sizeof start));
    if (!safetensors_header_bytes(start, &bytes, &error))
        die(EXIT_FAILURE, "%s", error.message);
    char *text = allocate(bytes, 1);
    check(gpuops_array_read(snapshot, 0, text, bytes));
    CLEANUP(safetensors_free) struct safetensors header;
    if (!safetensors_parse(text, bytes, &header, &error))
        die(EXIT_FAILURE, "%s", error.message);
    if (!path || !strcmp(path, "-")) {
        list_keys(&header);
        return;
    }
    const char *ending = strrchr(path, '.');
    if (!ending || strcmp(ending, ".safetensors") != 0)
        die(EXIT_USAGE,
            "a bundle goes to a .safetensors file: for one of its arrays, get NAME[KEY]");
    replace_check(path);
    FILE *file = replace_begin(path);
    fwrite(text, 1, bytes, file);
    write_tensors(file, path, snapshot, &header);
    replace_finish(file, path);
    replace_commit();
}

const char *quoted(const char *text) {
    char *escaped = allocate(strlen(text) + 1, strlen("\\x00")), *end = escaped;
    for (; *text; text++)
        if ((uint8_t)*text < ' ' || *text == '"' || *text == '\\')
            end += sprintf(end, "\\x%02x", *text);
        else
            *end++ = *text;
    return text_of("\"%s\"", escaped);
}

/* A bundle is made in this process, so a named array is read here, at one moment. */
static gpuops_value member_value(char *word) {
    gpuops_value value = input_array(input_split_variable(word), 0);
    if (value.kind == GPUOPS_NAMED) {
        const char *name = value.as.named;
        value.kind = GPUOPS_ARRAY;
        check(gpuops_snapshot(connection(), &name, 1, &value.as.array));
    }
    value.name = word;
    return value;
}

static size_t add_arrays_of(const char *path, gpuops_value *arrays, size_t count) {
    CLEANUP(bundle_file_close) struct bundle_file file;
    struct error error;
    if (!bundle_file_open(&file, path, &error))
        die(EXIT_FAILURE, "%s: %s", path, error.message);
    for (size_t i = 0; i < file.count; i++) {
        arrays[count] = input_member(&file, i, path, 0);
        arrays[count++].name = text_of("%s", file.tensors[i].key);
    }
    return count;
}

void verb_define(struct words operands) {
    struct words files = option_all(OPTION_ARRAYS);
    const char **parameters = allocate(operands.count, sizeof *parameters);
    gpuops_value *arrays =
        allocate(operands.count + files.count * MAX_BUNDLE_ARRAYS, sizeof *arrays);
    gpuops_definition definition = {.size = sizeof definition,
                                    .expression = operands.items[1],
                                    .parameters = parameters,
                                    .arrays = arrays};
    for (size_t i = 2; i < operands.count; i++)
        if (strchr(operands.items[i], '='))
            arrays[definition.array_count++] = member_value(text_of("%s", operands.items[i]));
        else
            parameters[definition.parameter_count++] = operands.items[i];
    for (size_t i = 0; i < files.count; i++)
        definition.array_count = add_arrays_of(files.items[i], arrays, definition.array_count);
    gpuops_store_options options = put_options();
    check(gpuops_define(connection(), input_name(operands.items[0]), &definition, &options));
}

void verb_call(struct words operands) {
    const char *name = input_name(operands.items[0]);
    json_auto_t *function = query(text_of("function %s", name));
    size_t result_count = (size_t)json_integer_value(json_object_get(function, "result_count"));
    gpuops_job_options options = job_options();
    gpuops_value *results = output_results(result_count);
    gpuops_value *args = allocate(operands.count, sizeof *args);
    for (size_t i = 1; i < operands.count; i++) {
        char *word = text_of("%s", operands.items[i]);
        bool has_keyword = strchr(word, '=');
        args[i - 1] = input_value(has_keyword ? input_split_variable(word) : word);
        args[i - 1].name = has_keyword ? word : NULL;
    }
    output_guard_names(results, result_count);
    check(
        gpuops_call(connection(), name, args, operands.count - 1, results, result_count, &options));
    output_deliver(results, result_count);
}
