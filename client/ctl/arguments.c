/* Parses the command line. getopt would take -1,2,3 and the expression -x for options. */
#include "client/ctl/arguments.h"

#include "client/ctl/session.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

static const struct {
    const char *flag, *value, *help;
} specs[] = {
#define DESCRIBE_OPTION(id, flag, value, help) {flag, value, help},
    OPTIONS(DESCRIBE_OPTION)
#undef DESCRIBE_OPTION
};

static struct words given[OPTION_COUNT];
/* All that were given, and how many operands came before each. */
static struct words parsed[OPTION_COUNT];
static size_t *positions[OPTION_COUNT];

static bool is_long(const char *word) {
    return !strncmp(word, "--", 2);
}

/* Sets *value where the word holds it: --grid=4, -DN=4 */
static int find_option(char *word, uint64_t allowed, char **value) {
    for (int option = 0; option < OPTION_COUNT; option++) {
        size_t length = strlen(specs[option].flag);
        if (!(allowed >> option & 1) || strncmp(word, specs[option].flag, length) != 0 ||
            (is_long(word) && word[length] && word[length] != '='))
            continue;
        *value = word[length] ? word + length + is_long(word) : NULL;
        return option;
    }
    return strcmp(word, "-h") ? -1 : OPTION_HELP;
}

static const struct verb *find_verb(const struct verb *verb, const char *name) {
    for (; verb->name; verb++)
        if (!strcmp(verb->name, name))
            return verb;
    die(EXIT_USAGE, "there is no verb \"%s\": see gpuopsctl --help", name);
}

const struct verb *arguments_parse(int count, char **arguments, const struct verb *verbs,
                                   struct words *operands) {
    const struct verb *verb = NULL;
    *operands = (struct words){allocate((size_t)count, sizeof(char *)), 0};
    bool only_operands = false;
    for (int i = 1; i < count; i++) {
        char *word = arguments[i], *value = NULL;
        uint64_t allowed = GLOBAL_OPTIONS | (verb ? verb->options : 0);
        int option = only_operands ? -1 : find_option(word, allowed, &value);
        if (option >= 0) {
            if (specs[option].value ? !value && ++i == count : value != NULL)
                option_refuse(option);
            if (!given[option].items) {
                given[option].items = allocate((size_t)count, sizeof(char *));
                positions[option] = allocate((size_t)count, sizeof(size_t));
            }
            positions[option][given[option].count] = operands->count;
            given[option].items[given[option].count++] = value ? value : arguments[i];
            parsed[option] = given[option];
        } else if (!only_operands && !strcmp(word, "--")) {
            only_operands = true;
        } else if (!only_operands && is_long(word)) {
            die(EXIT_USAGE, "there is no option %s here: see gpuopsctl %s%s--help", word,
                verb ? verb->name : "", verb ? " " : "");
        } else if (!verb) {
            verb = find_verb(verbs, word);
        } else {
            operands->items[operands->count++] = word;
        }
    }
    return verb;
}

void options_print(uint64_t options) {
    for (int option = 0; option < OPTION_COUNT; option++)
        if (options >> option & 1)
            printf("  %s %-*s %s\n", specs[option].flag, 30 - (int)strlen(specs[option].flag),
                   specs[option].value ? specs[option].value : "", specs[option].help);
}

void options_narrow(uint64_t options, size_t first, size_t last) {
    for (int option = 0; option < OPTION_COUNT; option++) {
        if (!(options >> option & 1) || !parsed[option].count)
            continue;
        size_t start = 0, end = parsed[option].count;
        while (start < end && positions[option][start] < first)
            start++;
        while (start < end && positions[option][end - 1] > last)
            end--;
        given[option] = (struct words){parsed[option].items + start, end - start};
    }
}

struct words option_all(enum option option) {
    return given[option];
}

const char *option_text(enum option option) {
    return given[option].count ? given[option].items[given[option].count - 1] : NULL;
}

const char *option_required(enum option option) {
    const char *text = option_text(option);
    if (!text)
        die(EXIT_USAGE, "%s %s is needed: %s", specs[option].flag, specs[option].value,
            specs[option].help);
    return text;
}

void option_refuse(enum option option) {
    die(EXIT_USAGE, "%s takes %s: %s", specs[option].flag,
        specs[option].value ? specs[option].value : "no value", specs[option].help);
}

int option_choice(enum option option) {
    const char *text = option_text(option);
    if (!text)
        return -1;
    char *rest = text_of("%s", specs[option].value);
    for (int position = 0; rest; position++)
        if (!strcmp(strsep(&rest, "|"), text))
            return position;
    option_refuse(option);
}

uint64_t option_count(enum option option, uint64_t least, uint64_t most, uint64_t otherwise) {
    static const char suffixes[] = "KMG";
    const char *text = option_text(option);
    if (!text)
        return otherwise;
    char *end;
    uint64_t count = strtoull(text, &end, 10);
    const char *suffix = *end ? strchr(suffixes, toupper((unsigned char)*end)) : NULL;
    int shift = suffix ? 10 * (int)(suffix + 1 - suffixes) : 0;
    if (!isdigit((unsigned char)*text) || end[suffix != NULL] || count > most >> shift ||
        count << shift < least)
        die(EXIT_USAGE, "%s takes a whole number from %" PRIu64 " to %" PRIu64 ", not \"%s\"",
            specs[option].flag, least, most, text);
    return count << shift;
}

double option_real(enum option option, double least, double most, double otherwise) {
    const char *text = option_text(option);
    if (!text)
        return otherwise;
    char *end;
    double real = strtod(text, &end);
    if (end == text || *end || !(real >= least && real <= most))
        die(EXIT_USAGE, "%s takes a number from %g to %g, not \"%s\"", specs[option].flag, least,
            most, text);
    return real;
}

uint32_t option_milliseconds(enum option option) {
    return (uint32_t)ceil(1000 * option_real(option, 0, 2e6, 0));
}
