/* Reads an INPUT: [DTYPE:] and then @name, a literal, or a file with [COLUMNS] or [KEY]. */
#include "client/ctl/input.h"

#include "client/ctl/number.h"
#include "client/ctl/progress.h"
#include "client/ctl/records.h"
#include "client/ctl/session.h"
#include "client/ctl/sheet.h"
#include "client/ctl/table.h"
#include "proto/bundle_file.h"
#include "proto/limits.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

enum {
    KEYS_SHOWN = 8
};

static FILE *open_file(const char *path) {
    static bool stdin_taken;
    bool is_stdin = !strcmp(path, "-");
    if (is_stdin && stdin_taken)
        die(EXIT_USAGE, "standard input can be read only once: save it to a file");
    stdin_taken |= is_stdin;
    FILE *file = is_stdin ? stdin : fopen(path, "re");
    if (!file)
        die(EXIT_FAILURE, "cannot open %s: %s", path, strerror(errno));
    return file;
}

/* The bytes are followed by a zero. What should be text and is not is refused from its start. */
static gpuops_file read_whole(FILE *file, const char *name, bool is_text) {
    struct error error;
    char *data = NULL;
    size_t size = 0;
    for (size_t room = 1 << 16; !data || !feof(file); room *= 2) {
        char *larger = realloc(data, room + 1);
        if (!larger)
            die(EXIT_FAILURE, "%s does not fit in memory: only .npy files stream", name);
        data = larger;
        size += fread(data + size, 1, room - size, file);
        if (ferror(file))
            die(EXIT_FAILURE, "cannot read %s: %s", name, strerror(errno));
        if (is_text && !sheet_check_text(data, size, &error))
            die(EXIT_FAILURE, "%s: %s", name, error.message);
    }
    data[size] = '\0';
    return (gpuops_file){name, keep(data), size};
}

gpuops_file input_file(const char *path) {
    FILE *file = open_file(path);
    gpuops_file whole = read_whole(file, path, false);
    fclose(file);
    return whole;
}

gpuops_file input_text(const char *path) {
    FILE *file = open_file(path);
    gpuops_file whole = read_whole(file, file == stdin ? "standard input" : path, true);
    fclose(file);
    return whole;
}

gpuops_value memory_value(const struct array_type *type, void *elements) {
    int64_t *shape = allocate(GPUOPS_MAX_RANK, sizeof *shape);
    memcpy(shape, type->shape, sizeof type->shape);
    return gpuops_memory(NULL, elements, type->dtype, type->rank, shape);
}

static gpuops_value weak_value(struct number number) {
    switch (number.kind) {
    case NUMBER_TRUTH:
        return (gpuops_value){.kind = GPUOPS_TRUTH, .as.truth = number.integer};
    case NUMBER_INTEGER:
        return gpuops_int(NULL, number.integer);
    case NUMBER_NATURAL:
        return (gpuops_value){.kind = GPUOPS_UINT, .as.natural = number.natural};
    default:
        return gpuops_float(NULL, number.real);
    }
}

/* False if the text is not a literal. */
static bool read_literal(const char *text, gpuops_dtype dtype, bool may_be_weak,
                         gpuops_value *value) {
    struct number *numbers = allocate(strlen(text) + 1, sizeof *numbers);
    enum number_kind widest = NUMBER_TRUTH;
    int64_t count = 0;
    for (char *rest = text_of("%s", text), *item; (item = strsep(&rest, ",")); count++) {
        item += strspn(item, " ");
        if (count && !rest && !*item) /* "5," is a vector of one */
            break;
        if (strchr(item, ' ') || !number_parse(item, '.', &numbers[count]))
            return false;
        widest = MAX(widest, numbers[count].kind);
    }
    bool is_lone = !strchr(text, ',');
    if (is_lone && may_be_weak && !dtype && widest != NUMBER_HUGE && !isinf(numbers[0].residue)) {
        *value = weak_value(numbers[0]);
        return true;
    }
    struct array_type type = {dtype ? dtype : number_dtype(widest), !is_lone, {count}};
    if (!is_lone && option_choice(OPTION_NDMIN) == 1)
        type = (struct array_type){type.dtype, 2, {1, count}};
    char *elements = allocate((size_t)count, dtype_size(type.dtype));
    for (int64_t i = 0; i < count; i++) {
        if (!dtype && type.dtype == GPUOPS_F64 && number_is_integer_beyond_f64(numbers[i]))
            die(EXIT_FAILURE,
                "an integer in %s would change as f64, which the others need: give it apart, or "
                "round it with the prefix f64:",
                text);
        if (!number_store(numbers[i], type.dtype, elements + i * dtype_size(type.dtype)))
            die(EXIT_FAILURE, "%s does not fit %s", text, dtype_name(type.dtype));
    }
    *value = memory_value(&type, elements);
    return true;
}

char input_delimiter(enum option option) {
    const char *text = option_text(option);
    if (!text)
        return 0;
    if (!strcmp(text, "tab") || !strcmp(text, "\\t"))
        return '\t';
    if (!strcmp(text, "space"))
        return ' ';
    if (strlen(text) != 1 || strchr("\"\r\n", *text))
        option_refuse(option);
    return *text;
}

struct table_options input_table_options(void) {
    return (struct table_options){
        .delimiter = input_delimiter(OPTION_DELIMITER),
        .decimal = (char[]){0, '.', ','}[option_choice(OPTION_DECIMAL) + 1],
        .header = ANSWER_YES + option_choice(OPTION_HEADER),
        .row_names = ANSWER_YES + option_choice(OPTION_ROW_NAMES),
        .total_row = ANSWER_YES + option_choice(OPTION_TOTAL_ROW),
        .merge_labels = ANSWER_YES + option_choice(OPTION_MERGE_LABELS),
        .escaped = ANSWER_YES + option_choice(OPTION_ESCAPED),
        .missing_is_nan = option_choice(OPTION_MISSING) == 0,
        .matrix = option_choice(OPTION_NDMIN) == 1,
    };
}

static gpuops_value read_table(gpuops_file text, gpuops_dtype dtype, const char *columns) {
    struct table_options options = input_table_options();
    options.dtype = dtype;
    options.columns = columns;
    struct array_type type;
    struct error error;
    void *elements;
    if (!table_parse(text.data, text.size, &options, &type, &elements, &error))
        die(EXIT_FAILURE, "%s: %s", text.name, error.message);
    return memory_value(&type, keep(elements));
}

/* Reads `count` elements into `piece`, as `dtype`. It has room for them in either dtype. */
static void read_piece(struct npy_reader *reader, const char *name, gpuops_dtype dtype, char *piece,
                       size_t count) {
    gpuops_dtype stored = reader->type.dtype;
    size_t from = dtype_size(stored), to = dtype_size(dtype);
    char *raw = piece + (MAX(from, to) - from) * count; /* so that widening never overtakes it */
    struct error error;
    if (!npy_read(reader, raw, count * from, &error))
        die(EXIT_FAILURE, "%s: %s", name, error.message);
    for (size_t i = 0; i < count && stored != dtype; i++) {
        uint64_t original = 0;
        memcpy(&original, raw + i * from, from);
        if (!number_store(number_load(stored, &original), dtype, piece + i * to))
            die(EXIT_FAILURE, "%s: %s does not fit %s: to cast regardless, use astype in eval",
                name, number_text(stored, &original).text, dtype_name(dtype));
    }
}

static gpuops_value read_array(struct npy_reader *reader, const char *name, gpuops_dtype dtype) {
    struct array_type type = reader->type;
    type.dtype = dtype ? dtype : type.dtype;
    size_t size = dtype_size(type.dtype), widest = MAX(size, dtype_size(reader->type.dtype));
    uint64_t total = array_type_count(&type), at_once = MIN(total, PIECE_BYTES / widest);
    char *piece = allocate(at_once, widest);
    if (at_once == total) {
        read_piece(reader, name, type.dtype, piece, total);
        return memory_value(&type, piece);
    }
    gpuops_array *array = NULL;
    check(gpuops_array_new(connection(), GPUOPS_DEVICE, type.dtype, type.rank, type.shape, &array));
    for (uint64_t done = 0, count; done < total; done += count) {
        count = MIN(at_once, total - done);
        read_piece(reader, name, type.dtype, piece, count);
        check(gpuops_array_write(array, done * size, piece, count * size));
        progress_show(name, (done + count) * size, total * size);
    }
    return gpuops_use(NULL, array);
}

static gpuops_value read_npy(FILE *file, const char *name, gpuops_dtype dtype) {
    CLEANUP(npy_close) struct npy_reader reader;
    struct error error;
    if (!npy_open(&reader, file, &error))
        die(EXIT_FAILURE, "%s: %s", name, error.message);
    return read_array(&reader, name, dtype);
}

gpuops_value input_member(struct bundle_file *file, size_t index, const char *path,
                          gpuops_dtype dtype) {
    struct error error;
    if (!bundle_file_open_array(file, index, &error))
        die(EXIT_FAILURE, "%s: %s", path, error.message);
    return read_array(&file->array, path, dtype);
}

/* `key` is null if none was given. */
static gpuops_value read_member(const char *path, const char *key, gpuops_dtype dtype) {
    CLEANUP(bundle_file_close) struct bundle_file file;
    struct error error;
    if (!bundle_file_open_for(&file, path, key ?: "", &error))
        die(EXIT_FAILURE, "%s: %s", path, error.message);
    size_t found = file.count;
    for (size_t i = 0; key && i < file.count; i++) {
        if (strcmp(file.tensors[i].key, key) != 0)
            continue;
        if (found < i)
            die(EXIT_FAILURE, "%s has two arrays called '%s'", path, key);
        found = i;
    }
    if (found < file.count)
        return input_member(&file, found, path, dtype);
    const char *keys = "";
    for (size_t i = 0; i < MIN(file.count, KEYS_SHOWN); i++)
        keys = text_of("%s%s%s", keys, i ? ", " : "", file.tensors[i].key);
    keys =
        text_of("it has %s%s", file.count ? keys : "none", file.count > KEYS_SHOWN ? ", ..." : "");
    if (key)
        die(EXIT_FAILURE, "%s has no array '%s': %s", path, key, keys);
    die(EXIT_USAGE,
        "%s is a bundle: put it whole and as it is, or pick an array with FILE[KEY]: %s", path,
        keys);
}

/* Ends the path before its [COLUMNS], and gives those, or null. Either may have brackets. */
static char *split_columns(char *path) {
    char *bracket = strchr(path, '['), *last = strrchr(path, '['), *end = strchr(path, '\0');
    if (!bracket || end[-1] != ']' || access(path, F_OK) == 0)
        return NULL;
    for (; bracket != last; bracket = strchr(bracket + 1, '[')) {
        const char *file = text_of("%.*s", (int)(bracket - path), path);
        if (!strcmp(file, "-") || access(file, F_OK) == 0)
            break;
    }
    *bracket = end[-1] = '\0';
    if (!bracket[1])
        die(EXIT_USAGE, "%s[] picks no column: name one, or leave out the brackets", path);
    return bracket + 1;
}

static gpuops_value read_file(const char *spec, gpuops_dtype dtype, gpuops_dtype text_dtype) {
    /* A key may have brackets of its own. */
    for (const char *bracket = spec; (bracket = strchr(bracket, '[')); bracket++) {
        const char *file = text_of("%.*s", (int)(bracket - spec), spec);
        if (strchr(spec, '\0')[-1] == ']' && is_bundle_file(file) && access(spec, F_OK) != 0)
            return read_member(file, text_of("%.*s", (int)strlen(bracket) - 2, bracket + 1), dtype);
    }
    if (is_bundle_file(spec))
        return read_member(spec, NULL, dtype);
    char *path = text_of("%s", spec), *columns = split_columns(path);
    const char *name = strcmp(path, "-") ? path : "standard input", *ending = strrchr(path, '.');

    FILE *file = open_file(path);
    bool is_npy = ungetc(getc(file), file) == NPY_FIRST_BYTE || (ending && !strcmp(ending, ".npy"));
    if (is_npy && columns)
        die(EXIT_USAGE, "%s: only a table has columns to pick: slice it in the expression", name);
    gpuops_value value = is_npy ? read_npy(file, name, dtype)
                                : read_table(read_whole(file, name, true), text_dtype, columns);
    if (file != stdin)
        fclose(file);
    return value;
}

int64_t input_records(const char *path, const gpuops_column *columns, size_t column_count,
                      void **elements) {
    gpuops_file text = input_text(path);
    struct table_options options = input_table_options();
    int64_t count = 0;
    struct error error;
    bool parsed = records_parse(text.data, text.size, &options, columns, column_count, elements,
                                &count, &error);
    for (size_t i = 0; i < column_count && elements[i]; i++)
        keep(elements[i]);
    if (!parsed)
        die(EXIT_FAILURE, "%s: %s", text.name, error.message);
    return count;
}

/* Sn:FILE[NAME], as a collection holds such text. False if it has no such prefix. */
static bool read_texts(const char *spec, gpuops_value *value) {
    size_t digits = *spec == 'S' ? strspn(spec + 1, "0123456789") : 0;
    if (!digits || spec[1 + digits] != ':' || access(spec, F_OK) == 0)
        return false;
    struct array_type type = {GPUOPS_U8, 2, {0, strtoll(spec + 1, NULL, 10)}};
    char *path = text_of("%s", spec + digits + 2), *name = split_columns(path);
    if (!name || type.shape[1] < 1 || type.shape[1] > MAX_TEXT_BYTES)
        die(EXIT_USAGE,
            "\"%s\" is not a column of text: write it like S36:allowed.csv[id], with 1 to %d bytes",
            spec, MAX_TEXT_BYTES);
    gpuops_column column = {name, type.shape + 1, .dtype = GPUOPS_U8, .rank = 1, .is_text = true};
    void *elements = NULL;
    type.shape[0] = input_records(path, &column, 1, &elements);
    *value = memory_value(&type, elements);
    return true;
}

struct description {
    const char *name;
    gpuops_dtype dtype;
    uint64_t generation;
    struct description *next;
};

static struct description *names_read;

static struct description describe(const char *name) {
    gpuops_array *array = NULL;
    gpuops_status status = gpuops_array_open(connection(), name, &array);
    if (status == GPUOPS_NOT_FOUND)
        return (struct description){.name = name};
    check(status);
    gpuops_view view;
    check(gpuops_array_view(array, &view));
    struct description description = {name, view.dtype, gpuops_array_generation(array), NULL};
    gpuops_array_free(array);
    return description;
}

gpuops_dtype input_named_dtype(const char *name) {
    return describe(name).dtype;
}

uint64_t input_generation(const char *name) {
    return describe(name).generation;
}

uint64_t input_generation_read(const char *name) {
    const struct description *read = names_read;
    while (read && strcmp(read->name, name) != 0)
        read = read->next;
    return read ? read->generation : 0;
}

void input_note_read(const char *name) {
    if (input_generation_read(name))
        return;
    struct description *read = allocate(1, sizeof *read);
    *read = describe(name);
    read->next = names_read;
    names_read = read;
}

/* An expression that is true where an element of x, of dtype `from`, does not fit `to`. */
static const char *out_of_range_test(gpuops_dtype from, gpuops_dtype to) {
    const char *cast = text_of("astype(x, %s)", dtype_name(to));
    if (dtype_is_float(to))
        return text_of("isinf(%s) & isfinite(astype(x, f64))", cast);
    if (!dtype_is_float(from))
        return text_of("%s != x", cast);
    /* The largest 64-bit integers round up as f64, and then equal a float that is too large. */
    return text_of("(astype(%s, f64) != astype(x, f64)) | (astype(x, f64) >= 2.0 ** %d)", cast,
                   dtype_is_signed(to) ? 63 : 64);
}

static gpuops_value read_named(const char *name, gpuops_dtype dtype) {
    if (!dtype)
        return gpuops_named(NULL, name);
    input_note_read(name);
    gpuops_value named = gpuops_named("x", name);
    gpuops_value results[] = {{.kind = GPUOPS_NEW_DEVICE}, {.kind = GPUOPS_NEW_DEVICE}};
    const char *expression = text_of("astype(x, %s), any(%s)", dtype_name(dtype),
                                     out_of_range_test(input_named_dtype(name), dtype));
    check(gpuops_eval(connection(), expression, &named, 1, results, 2, NULL));
    bool is_out_of_range;
    check(gpuops_array_read(results[1].as.array, 0, &is_out_of_range, sizeof is_out_of_range));
    if (is_out_of_range)
        die(EXIT_FAILURE, "a value of @%s does not fit %s: to cast regardless, use astype in eval",
            name, dtype_name(dtype));
    return results[0];
}

gpuops_dtype input_take_dtype(const char **spec) {
    size_t prefix = strcspn(*spec, ":");
    gpuops_dtype dtype = (*spec)[prefix] ? dtype_parse(*spec, prefix) : 0;
    *spec += dtype ? prefix + 1 : 0;
    return dtype;
}

static gpuops_value read_input(const char *spec, gpuops_dtype text_dtype, bool may_be_weak) {
    gpuops_dtype dtype = input_take_dtype(&spec);
    text_dtype = dtype ? dtype : text_dtype;
    gpuops_value value;
    if (*spec == '@')
        return read_named(spec + 1, dtype);
    if (read_literal(spec, text_dtype, may_be_weak, &value) || (!dtype && read_texts(spec, &value)))
        return value;
    return read_file(spec, dtype, text_dtype);
}

bool input_is_bundle(const char *spec) {
    return *spec != '@' && !input_take_dtype(&spec) && is_bundle_file(spec);
}

gpuops_value input_value(const char *spec) {
    return read_input(spec, 0, true);
}

gpuops_value input_array(const char *spec, gpuops_dtype text_dtype) {
    return read_input(spec, text_dtype, false);
}

char *input_split_variable(char *word) {
    char *equals = strchr(word, '=');
    if (!equals || equals == word || !equals[1])
        die(EXIT_USAGE, "\"%s\" is not NAME=INPUT", word);
    *equals = '\0';
    return equals + 1;
}

const char *input_name(const char *word) {
    return word + (*word == '@');
}
