/* Writes cells as a spreadsheet reads them. */
#pragma once

#include <gpuops.h>
#include <stdio.h>

struct dialect {
    char delimiter, decimal;
};

/* What the options ask for. */
struct dialect csv_dialect(bool is_tsv);
void csv_write_number(FILE *file, struct dialect dialect, gpuops_dtype dtype, const void *element);
void csv_write_text(FILE *file, struct dialect dialect, const char *text);
/* The same cell under --json. */
void write_json_text(FILE *file, const char *text);
