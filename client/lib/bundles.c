/* Putting bundles and functions: their bytes go to a device array, which the name then takes. */
#include "client/lib/call.h"
#include "proto/bundle.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>

enum {
    PIECE_BYTES = 16 << 20,
    LENGTH_BYTES = 8,
};

/* Each step is a public call of its own. */
struct upload {
    gpuops_connection *connection;
    gpuops_array *target;
    char *piece;
    gpuops_array **snapshots; /* for each array of a definition; null unless it is a name */
    size_t snapshot_count;
};

static gpuops_status refuse(gpuops_connection *connection, struct error error) {
    call_begin(connection);
    connection->error = error;
    return call_end(connection, false);
}

#define REFUSE(connection, ...) refuse(connection, error_of(__VA_ARGS__))

__attribute__((format(printf, 2, 3))) static struct error error_of(gpuops_status status,
                                                                   const char *format, ...) {
    struct error error = {.status = status};
    va_list args;
    va_start(args, format);
    vsnprintf(error.message, sizeof error.message, format, args);
    va_end(args);
    return error;
}

static gpuops_status refuse_deferring(gpuops_connection *connection) {
    return REFUSE(connection, GPUOPS_UNSUPPORTED,
                  "this call cannot be deferred: give gpuops_store the bytes of the file");
}

static gpuops_status upload_begin(struct upload *upload, uint64_t bytes) {
    if (!(upload->piece = malloc(MIN(bytes + 1, PIECE_BYTES))))
        return REFUSE(upload->connection, GPUOPS_NO_MEMORY, "out of host memory");
    return gpuops_array_new(upload->connection, GPUOPS_DEVICE, GPUOPS_U8, 1,
                            (int64_t[]){(int64_t)bytes}, &upload->target);
}

/* Stores what was uploaded, if `status` says that all went well, and frees the upload. */
static gpuops_status upload_end(struct upload *upload, gpuops_status status, const char *name,
                                const gpuops_store_options *given) {
    gpuops_connection *connection = upload->connection;
    while (upload->snapshot_count)
        gpuops_array_free(upload->snapshots[--upload->snapshot_count]);
    free((void *)upload->snapshots);
    gpuops_store_options options;
    if (!status && !options_read(connection, given, &options, sizeof options))
        status = refuse(connection, connection->error);
    if (!status) {
        gpuops_value value = gpuops_use(name, upload->target);
        options.size = sizeof options;
        options.take = true;
        options.kinds = (const gpuops_name_kind[]){GPUOPS_NAME_BUNDLE};
        status = gpuops_store(connection, &value, 1, &options, NULL);
    }
    gpuops_array_free(upload->target);
    free(upload->piece);
    return status;
}

gpuops_status gpuops_load(gpuops_connection *connection, const char *name, const char *path,
                          const gpuops_store_options *options) {
    if (connection->deferred)
        return refuse_deferring(connection);
    CLEANUP(close_fd) int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat info;
    if (fd < 0 || fstat(fd, &info) != 0)
        return REFUSE(connection, GPUOPS_NOT_FOUND, "cannot open %s: %s", path, strerror(errno));
    if (!S_ISREG(info.st_mode))
        return REFUSE(connection, GPUOPS_INVALID, "%s is not a regular file", path);
    struct upload upload = {.connection = connection};
    uint64_t bytes = (uint64_t)info.st_size;
    gpuops_status status = upload_begin(&upload, bytes);
    for (uint64_t done = 0; !status && done < bytes;) {
        ssize_t got = TEMP_FAILURE_RETRY(read(fd, upload.piece, MIN(bytes - done, PIECE_BYTES)));
        status = got > 0 ? gpuops_array_write(upload.target, done, upload.piece, (size_t)got)
                         : REFUSE(connection, GPUOPS_INVALID, "cannot read %s: %s", path,
                                  got ? strerror(errno) : "it was cut short meanwhile");
        done += (uint64_t)got;
    }
    return upload_end(&upload, status, name, options);
}

/* Define */

/* At a depth of 2, it is a string in JSON that is itself inside a string. */
static void write_string(FILE *file, const char *text, int depth) {
    fputs(depth == 1 ? "\"" : "\\\"", file);
    for (; *text; text++)
        if ((uint8_t)*text < ' ' || *text == '"' || *text == '\\')
            fprintf(file, depth == 1 ? "\\u%04x" : "\\\\u%04x", *text);
        else
            putc(*text, file);
    fputs(depth == 1 ? "\"" : "\\\"", file);
}

static void write_names(FILE *file, const char *key, const char *const *names, size_t count) {
    fprintf(file, ",\"%s\":\"[", key);
    for (size_t i = 0; i < count; i++) {
        fputs(i ? "," : "", file);
        write_string(file, names[i], 2);
    }
    fputs("]\"", file);
}

static void write_metadata(FILE *file, const gpuops_definition *definition) {
    fputs("\"__metadata__\":{", file);
    if (definition->expression) {
        fputs("\"" FUNCTION_FORMAT_KEY "\":\"" FUNCTION_FORMAT "\",\"" FUNCTION_EXPRESSION_KEY
              "\":",
              file);
        write_string(file, definition->expression, 1);
        write_names(file, FUNCTION_PARAMETERS_KEY, definition->parameters,
                    definition->parameter_count);
        if (definition->result_count)
            write_names(file, FUNCTION_RESULTS_KEY, definition->results, definition->result_count);
    }
    putc('}', file);
}

static void write_entry(FILE *file, const char *key, const struct array_type *type,
                        uint64_t offset) {
    putc(',', file);
    write_string(file, key, 1);
    fputs(":{\"dtype\":\"", file);
    for (const char *next = dtype_name(type->dtype); *next; next++)
        putc(*next >= 'a' ? *next - 'a' + 'A' : *next, file);
    fputs("\",\"shape\":[", file);
    for (uint32_t axis = 0; axis < type->rank; axis++)
        fprintf(file, "%s%" PRId64, axis ? "," : "", type->shape[axis]);
    fprintf(file, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", offset,
            offset + array_type_bytes(type));
}

/* Null if memory ran out. */
static char *make_header(const gpuops_definition *definition, const struct array_type *types,
                         size_t *bytes) {
    char *header = NULL;
    FILE *file = open_memstream(&header, bytes);
    if (!file)
        return NULL;
    fprintf(file, "%*s{", LENGTH_BYTES, "");
    write_metadata(file, definition);
    for (uint64_t i = 0, offset = 0; i < definition->array_count; i++) {
        write_entry(file, definition->arrays[i].name, &types[i], offset);
        offset += array_type_bytes(&types[i]);
    }
    fprintf(file, "}%*s", (int)(-(ftell(file) + 1) & (LENGTH_BYTES - 1)), "");
    if (ferror(file) | fclose(file) || !header) {
        free(header);
        return NULL;
    }
    return memcpy(header, &(uint64_t){*bytes - LENGTH_BYTES}, LENGTH_BYTES);
}

/* An opened name has the type of its last view, and may change while it is copied. */
static gpuops_status hold_names(struct upload *upload, const gpuops_definition *definition) {
    gpuops_connection *connection = upload->connection;
    upload->snapshots = (gpuops_array **)calloc(definition->array_count + 1, sizeof(void *));
    if (!upload->snapshots)
        return REFUSE(connection, GPUOPS_NO_MEMORY, "out of host memory");
    upload->snapshot_count = definition->array_count;
    gpuops_status status = GPUOPS_OK;
    for (size_t i = 0; !status && i < definition->array_count; i++) {
        if (definition->arrays[i].kind != GPUOPS_ARRAY)
            continue;
        const gpuops_array *array = definition->arrays[i].as.array;
        struct error error;
        if (!array_check_connection(array, connection, &error))
            return refuse(connection, error);
        if (array->place == PLACE_NAMED)
            status =
                gpuops_snapshot(connection, &(const char *){array->tail}, 1, &upload->snapshots[i]);
    }
    return status;
}

static gpuops_value source_of(const struct upload *upload, const gpuops_definition *definition,
                              size_t index) {
    gpuops_value value = definition->arrays[index];
    if (upload->snapshots[index])
        value.as.array = upload->snapshots[index];
    return value;
}

static bool find_type(const gpuops_value *value, struct array_type *type, struct error *error) {
    if (!value->name || (value->kind != GPUOPS_MEMORY && value->kind != GPUOPS_ARRAY))
        return fail(error, GPUOPS_INVALID,
                    "each array of a bundle is memory or a gpuops_array, with its key as its name");
    const gpuops_view *view = &value->as.memory;
    if (value->kind == GPUOPS_MEMORY)
        return array_type_init(type, view->dtype, view->rank, view->shape, error);
    *type = value->as.array->type;
    return (value->as.array->kind != GPUOPS_NAME_BUNDLE &&
            value->as.array->kind != GPUOPS_NAME_FUNCTION) ||
           fail(error, GPUOPS_INVALID, "'%s' is a bundle, and an array is needed here",
                value->name);
}

static gpuops_status upload_array(struct upload *upload, const gpuops_value *value, uint64_t offset,
                                  uint64_t bytes) {
    if (value->kind == GPUOPS_MEMORY)
        return gpuops_array_write(upload->target, offset, value->as.memory.data, bytes);
    gpuops_status status = GPUOPS_OK;
    for (uint64_t done = 0; !status && done < bytes; done += PIECE_BYTES) {
        size_t size = MIN(bytes - done, PIECE_BYTES);
        if (!(status = gpuops_array_read(value->as.array, done, upload->piece, size)))
            status = gpuops_array_write(upload->target, offset + done, upload->piece, size);
    }
    return status;
}

static gpuops_status upload_definition(struct upload *upload, const gpuops_definition *definition) {
    struct error error;
    size_t count = definition->array_count, header_bytes;
    if (count > MAX_BUNDLE_ARRAYS)
        return REFUSE(upload->connection, GPUOPS_LIMIT, "a bundle has at most %d arrays, not %zu",
                      MAX_BUNDLE_ARRAYS, count);
    gpuops_status status = hold_names(upload, definition);
    if (status)
        return status;
    CLEANUP(free_pointer) struct array_type *types = calloc(count + 1, sizeof *types);
    for (size_t i = 0; types && i < count; i++) {
        gpuops_value source = source_of(upload, definition, i);
        if (!find_type(&source, &types[i], &error))
            // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not see CLEANUP
            return refuse(upload->connection, error);
    }
    CLEANUP(free_pointer)
    char *header = types ? make_header(definition, types, &header_bytes) : NULL;
    if (!header)
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): likewise
        return REFUSE(upload->connection, GPUOPS_NO_MEMORY, "out of host memory");
    uint64_t end = header_bytes;
    for (size_t i = 0; i < count; i++)
        bundle_place(&end, array_type_bytes(&types[i]));
    status = upload_begin(upload, end);
    if (!status)
        status = gpuops_array_write(upload->target, 0, header, end = header_bytes);
    for (size_t i = 0; !status && i < count; i++) {
        uint64_t bytes = array_type_bytes(&types[i]);
        gpuops_value source = source_of(upload, definition, i);
        status = upload_array(upload, &source, bundle_place(&end, bytes), bytes);
    }
    return status;
}

gpuops_status gpuops_define(gpuops_connection *connection, const char *name,
                            const gpuops_definition *given, const gpuops_store_options *options) {
    if (connection->deferred)
        return refuse_deferring(connection);
    gpuops_definition definition;
    if (!options_read(connection, given, &definition, sizeof definition))
        return refuse(connection, connection->error);
    struct upload upload = {.connection = connection};
    return upload_end(&upload, upload_definition(&upload, &definition), name, options);
}
