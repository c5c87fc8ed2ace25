/* Delimited text as rows of cells, one row at a time, before any of them means anything. */
#pragma once

#include "proto/error.h"

/* Starts zeroed, and may be read into again and again. */
struct row {
    size_t line;
    size_t count;
    size_t filled;       /* the count without the empty cells at the end */
    size_t quoted_count; /* the cells in quotes */
    bool first_quoted;
    bool has_stray_quote; /* text follows a closing quote */
    bool spaced;          /* a blank follows a delimiter, as in prose */
    bool after_blank;     /* an empty row comes before it */
    char *text;
    size_t *starts;
    size_t text_size, text_room, start_room;
};

/* A position in the text, which stays the caller's. A copy reads on from the same place. */
struct sheet {
    const char *at, *end;
    size_t lines_read;
    char delimiter; /* a space stands for any run of blanks */
    bool delimiter_given;
    bool keep_empty_rows;  /* those of nothing but delimiters */
    bool keep_blank_lines; /* as rows of no cells */
    /* Cells may be any text, so blanks in quotes are kept, and no # in a full row is a comment. */
    bool has_text;
    /* The first comment that would also pass for a row of `width` cells with values, or 0. */
    size_t width, doubtful_comment;
    struct error *error;
};

/* Refuses what is not text. The start of a file is enough for most. */
bool sheet_check_text(const char *text, size_t size, struct error *error);
/* Finds the delimiter if it is 0. A comma as `decimal` rules that one out. */
bool sheet_open(struct sheet *sheet, const char *text, size_t size, char delimiter, char decimal,
                struct error *error);
/* Passes over comments and empty rows. False at the end, and after a failure. */
bool sheet_next(struct sheet *sheet, struct row *row);
/* Splits what follows the # if the next line begins with one. */
bool sheet_next_comment(struct sheet *sheet, struct row *row);

static inline bool sheet_failed(const struct sheet *sheet) {
    return sheet->error->status != GPUOPS_OK;
}

/* Empty past the end of the row. */
static inline const char *row_cell(const struct row *row, size_t column) {
    return column < row->count ? row->text + row->starts[column] : "";
}

/* The first column whose cell passes, or row->filled. */
size_t row_find(const struct row *row, bool (*test)(const char *));

static inline bool row_has(const struct row *row, bool (*test)(const char *)) {
    return row_find(row, test) < row->filled;
}

void row_free(struct row *row);

#define fail_at(error, line, column, format, ...)                      \
    fail(error, GPUOPS_INVALID, "line %zu, column %zu: " format, line, \
         (size_t)(column) + 1 __VA_OPT__(, ) __VA_ARGS__)
