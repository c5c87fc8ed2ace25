/* Lays out the daemon's answers for people. */
#include "client/ctl/listing.h"

#include "client/ctl/session.h"
#include "proto/shape.h"

#include <string.h>

enum {
    MAX_COLUMNS = 16
};

static struct shape_text json_shape_text(const json_t *lengths) {
    int64_t shape[GPUOPS_MAX_RANK];
    size_t rank = MIN(json_array_size(lengths), GPUOPS_MAX_RANK);
    for (size_t axis = 0; axis < rank; axis++)
        shape[axis] = json_integer_value(json_array_get(lengths, axis));
    return shape_text(rank, shape);
}

struct field_text field_text(const json_t *object, const char *key, enum style style) {
    const json_t *field = json_object_get(object, key);
    double number = json_number_value(field);
    struct field_text result = {"-"};
    if (json_string_length(field))
        snprintf(result.text, sizeof result.text, "%s", json_string_value(field));
    else if (json_is_boolean(field))
        snprintf(result.text, sizeof result.text, json_is_true(field) ? "yes" : "no");
    else if (style == STYLE_SHAPE)
        snprintf(result.text, sizeof result.text, "%s", json_shape_text(field).text);
    else if (json_is_number(field) && style == STYLE_BYTES)
        snprintf(result.text, sizeof result.text, "%s", size_text((uint64_t)number).text);
    else if (json_is_number(field))
        snprintf(result.text, sizeof result.text, "%.*f", style == STYLE_REAL ? 2 : 0, number);
    make_printable(result.text, "");
    return result;
}

/* A null row is the titles. */
static void print_row(FILE *file, const struct column *columns, const int *widths,
                      const json_t *row) {
    for (size_t i = 0; columns[i].key; i++) {
        struct field_text field = field_text(row, columns[i].key, columns[i].style);
        bool is_last = !columns[i + 1].key;
        bool to_left = columns[i].style == STYLE_TEXT || columns[i].style == STYLE_SHAPE;
        int width = !to_left ? widths[i] : is_last ? 0 : -widths[i];
        fprintf(file, "%*s%s", width, row ? field.text : columns[i].title, is_last ? "\n" : "  ");
    }
}

void listing_print(FILE *file, const struct column *columns, const json_t *rows) {
    int widths[MAX_COLUMNS] = {0};
    size_t index;
    const json_t *row;
    for (size_t i = 0; columns[i].key; i++) {
        widths[i] = (int)strlen(columns[i].title);
        json_array_foreach (rows, index, row) {
            int width = (int)strlen(field_text(row, columns[i].key, columns[i].style).text);
            widths[i] = MAX(widths[i], width);
        }
    }
    print_row(file, columns, widths, NULL);
    json_array_foreach (rows, index, row)
        print_row(file, columns, widths, row);
}
