/* Streams arrays off the device, as .npy, CSV or JSON. */
#include "client/ctl/output.h"

#include "client/ctl/csv.h"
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

/* Whether the results are the columns of one table. */
static bool is_one_table(void) {
    return option_text(OPTION_OUTPUT_HEADER) || option_text(OPTION_BY);
}

static gpuops_value *table_results(size_t count) {
    const char *target = option_text(OPTION_OUTPUT) ?: "-";
    bool is_printed = !strcmp(target, "-");
    if (option_all(OPTION_OUTPUT).count > 1 || *target == '@' ||
        (!is_printed && format_of(target) == FORMAT_NPY))
        die(EXIT_USAGE, "with --by or --output-header, the results go to one .csv or .tsv file");
    if (is_printed && option_text(OPTION_JSON) && option_text(OPTION_OUTPUT_HEADER))
        die(EXIT_USAGE, "JSON has no header: leave out --json or --output-header");
    gpuops_value *results = allocate(count, sizeof *results), result = output_result(target);
    for (size_t i = 0; i < count; i++)
        results[i] = result;
    return results;
}

gpuops_value *output_results(size_t count) {
    csv_dialect(false); /* refuses wrong options before the job runs */
    if (is_one_table())
        return table_results(count);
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
    struct dialect dialect = csv_dialect(format == FORMAT_TSV);
    for (uint64_t i = first; i < first + count; i++, piece += dtype_size(type->dtype)) {
        if (format == FORMAT_JSON) {
            struct number_text number = number_text(type->dtype, piece);
            const char *quote = isfinite(number_real(number_load(type->dtype, piece))) ? "" : "\"";
            fprintf(file, "%s%s%s%s", i ? ", " : "", quote, number.text, quote);
        } else {
            csv_write_number(file, dialect, type->dtype, piece);
            putc((i + 1) % width == 0 ? '\n' : dialect.delimiter, file);
        }
    }
}

static void write_json_header(FILE *file, const struct array_type *type) {
    fprintf(file, "{\"dtype\": \"%s\", \"shape\": [", dtype_name(type->dtype));
    for (uint32_t axis = 0; axis < type->rank; axis++)
        fprintf(file, "%s%" PRId64, axis ? ", " : "", type->shape[axis]);
    fputs("], \"data\": [", file);
}

static struct array_type type_of(const gpuops_value *result) {
    gpuops_view view;
    check(gpuops_array_view(result->as.array, &view));
    struct array_type type;
    struct error error;
    if (!array_type_init(&type, view.dtype, view.rank, view.shape, &error))
        die(EXIT_FAILURE, "%s", error.message);
    return type;
}

static void write_array(FILE *file, enum format format, const gpuops_value *result,
                        const struct labels *groups) {
    struct array_type type = type_of(result);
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
    for (size_t i = 0; groups && i < groups->count; i++) {
        fputs(i ? ", " : "], \"labels\": [", file);
        write_json_text(file, groups->items[i]);
    }
    if (format == FORMAT_JSON)
        fputs("]}", file);
}

/* A result as columns of a table: its first axis gives the rows. */
struct block {
    gpuops_dtype dtype;
    uint64_t rows, width;
    char *piece;
};

static struct block *measure_blocks(const gpuops_value *results, size_t count,
                                    const struct labels *groups) {
    struct block *blocks = allocate(count, sizeof *blocks);
    for (size_t i = 0; i < count; i++) {
        struct array_type type = type_of(&results[i]);
        if (type.rank > 2)
            die(EXIT_FAILURE, "result %zu has %u axes, and a table has 2: reshape it", i + 1,
                type.rank);
        blocks[i] = (struct block){type.dtype, type.rank ? (uint64_t)type.shape[0] : 1,
                                   type.rank == 2 ? (uint64_t)type.shape[1] : 1, NULL};
        if (groups && blocks[i].rows != groups->count)
            die(EXIT_FAILURE,
                "result %zu needs a row for each of the %zu labels, and has %" PRIu64
                ": use bincount(group, ..., minlength=group_count)",
                i + 1, groups->count, blocks[i].rows);
        if (blocks[i].rows != blocks[0].rows)
            die(EXIT_FAILURE,
                "results 1 and %zu cannot stand side by side: they have %" PRIu64 " and %" PRIu64
                " rows",
                i + 1, blocks[0].rows, blocks[i].rows);
    }
    return blocks;
}

static void write_header(FILE *file, struct dialect dialect, uint64_t width, bool has_labels) {
    if (!option_text(OPTION_OUTPUT_HEADER))
        return;
    char *rest = text_of("%s", option_text(OPTION_OUTPUT_HEADER));
    const char **names = allocate(strlen(rest) + 2, sizeof *names);
    size_t count = 0;
    if (has_labels)
        names[count++] = option_text(OPTION_BY);
    while (rest)
        names[count++] = table_next_pick(&rest).name;
    if (count - has_labels != width)
        die(EXIT_USAGE,
            "--output-header needs a name for each column of the results: %" PRIu64
            " here, not %zu. A vector x is a column, and x[None] a row",
            width, count - has_labels);
    for (size_t i = 0; i < count; i++) {
        csv_write_text(file, dialect, names[i]);
        putc(i + 1 < count ? dialect.delimiter : '\n', file);
    }
}

static void write_row(FILE *file, struct dialect dialect, const struct block *blocks, size_t count,
                      uint64_t row, const char *label) {
    bool has_cells = label;
    if (label)
        csv_write_text(file, dialect, label);
    for (const struct block *block = blocks; block < blocks + count; block++)
        for (uint64_t i = row * block->width; i < (row + 1) * block->width; i++, has_cells = true) {
            if (has_cells)
                putc(dialect.delimiter, file);
            csv_write_number(file, dialect, block->dtype,
                             block->piece + i * dtype_size(block->dtype));
        }
    putc('\n', file);
}

static void write_table(FILE *file, enum format format, const gpuops_value *results, size_t count,
                        const struct labels *groups) {
    struct dialect dialect = csv_dialect(format == FORMAT_TSV);
    struct block *blocks = measure_blocks(results, count, groups);
    uint64_t rows = blocks[0].rows, width = 0;
    for (size_t i = 0; i < count; i++)
        width += blocks[i].width;
    write_header(file, dialect, width, groups);
    uint64_t at_once = MIN(rows, 1 + PIECE_BYTES / sizeof(double) / MAX(width, 1));
    for (size_t i = 0; i < count; i++)
        blocks[i].piece = allocate(at_once * blocks[i].width, dtype_size(blocks[i].dtype));
    for (uint64_t row = 0; row < rows && !ferror(file); row++) {
        for (size_t i = 0; row % at_once == 0 && i < count; i++) {
            uint64_t row_bytes = blocks[i].width * dtype_size(blocks[i].dtype);
            check(gpuops_array_read(results[i].as.array, row * row_bytes, blocks[i].piece,
                                    MIN(at_once, rows - row) * row_bytes));
        }
        write_row(file, dialect, blocks, count, row % at_once, groups ? groups->items[row] : NULL);
    }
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
    output_deliver_groups(results, count, NULL);
}

void output_deliver_groups(const gpuops_value *results, size_t count, const struct labels *groups) {
    bool json = option_text(OPTION_JSON);
    size_t printed = 0;
    if (groups)
        measure_blocks(results, count, groups);
    for (const gpuops_value *result = results; result < results + count; result++) {
        if (*result->name == '@')
            continue;
        bool is_printed = !strcmp(result->name, "-");
        FILE *file = is_printed ? stdout : replace_begin(result->name);
        enum format format = !is_printed ? format_of(result->name)
                             : json      ? FORMAT_JSON
                                         : FORMAT_CSV;
        bool writes_all = is_one_table() && format != FORMAT_JSON;
        if (is_printed)
            fputs(json ? (printed++ ? ",\n " : "[") : (printed++ ? "\n" : ""), stdout);
        if (writes_all)
            write_table(file, format, results, count, groups);
        else
            write_array(file, format, result, groups);
        if (!is_printed)
            replace_finish(file, result->name);
        if (writes_all)
            break;
    }
    if (json)
        puts(printed ? "]" : "[]");
    flush_output();
    store_arrays(results, count);
    replace_commit();
}
