/* What the text of a table's cell looks like, before the decimal mark is known. */
#pragma once

#include <stdbool.h>

/* With either decimal mark. */
bool cell_is_number(const char *cell);
/* Digits alone. */
bool cell_is_count(const char *cell);
/* Empty, or a way to say so: NA, null, #DIV/0! */
bool cell_is_missing(const char *cell);
/* Meant as a value, though it may not be a valid one: "12kg", "$5", "1.2.3", "NA". */
bool cell_is_value(const char *cell);
/* Neither empty nor a value. */
bool cell_is_word(const char *cell);
