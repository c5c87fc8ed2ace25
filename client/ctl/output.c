/* Streams arrays off the device, as .npy, CSV or JSON. */
#include "client/ctl/output.h"

#include "client/ctl/input.h"
#include "client/ctl/number.h"
#include "client/ctl/progress.h"
#include "client/ctl/replace.h"
#include "client/ctl/session.h"
#include "proto/npy.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum format {
    FORMAT_NPY,
    FORMAT_CSV,
    FORMAT_TSV,
    FORMAT_JSON,
};

static enum format format_of(const char *path) {
    static const char *const endings[] = {
        [FORMAT_NPY] = ".npy", [FORMAT_CSV] = ".csv", [FORMAT_TSV] = ".tsv"};
    const char *ending = strrchr(path, '.');
    for (size_t format = 0; ending && format < COUNT_OF(endings); format++)
        if (!strcasecmp(ending, endings[format]))
            return (enum format)format;
    die(EXIT_USAGE, "cannot tell the format of %s: end it in .npy, .csv or .tsv, or use @name",
        path);
}

gpuops_value output_result(const char *target) {
    if (*target == '@')
        return gpuops_named(target, target + 1);
    if (strcmp(target, "-") != 0) {
        format_of(target);
        replace_check(target);
    }
    return (gpuops_value){.name = target, .kind = GPUOPS_NEW_DEVICE};
}

gpuops_value *output_results(size_t count) {
    struct words targets = option_all(OPTION_OUTPUT);
    if (targets.count && targets.count != count)
        die(EXIT_USAGE, "give one -o for each result: %zu here, not %zu", count, targets.count);
    gpuops_value *results = allocate(count, sizeof *results);
    for (size_t i = 0; i < count; i++) {
        results[i] = output_result(targets.count ? targets.items[i] : "-");
        for (size_t earlier = 0; earlier < i; earlier++)
            if (!strcmp(results[earlier].name, results[i].name) &&
                strcmp(results[i].name, "-") != 0)
                die(EXIT_USAGE, "two results would go to %s", results[i].name);
    }
    return results;
}

static void write_text(FILE *file, enum format format, const struct array_type *type,
                       const char *piece, uint64_t first, uint64_t count) {
    uint64_t width = type->rank > 1 ? (uint64_t)type->shape[type->rank - 1] : 1;
    for (uint64_t i = first; i < first + count; i++, piece += dtype_size(type->dtype)) {
        struct number_text number = number_text(type->dtype, piece);
        if (format == FORMAT_JSON) {
            const char *quote = isfinite(number_real(number_load(type->dtype, piece))) ? "" : "\"";
            fprintf(file, "%s%s%s%s", i ? ", " : "", quote, number.text, quote);
        } else {
            fputs(number.text, file);
            putc((i + 1) % width == 0 ? '\n' : format == FORMAT_TSV ? '\t' : ',', file);
        }
    }
}

static void write_json_header(FILE *file, const struct array_type *type) {
    fprintf(file, "{\"dtype\": \"%s\", \"shape\": [", dtype_name(type->dtype));
    for (uint32_t axis = 0; axis < type->rank; axis++)
        fprintf(file, "%s%" PRId64, axis ? ", " : "", type->shape[axis]);
    fputs("], \"data\": [", file);
}

static void write_array(FILE *file, enum format format, const gpuops_value *result) {
    gpuops_view view;
    check(gpuops_array_view(result->as.array, &view));
    struct array_type type;
    struct error error;
    if (!array_type_init(&type, view.dtype, view.rank, view.shape, &error))
        die(EXIT_FAILURE, "%s", error.message);
    if (format == FORMAT_NPY)
        npy_write_header(file, &type);
    if (format == FORMAT_JSON)
        write_json_header(file, &type);

    uint64_t total = array_type_bytes(&type), size = dtype_size(type.dtype);
    char *piece = allocate(MIN(total, PIECE_BYTES), 1);
    for (uint64_t done = 0, bytes; done < total && !ferror(file); done += bytes) {
        bytes = MIN(PIECE_BYTES, total - done);
        check(gpuops_array_read(result->as.array, done, piece, bytes));
        if (format == FORMAT_NPY)
            fwrite(piece, 1, bytes, file);
        else
            write_text(file, format, &type, piece, done / size, bytes / size);
        if (file != stdout)
            progress_show(result->name, done + bytes, total);
    }
    if (format == FORMAT_JSON)
        fputs("]}", file);
}

void output_guard_names(gpuops_value *results, size_t count) {
    for (gpuops_value *result = results; result < results + count; result++)
        if (result->kind == GPUOPS_NAMED && input_generation_read(result->name + 1))
            *result = (gpuops_value){.name = result->name, .kind = GPUOPS_NEW_DEVICE};
}

/* Those that the job has not stored itself. */
static void store_arrays(const gpuops_value *results, size_t count) {
    gpuops_value *values = allocate(count, sizeof *values);
    size_t stored = 0;
    for (const gpuops_value *result = results; result < results + count; result++)
        if (result->kind != GPUOPS_NAMED && *result->name == '@')
            values[stored++] = gpuops_use(result->name + 1, result->as.array);
    gpuops_store_options options = {.size = sizeof options, .take = true};
    uint64_t *generations = allocate(stored, sizeof *generations);
    for (size_t i = 0; i < stored; i++)
        if ((generations[i] = input_generation_read(values[i].name)))
            options.if_generations = generations;
    for (size_t i = 0; i < stored && options.if_generations; i++)
        generations[i] = generations[i] ? generations[i] : input_generation(values[i].name);
    if (stored)
        check(gpuops_store(connection(), values, stored, &options, NULL));
}

void output_deliver(const gpuops_value *results, size_t count) {
    bool json = option_text(OPTION_JSON);
    size_t printed = 0;
    for (const gpuops_value *result = results; result < results + count; result++) {
        if (*result->name == '@')
            continue;
        if (!strcmp(result->name, "-")) {
            fputs(json ? (printed ? ",\n " : "[") : (printed ? "\n" : ""), stdout);
            write_array(stdout, json ? FORMAT_JSON : FORMAT_CSV, result);
            printed++;
        } else {
            FILE *file = replace_begin(result->name);
            write_array(file, format_of(result->name), result);
            replace_finish(file, result->name);
        }
    }
    if (json)
        puts(printed ? "]" : "[]");
    flush_output();
    store_arrays(results, count);
    replace_commit();
}
