/* What the text of a table's cell looks like, before the decimal mark is known. */
#pragma once

#include "client/ctl/number.h"

/* As number_parse, but also 12%, which is 0.12, and $5, 5 € or ($5), which is -5. Sets *unit to the
 * sign, or to "", as a pointer that is the same for equal units. */
bool cell_parse(const char *cell, char decimal, struct number *number, const char **unit);

/* With either decimal mark. */
bool cell_is_number(const char *cell);
/* Begins like a list of numbers, and ends in a bracket: "[0.5, 1.5]". */
bool cell_is_list(const char *cell);
/* Digits alone. */
bool cell_is_count(const char *cell);
/* Empty, or a way to say so: NA, null, #DIV/0! */
bool cell_is_missing(const char *cell);
/* Meant as a value, though it may not be a valid one: "12kg", "1.2.3", "NA". */
bool cell_is_value(const char *cell);
/* Neither empty nor a value. */
bool cell_is_word(const char *cell);
/* Whether it is written with an apostrophe in front: text that a spreadsheet would run as a
 * formula, and text that looks as if it had got one that way. */
bool cell_needs_escape(const char *text);
