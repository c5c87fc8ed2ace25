/* Converts named columns one at a time: numbers to the dtype that each needs, and text to codes. */
#include "client/ctl/columns.h"

#include "client/ctl/table_rows.h"
#include "proto/util.h"

#include <jansson.h>
#include <locale.h>
#include <string.h>
#include <wctype.h>

/* So that "Q2" comes before "Q10". */
static int compare_labels(const void *a, const void *b) {
    return strverscmp(*(char *const *)a, *(char *const *)b);
}

/* `codes` has the labels as its keys, and gets their codes as its values. */
static bool sort_labels(json_t *codes, struct labels *labels) {
    size_t count = json_object_size(codes), bytes = count * sizeof(char *);
    const char *label;
    json_t *code;
    json_object_foreach (codes, label, code) {
        bytes += strlen(label) + 1;
    }
    if (!(labels->items = malloc(bytes)))
        return false;
    char *next = (char *)(labels->items + count);
    json_object_foreach (codes, label, code) {
        labels->items[labels->count++] = next;
        next = stpcpy(next, label) + 1;
    }
    qsort(labels->items, count, sizeof(char *), compare_labels);
    for (size_t i = 0; i < count; i++)
        json_integer_set(json_object_get(codes, labels->items[i]), (json_int_t)i);
    return true;
}

// NOLINTBEGIN(clang-analyzer-unix.Malloc): the analyzer does not see what CLEANUP frees
/* In lower case, and without a period at its end. Needs a UTF-8 locale. Null without memory. */
static char *folded(const char *label) {
    size_t length = strlen(label);
    CLEANUP(free_pointer) wchar_t *wide = calloc(length + 1, sizeof *wide);
    char *text = wide ? calloc(length + 1, sizeof *wide) : NULL;
    if (!text)
        return NULL;
    mbstowcs(wide, label, length);
    for (wchar_t *at = wide; *at; at++)
        *at = *at == L'.' && !at[1] ? L'\0' : (wchar_t)towlower((wint_t)*at);
    wcstombs(text, wide, length * sizeof *wide);
    return text;
}

/* Objects whose keys are labels. Merged spellings share one JSON integer, their code. */
struct spellings {
    json_t *all, *printed;
    json_t *first; /* for each folded label, its first spelling */
};

static bool add_spelling(struct table *table, size_t cell, struct spellings *spellings) {
    const char *label = row_cell(&table->row, cell);
    json_auto_t *text = json_string(label);
    if (!text)
        return fail_in_row(table, cell, "the text is not UTF-8: save the file as UTF-8 CSV");
    CLEANUP(free_pointer) char *key = folded(label);
    if (!key)
        return fail_no_memory(table->error);
    const char *first = json_string_value(json_object_get(spellings->first, key));
    if (first && table->options->merge_labels == ANSWER_UNKNOWN)
        return fail_in_row(table, cell,
                           "\"%.40s\" may be the same label as \"%.40s\": say so with "
                           "--merge-labels yes, or keep them apart with --merge-labels no",
                           label, first);
    bool is_merged = first && table->options->merge_labels == ANSWER_YES;
    bool failed = !is_merged && (json_object_set(spellings->first, key, text) ||
                                 json_object_set_new(spellings->printed, label, json_integer(0)));
    failed =
        failed || json_object_set(spellings->all, label,
                                  json_object_get(spellings->printed, is_merged ? first : label));
    return !failed || fail_no_memory(table->error);
}

static bool collect_spellings(struct table *table, size_t cell, struct spellings *spellings) {
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL);
    if (!utf8)
        return fail(table->error, GPUOPS_INVALID, "labels need the locale C.UTF-8: install it");
    locale_t previous = uselocale(utf8);
    bool added = true;
    for (table_rewind(table, table->row_count); added && table_next_row(table);)
        added = json_object_get(spellings->all, row_cell(&table->row, cell)) ||
                add_spelling(table, cell, spellings);
    uselocale(previous);
    freelocale(utf8);
    return added;
}

static bool convert_codes(struct table *table, size_t cell, struct named_column *column) {
    json_auto_t *all = json_object(), *printed = json_object(), *first = json_object();
    int64_t *elements = column->elements = calloc(table->row_count, sizeof *elements);
    if (!all || !printed || !first || !elements)
        return fail_no_memory(table->error);
    if (!collect_spellings(table, cell, &(struct spellings){all, printed, first}))
        return false;
    if (!sort_labels(printed, &column->labels))
        return fail_no_memory(table->error);
    for (table_rewind(table, table->row_count); table_next_row(table);)
        *elements++ = json_integer_value(json_object_get(all, row_cell(&table->row, cell)));
    return array_type_init(&column->type, GPUOPS_I64, 1, &(int64_t){(int64_t)table->row_count},
                           table->error);
}

bool columns_parse(const char *text, size_t size, struct table_options options,
                   struct named_column *columns, size_t count, struct error *error) {
    options.columns = "";
    options.matrix = false;
    CLEANUP(table_free) struct table table = {.options = &options, .error = error};
    if (!table_open(&table, text, size, columns[0].name))
        return false;
    CLEANUP(free_pointer) size_t *cells = calloc(count, sizeof *cells);
    if (!cells || !(table.columns = calloc(count, sizeof *table.columns)))
        return fail_no_memory(error);
    for (size_t i = 0; i < count; i++) {
        if (!table_find_column(&table, columns[i].name, &cells[i]))
            return false;
        if (!columns[i].as_codes)
            table.columns[table.column_count++] = cells[i];
    }
    if (!table_find_decimal(&table) || !table_check_no_total_row(&table))
        return false;
    table.column_count = 1;
    for (size_t i = 0; i < count; i++) {
        table.columns[0] = cells[i];
        if (columns[i].as_codes ? !convert_codes(&table, cells[i], &columns[i])
                                : !table_convert(&table, &columns[i].type, &columns[i].elements))
            return false;
    }
    return true;
}
// NOLINTEND(clang-analyzer-unix.Malloc)
