/* Tells numbers, missing values and words apart. */
#include "client/ctl/cell.h"

#include "proto/util.h"

#include <ctype.h>
#include <string.h>

enum {
    MAX_AMOUNT_LENGTH = 64
};

static const char *const units[] = {"",       "%",      "$",      "\u20ac", "\u00a3", "\u00a5",
                                    "\u20b9", "\u20bd", "\u20a9", "\u20ba", "\u20aa", "\u20b4"};

/* Removes the token if the text has it at `at`. */
static bool remove_at(char *at, const char *token) {
    size_t length = strlen(token);
    if (strncmp(at, token, length) != 0)
        return false;
    memmove(at, at + length, strlen(at + length) + 1);
    return true;
}

/* The unit stands before or after all the digits, perhaps with a blank between. */
static bool remove_unit(char *text, const char *unit) {
    static const char *const blanks[] = {" ", "\u00a0", "\u202f"};
    char *at = strstr(text, unit);
    if (!at || !remove_at(at, unit))
        return false;
    for (size_t i = 0; i < COUNT_OF(blanks); i++) {
        size_t length = strlen(blanks[i]);
        if (*at)
            remove_at(at, blanks[i]);
        else if ((size_t)(at - text) > length && remove_at(at - length, blanks[i]))
            return true;
    }
    return !*at || strpbrk(text, "0123456789.,") >= at;
}

static bool parse_amount(const char *cell, char decimal, const char *unit, struct number *number) {
    char text[MAX_AMOUNT_LENGTH + sizeof "e-2"];
    size_t length = strlen(cell);
    if (length > MAX_AMOUNT_LENGTH || !strstr(cell, unit) || !strpbrk(cell, "0123456789"))
        return false;
    memcpy(text, cell, length + 1);
    if (*text == '(' && text[length - 1] == ')') {
        *text = '-';
        text[length - 1] = '\0';
    }
    if (!remove_unit(text, unit))
        return false;
    if (*unit == '%') /* dividing by 100 would round a second time */
        memcpy(strchr(text, '\0'), "e-2", sizeof "e-2");
    return number_parse(text, decimal, number);
}

bool cell_parse(const char *cell, char decimal, struct number *number, const char **unit) {
    *unit = units[0];
    if (number_parse(cell, decimal, number))
        return true;
    bool may_have_unit = strpbrk(cell, "%$\xc2\xe2"); /* the first bytes of the units */
    for (size_t i = 1; may_have_unit && i < COUNT_OF(units); i++)
        if (parse_amount(cell, decimal, *unit = units[i], number))
            return true;
    return false;
}

bool cell_is_number(const char *cell) {
    struct number number;
    const char *unit;
    return cell_parse(cell, '.', &number, &unit) || cell_parse(cell, ',', &number, &unit);
}

bool cell_is_list(const char *cell) {
    if (*cell != '[' || strchr(cell, '\0')[-1] != ']')
        return false;
    const char *first = cell + strspn(cell, "[ +-.");
    return isdigit((unsigned char)*first) || !strncasecmp(first, "nan", 3);
}

bool cell_needs_escape(const char *text) {
    text += strspn(text, "'");
    text += strspn(text, " \n");
    return *text && strchr("=+-@\t\r", *text);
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
           cell_is_number(cell) || cell_is_list(cell) || (*cell && cell_is_missing(cell));
}

bool cell_is_word(const char *cell) {
    return *cell && !cell_is_value(cell);
}
