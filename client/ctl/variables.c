/* The daemon knows neither tables nor text. So each t["qty"] becomes a variable, t__qty__, and a
 * label that is compared with one becomes its code. Both keep their widths, so that the daemon's
 * messages give the columns of the user's own text. */
#include "client/ctl/variables.h"

#include "client/ctl/input.h"
#include "client/ctl/session.h"
#include "proto/bundle_file.h"
#include "proto/limits.h"

#include <ctype.h>
#include <string.h>

enum {
    LABELS_SHOWN = 8,
    COLUMN_TOKENS = 4, /* t [ "qty" ] */
    MARGIN = 4,        /* empty tokens at either end, so that looking around needs no checks */
};

struct token {
    const char *start, *text;
    const char *replacement; /* or null */
};

struct binder {
    const char *expression;
    struct token *tokens, *end;
    struct bound bound;
};

/* What the expression reads of one file. */
struct source {
    const char *variable, *spec;
    struct named_column columns[MAX_ARGUMENTS];
    const char *names[MAX_ARGUMENTS]; /* of the columns' variables */
    size_t count;
};

static bool is_name_part(char c) {
    return isalnum((unsigned char)c) || c == '_';
}

static const char *token_end(const char *at) {
    const char *end = at + 1;
    if (*at == '"' || *at == '\'') {
        while (*end && *end != *at)
            end += 1 + (*end == '\\' && end[1]);
        return end + (*end != '\0');
    }
    while (is_name_part(*at) && is_name_part(*end))
        end++;
    return end + (strchr("=!", *at) && *end == '=');
}

static void split_tokens(struct binder *binder) {
    const char *at = binder->expression;
    size_t room = strlen(at) + 2 * (size_t)MARGIN;
    struct token *all = allocate(room, sizeof *all);
    for (size_t i = 0; i < room; i++)
        all[i].text = "";
    binder->tokens = binder->end = all + MARGIN;
    while (*(at += strspn(at, " \t\r\n\\"))) {
        const char *end = *at == '#' ? strchrnul(at, '\n') : token_end(at);
        if (*at != '#')
            *binder->end++ = (struct token){at, text_of("%.*s", (int)(end - at), at), NULL};
        at = end;
    }
}

static bool is(const struct token *token, const char *text) {
    return !strcmp(token->text, text);
}

static bool has_token(const struct binder *binder, const char *text) {
    for (const struct token *token = binder->tokens; token < binder->end; token++)
        if (is(token, text))
            return true;
    return false;
}

static bool is_string(const struct token *token) {
    return (*token->text == '"' || *token->text == '\'') && token->text[1];
}

static const char *string_value(const struct token *token) {
    char *value = text_of("%.*s", (int)strlen(token->text) - 2, token->text + 1), *to = value;
    for (const char *at = value; *at; at++) {
        if (at[0] == '\\' && at[1] == 'x' && isxdigit((uint8_t)at[2]) && at[3]) {
            *to++ = (char)strtol((char[]){at[2], at[3], 0}, NULL, 16);
            at += 3;
        } else {
            at += *at == '\\' && at[1];
            *to++ = *at;
        }
    }
    *to = '\0';
    return value;
}

static bool is_variable(const struct token *token, const char *name) {
    return is(token, name) && !is(token - 1, ".");
}

static bool is_column(const struct token *token, const char *name) {
    return is_variable(token, name) && is(token + 1, "[") && is_string(token + 2) &&
           is(token + 3, "]");
}

/* The string on the other side of == or != from a column, or null. */
static struct token *compared_label(struct token *column) {
    struct token *after = column + COLUMN_TOKENS, *before = column - 1;
    if ((is(after, "==") || is(after, "!=")) && is_string(after + 1))
        return after + 1;
    return (is(before, "==") || is(before, "!=")) && is_string(before - 1) ? before - 1 : NULL;
}

static size_t column_index(struct source *source, const char *name, bool as_codes) {
    for (size_t i = 0; i < source->count; i++)
        if (!strcmp(source->columns[i].name, name) && source->columns[i].as_codes == as_codes)
            return i;
    if (source->count == MAX_ARGUMENTS)
        die(EXIT_FAILURE, "an expression names at most %d columns: pick more with FILE[NAME,...]",
            MAX_ARGUMENTS);
    source->columns[source->count] = (struct named_column){.name = name, .as_codes = as_codes};
    return source->count++;
}

static bool has_value(const struct binder *binder, const char *name) {
    for (size_t i = 0; i < binder->bound.count; i++)
        if (!strcmp(binder->bound.values[i].name, name))
            return true;
    return false;
}

static void add_value(struct binder *binder, const char *name, gpuops_value value) {
    value.name = name;
    binder->bound.values[binder->bound.count++] = value;
}

static const char *new_name(const struct binder *binder, const struct source *source,
                            const char *key) {
    char *name = text_of("%.*s", MAX_NAME_LENGTH, text_of("%s__%s__", source->variable, key));
    for (char *at = name; *at; at++)
        *at = (char)(is_name_part(*at) ? *at : '_');
    for (size_t number = 0; has_token(binder, name) || has_value(binder, name); number++)
        name = text_of("_%zu", number);
    return name;
}

static void read_columns(struct source *source) {
    struct table_options options = input_table_options();
    const char *path = source->spec;
    options.dtype = input_take_dtype(&path);
    if (strchr(path, '[') && access(path, F_OK) != 0)
        die(EXIT_USAGE, "the columns of %s are read by name, so give its file without [...]",
            source->variable);
    const char *ending = strrchr(path, '.');
    if (ending && !strcmp(ending, ".npy"))
        die(EXIT_USAGE, "%s: only a table has named columns: slice it by number", path);
    gpuops_file text = input_text(path);
    struct error error;
    bool parsed =
        columns_parse(text.data, text.size, options, source->columns, source->count, &error);
    for (struct named_column *column = source->columns; column < source->columns + source->count;
         column++) {
        if (column->elements)
            keep(column->elements);
        if (column->labels.items)
            keep(column->labels.items);
    }
    if (!parsed)
        die(EXIT_FAILURE, "%s: %s", text.name, error.message);
}

/* A label that no row has is more often misspelt than meant. */
static size_t code_of(const struct named_column *column, const char *label) {
    const struct labels *labels = &column->labels;
    const char *shown = "";
    for (size_t code = 0; code < labels->count; code++) {
        if (!strcmp(labels->items[code], label))
            return code;
        if (code < LABELS_SHOWN)
            shown = text_of("%s%s\"%.40s\"", shown, code ? ", " : "", labels->items[code]);
    }
    die(EXIT_FAILURE, "no row has \"%s\" in the column \"%s\": it has %s%s", label, column->name,
        shown, labels->count > LABELS_SHOWN ? ", ..." : "");
}

static void bind_groups(struct binder *binder, const struct named_column *column) {
    add_value(binder, "group", memory_value(&column->type, column->elements));
    add_value(binder, "group_count", gpuops_int(NULL, (int64_t)column->labels.count));
    binder->bound.groups = &column->labels;
}

/* After t = t[mask], t["qty"] would still be the file's whole column. */
static void check_not_whole(const struct binder *binder, const char *variable) {
    for (const struct token *token = binder->tokens; token < binder->end; token++)
        if (is_variable(token, variable) && !is_column(token, variable))
            die(EXIT_USAGE,
                "the columns of %s are read by name, so it cannot also be used whole or assigned: "
                "use a column there, as in len(%s[\"NAME\"]) or %s[\"NAME\"][MASK]",
                variable, variable, variable);
}

/* False if no column of it is read. `by` is the column to group by, or null. */
static bool bind_columns(struct binder *binder, const char *variable, const char *spec,
                         const char *by) {
    struct source *source = allocate(1, sizeof *source);
    *source = (struct source){.variable = variable, .spec = spec};
    if (by)
        column_index(source, by, true);
    for (struct token *token = binder->tokens; token < binder->end; token++)
        if (is_column(token, variable))
            column_index(source, string_value(token + 2), compared_label(token));
    if (!source->count)
        return false;
    check_not_whole(binder, variable);
    read_columns(source);
    if (by)
        bind_groups(binder, source->columns);
    for (struct token *token = binder->tokens; token < binder->end; token++) {
        if (!is_column(token, variable))
            continue;
        struct token *label = compared_label(token);
        size_t i = column_index(source, string_value(token + 2), label);
        const struct named_column *column = &source->columns[i];
        if (!source->names[i]) {
            source->names[i] = new_name(binder, source, column->name);
            add_value(binder, source->names[i], memory_value(&column->type, column->elements));
        }
        token->replacement = source->names[i];
        if (label)
            label->replacement = text_of("%zu", code_of(column, string_value(label)));
    }
    return true;
}

static const char *rewrite(const struct binder *binder) {
    const char *text = NULL, *rest = binder->expression;
    for (const struct token *token = binder->tokens; token < binder->end; token++) {
        if (!token->replacement)
            continue;
        const struct token *last = is_string(token) ? token : token + COLUMN_TOKENS - 1;
        const char *end = last->start + strlen(last->text);
        text = text_of("%s%.*s%-*s", text ? text : "", (int)(token->start - rest), rest,
                       (int)(end - token->start), token->replacement);
        rest = end;
    }
    return text ? text_of("%s%s", text, rest) : binder->expression;
}

static void check_grouping(const struct binder *binder, struct words words) {
    static const char *const reordering[] = {"sort", "argsort", "topk", "flip"};
    if (!words.count || strstr(words.items[0], "=@"))
        die(EXIT_USAGE, "--by names a column of the first variable, which must be a table's file");
    if (!has_token(binder, "group"))
        die(EXIT_USAGE, "--by sets the variable group, which the expression does not read: use it "
                        "as in bincount(group, t[\"amount\"])");
    for (size_t i = 0; i < COUNT_OF(reordering); i++)
        if (has_token(binder, reordering[i]))
            die(EXIT_USAGE,
                "with --by, %s could part the results from their labels: order the "
                "output instead",
                reordering[i]);
    for (size_t i = 0; i < words.count; i++)
        if (strstr(words.items[i], "group=") == words.items[i] ||
            strstr(words.items[i], "group_count=") == words.items[i])
            die(EXIT_USAGE, "--by sets group and group_count: give \"%s\" another name",
                words.items[i]);
}

struct bound variables_bind(const char *expression, struct words words) {
    struct binder binder = {.expression = expression ? expression : ""};
    const char *by = option_text(OPTION_BY);
    split_tokens(&binder);
    if (by)
        check_grouping(&binder, words);
    size_t room = words.count + (size_t)(binder.end - binder.tokens) + 3;
    binder.bound.values = allocate(room, sizeof(gpuops_value));
    for (size_t i = 0; i < words.count; i++) {
        char *name = text_of("%s", words.items[i]);
        const char *spec = input_split_variable(name), *path = spec;
        for (size_t earlier = 0; earlier < i; earlier++)
            if (!strncmp(words.items[earlier], words.items[i], (size_t)(spec - name)))
                die(EXIT_USAGE, "the variable %s is given twice", name);
        input_take_dtype(&path);
        bool may_be_table = *path != '@' && !is_bundle_file(path);
        if (!may_be_table || !bind_columns(&binder, name, spec, i ? NULL : by))
            add_value(&binder, name, input_value(spec));
    }
    binder.bound.expression = expression ? rewrite(&binder) : NULL;
    return binder.bound;
}
