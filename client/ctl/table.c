/* Opens a table and picks its columns. Each step reads the text again, so that no more
 * than a row is held beside it. */
#include "client/ctl/table.h"

#include "client/ctl/cell.h"
#include "client/ctl/table_rows.h"
#include "proto/util.h"

#include <stdio.h>
#include <string.h>

static bool fail_no_column(const struct table *table, const char *name) {
    char names[300] = "";
    size_t used = 0;
    for (size_t column = table->margin; column < table->width && used < sizeof names; column++) {
        const char *title = layout_column_name(&table->layout, column);
        const char *quote = strchr(title, ',') ? "\"" : "";
        if (*title)
            used += (size_t)snprintf(names + used, sizeof names - used, "%s%s%s%s",
                                     used ? ", " : "", quote, title, quote);
    }
    if (!*table->options->columns)
        return fail(table->error, GPUOPS_INVALID, "there is no column \"%.64s\": %s%s", name,
                    used ? "use one of " : "add a header, or use the table whole", names);
    return fail(table->error, GPUOPS_INVALID,
                "there is no column \"%.64s\": use an index below %zu%s%s", name,
                table->width - table->margin, used ? ", or one of " : "", names);
}

static size_t count_named(const struct table *table, const char *name,
                          int (*compare)(const char *, const char *), size_t *found) {
    size_t matches = 0;
    for (size_t column = table->margin; *name && column < table->width; column++)
        if (!compare(layout_column_name(&table->layout, column), name)) {
            *found = column;
            matches++;
        }
    return matches;
}

static size_t count_alike(const struct table *table, const char *name, size_t *found) {
    return count_named(table, name, strcmp, found)       ?:
           count_named(table, name, strcasecmp, found) ?:
               count_named(table, name + (*name == '#'), strcmp, found);
}

bool table_find_column(const struct table *table, const char *name, size_t *found) {
    size_t named, matches = count_alike(table, name, &named);
    if (!matches)
        return fail_no_column(table, name);
    *found = named;
    return matches == 1 ||
           fail_at(table->error, table->layout.header.line, named,
                   "several columns are called \"%.64s\": rename one, or pick it by its index",
                   name);
}

/* Without a header, an empty column may be one of missing values. */
static bool pick_data_columns(struct table *table) {
    size_t first = table->margin + (table->options->row_names == ANSWER_YES);
    for (size_t column = MAX(first, table->layout.label_columns); column < table->width; column++)
        if (table->is_used[column] || !table->layout.header.count)
            table->columns[table->column_count++] = column;
    return table->column_count ||
           fail_at(table->error, table->layout.model_line, 0,
                   "there is no column beside the row names: give --row-names no");
}

// NOLINTBEGIN(clang-analyzer-unix.Malloc): the analyzer does not see what CLEANUP frees
struct pick table_next_pick(char **rest) {
    char *name = *rest + strspn(*rest, " "), *end = name;
    while ((*name == '"' || *name == '\'') && (end = strchr(end + 1, *name)))
        if (!end[1] || end[1] == ',') {
            *rest = end[1] ? end + 2 : NULL;
            *end = '\0';
            return (struct pick){.name = name + 1};
        }
    strsep(rest, ",");
    long long index = strtoll(name, &end, 10);
    return (struct pick){name, end != name && !*end, index};
}

static bool pick_columns(struct table *table) {
    const char *wanted = table->options->columns;
    CLEANUP(free_pointer) char *names = strdup(wanted ? wanted : "");
    table->columns = calloc(1 + (wanted ? strlen(wanted) : table->width), sizeof(size_t));
    if (!names || !table->columns)
        return fail_no_memory(table->error);
    if (!wanted)
        return pick_data_columns(table);
    long long count = (long long)(table->width - table->margin);
    for (char *rest = names; rest;) {
        struct pick pick = table_next_pick(&rest);
        size_t *column = &table->columns[table->column_count++];
        if (pick.is_integer && pick.index < count && pick.index >= -count)
            *column = table->margin + (size_t)(pick.index < 0 ? pick.index + count : pick.index);
        else if (!table_find_column(table, pick.name, column))
            return false;
    }
    return true;
}

/* Where no cell is a number, nothing tells a comment from a row that begins with #. */
static bool measure_any_text(struct table *table) {
    table_rewind(table, 1);
    table->layout.data.has_text = table->options->columns && table->layout.model_count > 1 &&
                                  table_next_row(table) && !row_has(&table->row, cell_is_value);
    return table_measure(table);
}

bool table_open(struct table *table, const char *text, size_t size, const char *name) {
    const struct table_options *options = table->options;
    struct sheet sheet;
    size_t unused;
    if (!sheet_open(&sheet, text, size, options->delimiter, options->decimal, table->error))
        return false;
    sheet.keep_empty_rows = options->missing_is_nan;
    table->decimal = options->decimal;
    bool is_open = layout_find(&table->layout, sheet, options) && measure_any_text(table);
    if (!name || options->header == ANSWER_NO || (is_open && count_alike(table, name, &unused)))
        return is_open;

    struct error first_error = *table->error;
    size_t first_data_line = is_open && !table->layout.header.count ? table->layout.model_line : 0;
    CLEANUP(table_free)
    struct table named = {.options = options, .error = table->error, .decimal = options->decimal};
    *table->error = (struct error){0};
    /* A line of one cell may be a title, so it counts only above data that has no header. */
    bool has_name = layout_find_named(&named.layout, sheet, name, false) &&
                    (named.layout.model_count > 1 || named.layout.header.line < first_data_line);
    named.layout.data.keep_blank_lines = named.layout.model_count == 1;
    if (has_name && measure_any_text(&named)) {
        struct table first = *table;
        *table = named;
        named = first;
        return true;
    }
    if (!is_open)
        *table->error = first_error;
    return is_open && !has_name;
}

bool table_parse(const char *text, size_t size, const struct table_options *options,
                 struct array_type *type, void **elements, struct error *error) {
    CLEANUP(table_free) struct table table = {.options = options, .error = error};
    CLEANUP(free_pointer) char *picks = strdup(options->columns ? options->columns : "0");
    if (!picks)
        return fail_no_memory(error);
    struct pick pick = {.is_integer = true};
    for (char *rest = picks; rest && pick.is_integer;)
        pick = table_next_pick(&rest);
    CLEANUP(free_pointer) void *converted = NULL;
    if (!table_open(&table, text, size, pick.is_integer || !*pick.name ? NULL : pick.name) ||
        !pick_columns(&table) || !table_find_decimal(&table) || !table_check_no_total_row(&table) ||
        !table_convert(&table, type, &converted))
        return false;
    *elements = converted;
    converted = NULL;
    return true;
}
// NOLINTEND(clang-analyzer-unix.Malloc)
