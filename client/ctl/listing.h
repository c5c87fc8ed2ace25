/* A JSON list of objects as aligned columns of text. */
#pragma once

#include <jansson.h>
#include <stdio.h>

enum style {
    STYLE_TEXT,
    STYLE_COUNT,
    STYLE_BYTES,
    STYLE_REAL,
    STYLE_SHAPE,
};

struct column {
    const char *title, *key;
    enum style style;
};

/* Safe for a terminal. Returned by value: field_text(...).text */
struct field_text {
    char text[512];
};
struct field_text field_text(const json_t *object, const char *key, enum style style);

/* `columns` ends with an empty one. */
void listing_print(FILE *file, const struct column *columns, const json_t *rows);
