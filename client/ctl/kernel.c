/* The verbs for users' kernels: launch and compile. */
#include "client/ctl/input.h"
#include "client/ctl/output.h"
#include "client/ctl/replace.h"
#include "client/ctl/session.h"
#include "client/ctl/source.h"
#include "client/ctl/verbs.h"
#include "proto/dtype.h"

#include <ctype.h>
#include <string.h>

struct outputs {
    gpuops_value *results;
    size_t count;
};

/* Reads lengths such as 32x32 or 4,2. Gives their number, or 0 for any other text. */
static uint32_t parse_lengths(const char *text, int64_t *lengths, uint32_t most) {
    for (uint32_t count = 0; count < most && isdigit((unsigned char)*text);) {
        char *end;
        lengths[count++] = strtoll(text, &end, 10);
        if (!*end)
            return count;
        text = *end == 'x' || *end == ',' ? end + 1 : "";
    }
    return 0;
}

static void parse_extent(enum option option, uint32_t extent[3]) {
    int64_t lengths[3] = {1, 1, 1};
    bool valid = parse_lengths(option_required(option), lengths, 3);
    for (size_t axis = 0; axis < 3; axis++) {
        if (!valid || lengths[axis] < 1 || lengths[axis] > UINT32_MAX)
            option_refuse(option);
        extent[axis] = (uint32_t)lengths[axis];
    }
}

static char *after(char *word, const char *prefix) {
    return strncmp(word, prefix, strlen(prefix)) ? NULL : word + strlen(prefix);
}

/* Cuts "=FILE" off the word, and gives the result that will go there. */
static gpuops_value *add_output(struct outputs *outputs, char *word) {
    char *equals = strrchr(word, '=');
    if (!equals)
        die(EXIT_USAGE, "%s needs =FILE for its result, or =- to print it", word);
    *equals = '\0';
    gpuops_value *result = &outputs->results[outputs->count++];
    *result = output_result(equals + 1);
    result->kind = GPUOPS_NEW_DEVICE;
    return result;
}

static gpuops_value out_argument(const char *spec, gpuops_value *result) {
    size_t prefix = strcspn(spec, ":");
    gpuops_dtype dtype = dtype_parse(spec, prefix);
    int64_t shape[GPUOPS_MAX_RANK];
    uint32_t rank = spec[prefix] ? parse_lengths(spec + prefix + 1, shape, GPUOPS_MAX_RANK) : 0;
    if (!dtype || !rank)
        die(EXIT_USAGE, "out:%s is not out:DTYPE:SHAPE, such as out:f32:32x32", spec);
    result->kind = GPUOPS_ARRAY;
    check(gpuops_array_new(connection(), GPUOPS_DEVICE, dtype, rank, shape, &result->as.array));
    return gpuops_use(NULL, result->as.array);
}

static gpuops_value inout_argument(gpuops_value input, gpuops_value *result) {
    input.name = "x";
    if (input.kind == GPUOPS_NAMED)
        input_note_read(input.as.named);
    if (input.kind == GPUOPS_ARRAY)
        *result = gpuops_use(result->name, input.as.array);
    else
        check(gpuops_eval(connection(), "x", &input, 1, result, 1, NULL));
    return gpuops_use(NULL, result->as.array);
}

static gpuops_value bytes_argument(const char *path) {
    gpuops_file file = input_file(path);
    return (gpuops_value){.kind = GPUOPS_BYTES, .as.bytes = {file.data, file.size}};
}

static gpuops_value read_only(gpuops_value value) {
    if (value.kind == GPUOPS_NAMED)
        input_note_read(value.as.named);
    value.access = GPUOPS_IN;
    return value;
}

static gpuops_value scalar_argument(const char *word) {
    gpuops_value value = input_value(word);
    if (value.kind >= GPUOPS_INT)
        return value;
    if (value.kind != GPUOPS_MEMORY || value.as.memory.rank)
        die(EXIT_USAGE, "%s is not a scalar: pass an array as in:%s or inout:%s=FILE", word, word,
            word);
    gpuops_view scalar = value.as.memory;
    return (gpuops_value){.kind = GPUOPS_BYTES,
                          .as.bytes = {scalar.data, dtype_size(scalar.dtype), scalar.dtype}};
}

static gpuops_value argument(char *word, gpuops_dtype expected, struct outputs *outputs) {
    char *rest;
    if ((rest = after(word, "in:")))
        return read_only(input_array(rest, expected));
    if ((rest = after(word, "out:")))
        return out_argument(rest, add_output(outputs, word));
    if ((rest = after(word, "bytes:")))
        return bytes_argument(rest);
    if (!(rest = after(word, "inout:")))
        return scalar_argument(word);
    gpuops_value *result = add_output(outputs, word);
    return inout_argument(input_array(rest, expected), result);
}

static gpuops_value symbol(char *word) {
    char *spec = input_split_variable(word), *path = after(spec, "bytes:");
    gpuops_value value = path ? bytes_argument(path) : read_only(input_array(spec, 0));
    value.name = word;
    return value;
}

/* Standard output is kept for the results, where there are any. */
static void check_and_show_output(gpuops_status status, FILE *file) {
    const char *output = gpuops_output(connection());
    if (output && *output)
        fprintf(file, "%s%s", make_printable(text_of("%s", output), "\n\t"),
                output[strlen(output) - 1] == '\n' ? "" : "\n");
    check(status);
}

void verb_launch(struct words operands) {
    gpuops_job_options options = job_options();
    parse_extent(OPTION_GRID, options.grid);
    parse_extent(OPTION_BLOCK, options.block);
    options.shared_bytes = (uint32_t)option_count(OPTION_SHARED, 0, UINT32_MAX, 0);
    gpuops_source source = {sizeof source, .code.name = operands.items[0], .trusted = true};
    if (!option_text(OPTION_TRUSTED))
        source = source_gather(operands.items[0]);
    gpuops_program *program = NULL;
    check_and_show_output(gpuops_kernel_load(connection(), &source, operands.items[1], &program),
                          stderr);

    struct words symbols = option_all(OPTION_SYMBOL);
    gpuops_value *args = allocate(operands.count + symbols.count, sizeof *args);
    struct outputs outputs = {allocate(operands.count, sizeof(gpuops_value)), 0};
    size_t count = 0;
    for (; count + 2 < operands.count; count++)
        args[count] = argument(text_of("%s", operands.items[count + 2]),
                               gpuops_kernel_parameter(program, count), &outputs);
    for (size_t i = 0; i < symbols.count; i++)
        args[count++] = symbol(text_of("%s", symbols.items[i]));

    bool prints_results = option_text(OPTION_JSON);
    for (size_t i = 0; i < outputs.count; i++)
        prints_results |= !strcmp(outputs.results[i].name, "-");
    check_and_show_output(gpuops_run(program, args, count, NULL, 0, &options),
                          prints_results ? stderr : stdout);
    output_deliver(outputs.results, outputs.count);
}

void verb_compile(struct words operands) {
    const char *target = option_required(OPTION_OUTPUT), *ending = strrchr(target, '.');
    bool is_ptx = ending && !strcmp(ending, ".ptx"), is_cubin = ending && !strcmp(ending, ".cubin");
    if ((!is_ptx && !is_cubin) || option_all(OPTION_OUTPUT).count > 1)
        die(EXIT_USAGE, "compile takes one -o, which ends in .ptx or .cubin");
    replace_check(target);
    gpuops_source source = source_gather(operands.items[0]);
    const void *image = NULL;
    size_t size = 0;
    check_and_show_output(gpuops_compile(connection(), &source, is_ptx ? GPUOPS_PTX : GPUOPS_CUBIN,
                                         option_text(OPTION_ARCH), &image, &size),
                          stderr);
    FILE *file = replace_begin(target);
    fwrite(image, 1, is_ptx ? strnlen(image, size) : size, file);
    replace_finish(file, target);
    replace_commit();
}
