/* Tells numbers, missing values and words apart. */
#include "client/ctl/cell.h"

#include "client/ctl/number.h"
#include "proto/util.h"

#include <ctype.h>
#include <string.h>

bool cell_is_number(const char *cell) {
    struct number number;
    return number_parse(cell, '.', &number) || number_parse(cell, ',', &number);
}

bool cell_is_count(const char *cell) {
    return *cell && !cell[strspn(cell, "0123456789")];
}

/* Spreadsheets translate these, but keep them in capitals: #VALUE!, #WERT!, #NV, #ЗНАЧ! */
static bool is_spreadsheet_error(const char *cell) {
    if (*cell != '#' || !cell[1] || cell[1] == '#' || isdigit((unsigned char)cell[1]))
        return false;
    for (const char *at = cell; *at; at++)
        if (islower((unsigned char)*at) || *at == ' ')
            return false;
    return strpbrk(cell, "!?/") || !strcmp(cell, "#NV");
}

bool cell_is_missing(const char *cell) {
    static const char *const marks[] = {"",     "NA",   "N/A", "<NA>", "NaT",
                                        "null", "None", "\\N", "-",    "?"};
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        if (!strcasecmp(cell, marks[i]))
            return true;
    return is_spreadsheet_error(cell);
}

bool cell_is_value(const char *cell) {
    size_t start = 0;
    while (cell[start] && !isalnum((unsigned char)cell[start]) && start < strlen("-\u20ac"))
        start++;
    bool is_phrase = strchr(cell, ' ') && strlen(cell) - strspn(cell, "0123456789., ") > 4;
    bool is_wide_digit = !strncmp(cell, "\uff10", 2) && (uint8_t)(cell[2] - "\uff10"[2]) < 10;
    return (isdigit((unsigned char)cell[start]) && !is_phrase) || is_wide_digit ||
           cell_is_number(cell) || (*cell && cell_is_missing(cell));
}

bool cell_is_word(const char *cell) {
    return *cell && !cell_is_value(cell);
}
