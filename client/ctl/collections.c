/* The verbs for collections. */
#include "client/ctl/collections.h"

#include "client/ctl/cell.h"
#include "client/ctl/csv.h"
#include "client/ctl/input.h"
#include "client/ctl/number.h"
#include "client/ctl/records.h"
#include "client/ctl/session.h"
#include "client/ctl/verbs.h"
#include "proto/limits.h"

#include <inttypes.h>
#include <math.h>

static const gpuops_collection_options *change_options(void) {
    gpuops_collection_options *options = allocate(1, sizeof *options);
    *options = (gpuops_collection_options){.size = sizeof *options,
                                           .temporary = option_text(OPTION_TEMPORARY),
                                           .no_sync = option_text(OPTION_NO_SYNC)};
    return options;
}

/* NAME:Sn, NAME:DTYPE or NAME:DTYPE:SHAPE */
static gpuops_column parse_column(const char *word) {
    char *rest = text_of("%s", word), *name = strsep(&rest, ":"), *type = strsep(&rest, ":");
    int64_t *shape = allocate(GPUOPS_MAX_RANK, sizeof *shape);
    gpuops_column column = {name, shape, .is_text = type && *type == 'S' && !rest};
    if (column.is_text)
        rest = type + 1;
    column.dtype = column.is_text ? GPUOPS_U8 : type ? dtype_parse(type, strlen(type)) : 0;
    for (char *length; column.dtype && (length = strsep(&rest, "x"));) {
        if (column.rank == GPUOPS_MAX_RANK || !cell_is_count(length))
            column.dtype = 0;
        else
            shape[column.rank++] = strtoll(length, NULL, 10);
    }
    if (!column.dtype)
        die(EXIT_USAGE, "\"%s\" is not a column: write it like id:S36, year:i16 or vector:f16:384",
            word);
    return column;
}

void verb_create(struct words operands) {
    size_t count = operands.count - 1;
    gpuops_column *columns = allocate(count, sizeof *columns);
    for (size_t i = 0; i < count; i++)
        columns[i] = parse_column(operands.items[i + 1]);
    check(gpuops_collection_open(connection(), input_name(operands.items[0]), columns, count,
                                 change_options(), NULL));
}

bool is_collection(const char *name) {
    gpuops_array *array = NULL;
    check(gpuops_array_open(connection(), name, &array));
    gpuops_name_kind kind = gpuops_array_kind(array);
    gpuops_array_free(array);
    return kind == GPUOPS_NAME_COLLECTION;
}

gpuops_collection_info describe_collection(const char *name) {
    gpuops_collection_info info;
    check(gpuops_collection_open(connection(), name, NULL, 0, NULL, &info));
    gpuops_column *columns = allocate(info.column_count, sizeof *columns);
    for (size_t i = 0; i < info.column_count; i++) {
        int64_t *shape = allocate(GPUOPS_MAX_RANK, sizeof *shape);
        for (uint32_t axis = 0; axis < info.columns[i].rank; axis++)
            shape[axis] = info.columns[i].shape[axis];
        columns[i] = info.columns[i];
        columns[i].name = text_of("%s", columns[i].name);
        columns[i].shape = shape;
    }
    info.columns = columns;
    return info;
}

gpuops_value column_value(const gpuops_column *column, void *elements, int64_t count) {
    int64_t *shape = allocate(1 + column->rank, sizeof *shape);
    shape[0] = count;
    memcpy(shape + 1, column->shape, column->rank * sizeof *shape);
    return gpuops_memory(column->name, elements, column->dtype, 1 + column->rank, shape);
}

void verb_upsert(struct words operands) {
    const char *name = input_name(operands.items[0]);
    gpuops_collection_info info = describe_collection(name);
    void *elements[MAX_COLUMNS] = {0};
    int64_t count = input_records(operands.items[1], info.columns, info.column_count, elements);
    gpuops_value values[MAX_COLUMNS];
    for (size_t i = 0; i < info.column_count; i++)
        values[i] = column_value(&info.columns[i], elements[i], count);
    check(
        gpuops_collection_upsert(connection(), name, values, info.column_count, change_options()));
}

static gpuops_view parse_keys(const gpuops_column *key, struct words words) {
    size_t size = column_element_count(key) * dtype_size(key->dtype);
    char *keys = allocate(words.count, size);
    for (size_t i = 0; i < words.count; i++) {
        const char *word = words.items[i];
        struct number number;
        if (key->is_text && strlen(word) > size)
            die(EXIT_FAILURE, "the key \"%s\" has more than %zu bytes", word, size);
        if (key->is_text)
            stpncpy(keys + i * size, word, size);
        else if (!cell_is_count(word + (*word == '-')) || !number_parse(word, '.', &number) ||
                 !number_store(number, key->dtype, keys + i * size))
            die(EXIT_FAILURE, "the key \"%s\" is not an %s", word, dtype_name(key->dtype));
    }
    return column_value(key, keys, (int64_t)words.count).as.memory;
}

void verb_delete(struct words operands) {
    const char *name = input_name(operands.items[0]);
    gpuops_view keys = parse_keys(describe_collection(name).columns,
                                  (struct words){operands.items + 1, operands.count - 1});
    int64_t deleted = 0;
    check(gpuops_collection_delete(connection(), name, &keys, change_options(), &deleted));
    printf(option_text(OPTION_JSON) ? "{\"deleted\": %" PRId64 "}\n" : "%" PRId64 "\n", deleted);
}

/* Printing */

struct records {
    size_t count;
    gpuops_column columns[MAX_COLUMNS + 2];
    const char *elements[MAX_COLUMNS + 2];
    size_t printed;
};

static void print_text(const char *bytes, size_t size) {
    char *text = text_of("%.*s", (int)size, bytes);
    if (option_text(OPTION_JSON))
        write_json_text(stdout, text);
    else
        csv_write_text(stdout, csv_dialect(false), text);
}

static void print_numbers(const gpuops_column *column, const char *element) {
    bool json = option_text(OPTION_JSON);
    if (!json && !column->rank) {
        csv_write_number(stdout, csv_dialect(false), column->dtype, element);
        return;
    }
    fputs(!column->rank ? "" : json ? "[" : "\"[", stdout);
    for (size_t i = 0; i < column_element_count(column); i++) {
        bool is_finite = isfinite(number_real(number_load(column->dtype, element)));
        printf(json && !is_finite ? "%s\"%s\"" : "%s%s", i ? "," : "",
               number_text(column->dtype, element).text);
        element += dtype_size(column->dtype);
    }
    fputs(!column->rank ? "" : json ? "]" : "]\"", stdout);
}

static void print_header(const struct records *records) {
    for (size_t i = 0; !option_text(OPTION_JSON) && i < records->count; i++)
        printf("%s%c", records->columns[i].name,
               i + 1 < records->count ? csv_dialect(false).delimiter : '\n');
}

static void print_record(struct records *records, size_t row) {
    bool json = option_text(OPTION_JSON);
    fputs(!json ? "" : records->printed++ ? ",\n {" : "[{", stdout);
    for (size_t i = 0; i < records->count; i++) {
        const gpuops_column *column = &records->columns[i];
        size_t size = column_element_count(column) * dtype_size(column->dtype);
        fputs(!i ? "" : json ? ", " : (char[]){csv_dialect(false).delimiter, 0}, stdout);
        if (json)
            printf("\"%s\": ", column->name);
        if (column->is_text)
            print_text(records->elements[i] + row * size, size);
        else
            print_numbers(column, records->elements[i] + row * size);
    }
    putchar(json ? '}' : '\n');
}

static void print_end(const struct records *records) {
    if (option_text(OPTION_JSON))
        puts(records->printed ? "]" : "[]");
}

/* Adds the key, and then the columns of --select. Without that option, all or none. */
static void select_columns(struct records *records, const char *name,
                           const gpuops_collection_info *info, bool all) {
    if (option_text(OPTION_OUTPUT))
        die(EXIT_USAGE, "records go to standard output: use > in place of -o");
    if (option_text(OPTION_OUTPUT_HEADER))
        die(EXIT_USAGE, "records have their columns' names as a header: leave out --output-header");
    const char *select = option_text(OPTION_SELECT);
    bool is_taken[MAX_COLUMNS] = {true};
    for (size_t i = 0; i < (all && !select ? info->column_count : 1); i++)
        records->columns[records->count++] = info->columns[i];
    for (char *rest = select ? text_of("%s", select) : NULL, *item; (item = strsep(&rest, ","));) {
        size_t i = 0;
        while (i < info->column_count && strcmp(info->columns[i].name, item) != 0)
            i++;
        if (i == info->column_count)
            die(EXIT_FAILURE, "@%s has no column '%s'", name, item);
        if (!is_taken[i])
            records->columns[records->count++] = info->columns[i];
        is_taken[i] = true;
    }
}

/* Checks its size, since the collection may have been made anew since it was described. */
static const char *read_column(gpuops_array *array, const gpuops_column *column, size_t rows) {
    gpuops_view view;
    struct array_type type;
    check(gpuops_array_view(array, &view));
    if (!array_type_init(&type, view.dtype, view.rank, view.shape, &(struct error){0}) ||
        type.dtype != column->dtype ||
        array_type_count(&type) != rows * column_element_count(column))
        die(EXIT_CHANGED, "the column '%s' changed while it was read", column->name);
    char *elements = allocate(array_type_bytes(&type), 1);
    check(gpuops_array_read(array, 0, elements, array_type_bytes(&type)));
    return elements;
}

void get_records(const char *name, struct words words) {
    gpuops_collection_info info = describe_collection(name);
    struct records records = {0};
    select_columns(&records, name, &info, true);
    gpuops_view keys = parse_keys(info.columns, words);
    const char *names[MAX_COLUMNS];
    gpuops_array *arrays[MAX_COLUMNS];
    for (size_t i = 0; i < records.count; i++)
        names[i] = records.columns[i].name;
    check(gpuops_collection_get(connection(), name, &keys, names, records.count, NULL, arrays));
    for (size_t i = 0; i < records.count; i++)
        records.elements[i] = read_column(arrays[i], &records.columns[i], words.count);
    print_header(&records);
    for (size_t row = 0; row < words.count; row++)
        print_record(&records, row);
    print_end(&records);
}

const gpuops_column *searched_column(const char *name, const gpuops_collection_info *info) {
    const char *wanted = option_text(OPTION_COLUMN);
    const gpuops_column *found = NULL;
    size_t count = 0;
    for (const gpuops_column *column = info->columns; column < info->columns + info->column_count;
         column++)
        if (column->rank == 1 && !column->is_text && (!wanted || !strcmp(column->name, wanted))) {
            found = column;
            count++;
        }
    if (wanted && !found)
        die(EXIT_FAILURE, "@%s has no column of vectors that is called '%s'", name, wanted);
    if (count != 1)
        die(EXIT_USAGE, "@%s has %zu columns of vectors: name one with --column", name, count);
    return found;
}

void search_records(const char *name, const gpuops_value *queries, uint32_t k,
                    const gpuops_search_options *options) {
    gpuops_collection_info info = describe_collection(name);
    struct records records = {1, {{.name = "score", .dtype = GPUOPS_F32}}, {0}, 0};
    select_columns(&records, name, &info, false);
    gpuops_value *results = allocate(records.count, sizeof *results);
    for (size_t i = 0; i < records.count; i++)
        results[i].name = records.columns[i].name;
    check(gpuops_collection_search(connection(), name, searched_column(name, &info)->name, queries,
                                   k, results, records.count, options));
    gpuops_view scores;
    check(gpuops_array_view(results[0].as.array, &scores));
    size_t rows = k * (scores.rank == 2 ? (size_t)scores.shape[0] : 1);
    for (size_t i = 0; i < records.count; i++)
        records.elements[i] = read_column(results[i].as.array, &records.columns[i], rows);
    if (scores.rank == 2) {
        uint64_t *numbers = allocate(rows, sizeof *numbers);
        for (size_t row = 0; row < rows; row++)
            numbers[row] = row / k;
        records.columns[records.count] = (gpuops_column){.name = "query", .dtype = GPUOPS_U64};
        records.elements[records.count++] = (const char *)numbers;
    }
    float padding = options->metric >= GPUOPS_L2 ? INFINITY : -INFINITY;
    print_header(&records);
    for (size_t row = 0; row < rows; row++)
        if (((const float *)scores.data)[row] != padding)
            print_record(&records, row);
    print_end(&records);
}
