/* The verbs for users' kernels: launch, module and compile. */
#include "client/ctl/input.h"
#include "client/ctl/listing.h"
#include "client/ctl/output.h"
#include "client/ctl/replace.h"
#include "client/ctl/session.h"
#include "client/ctl/source.h"
#include "client/ctl/verbs.h"
#include "proto/dtype.h"

#include <ctype.h>
#include <string.h>

/* Ends one launch of a sequence. */
#define THEN "then"
#define OPTIONS_OF_ONE_LAUNCH (TAKES(GRID) | TAKES(BLOCK) | TAKES(SHARED) | TAKES(SYMBOL))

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

/* Each --array, under its name. */
struct arrays {
    gpuops_value *values;
    size_t count;
};

static const gpuops_value *find_array(const struct arrays *arrays, const char *name) {
    for (size_t i = 0; i < arrays->count; i++)
        if (!strcmp(arrays->values[i].name, name))
            return &arrays->values[i];
    return NULL;
}

static gpuops_value common_array(char *spec, struct outputs *outputs) {
    char *rest;
    gpuops_value copy = {.kind = GPUOPS_NEW_DEVICE};
    if ((rest = after(spec, "out:")) && !strchr(rest, '='))
        return out_argument(rest, &copy);
    /* A copy, since a launch may write it. */
    if ((rest = after(spec, "in:")))
        return inout_argument(input_array(rest, 0), &copy);
    if (!after(spec, "out:") && !after(spec, "inout:"))
        option_refuse(OPTION_ARRAY);
    return argument(spec, 0, outputs);
}

static struct arrays common_arrays(struct outputs *outputs) {
    struct words words = option_all(OPTION_ARRAY);
    struct arrays arrays = {allocate(words.count, sizeof(gpuops_value)), 0};
    for (; arrays.count < words.count; arrays.count++) {
        char *name = text_of("%s", words.items[arrays.count]), *spec = input_split_variable(name);
        if (!isalpha((unsigned char)*name) || strchr(name, ':') || !strcmp(name, THEN) ||
            find_array(&arrays, name))
            die(EXIT_USAGE, "\"%s\" cannot name an --array, or names two", name);
        arrays.values[arrays.count] = common_array(spec, outputs);
        arrays.values[arrays.count].name = name;
    }
    return arrays;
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

static gpuops_source source_of(const char *path) {
    if (option_text(OPTION_TRUSTED))
        return (gpuops_source){sizeof(gpuops_source), .code.name = path, .trusted = true};
    return source_gather(path);
}

static gpuops_module *load_module(const char *path) {
    gpuops_source source = source_of(path);
    gpuops_module *module = NULL;
    check_and_show_output(gpuops_module_load(connection(), &source, &module), stderr);
    return module;
}

/* One launch of the command line. */
struct part {
    const char *kernel;
    struct words args, symbols;
};

/* Fills in the parts, and the geometry of their launches. Gives their number. */
static size_t split_launches(struct words operands, struct part *parts, gpuops_launch *launches) {
    size_t count = 0;
    for (size_t first = 1, end; first <= operands.count; first = end + 1, count++) {
        if (first == operands.count)
            die(EXIT_USAGE, "a kernel's name must follow `" THEN "`");
        for (end = first + 1; end < operands.count && strcmp(operands.items[end], THEN) != 0;)
            end++;
        options_narrow(OPTIONS_OF_ONE_LAUNCH, count ? first : 0, end);
        parse_extent(OPTION_GRID, launches[count].grid);
        parse_extent(OPTION_BLOCK, launches[count].block);
        launches[count].shared_bytes = (uint32_t)option_count(OPTION_SHARED, 0, UINT32_MAX, 0);
        parts[count] = (struct part){operands.items[first],
                                     {operands.items + first + 1, end - first - 1},
                                     option_all(OPTION_SYMBOL)};
    }
    return count;
}

static void add_arguments(gpuops_launch *launch, const struct part *part,
                          const struct arrays *arrays, struct outputs *outputs) {
    gpuops_value *args = allocate(part->args.count + part->symbols.count, sizeof *args);
    size_t count = 0;
    for (; count < part->args.count; count++) {
        const gpuops_value *common = find_array(arrays, part->args.items[count]);
        args[count] = common ? gpuops_use(NULL, common->as.array)
                             : argument(text_of("%s", part->args.items[count]),
                                        gpuops_kernel_parameter(launch->kernel, count), outputs);
    }
    for (size_t i = 0; i < part->symbols.count; i++)
        args[count++] = symbol(text_of("%s", part->symbols.items[i]));
    launch->args = args;
    launch->arg_count = count;
}

/* An array for a --read, under the variable's name. */
static gpuops_value variable_output(gpuops_module *module, char *word, struct outputs *outputs) {
    gpuops_value *result = add_output(outputs, word);
    const gpuops_module_info *contents = gpuops_module_contents(module);
    for (size_t i = 0; i < contents->variable_count; i++) {
        const gpuops_variable *variable = &contents->variables[i];
        if (strcmp(variable->name, word) != 0)
            continue;
        result->kind = GPUOPS_ARRAY;
        check(gpuops_array_new(connection(), GPUOPS_DEVICE, variable->dtype, variable->rank,
                               variable->shape, &result->as.array));
        return gpuops_use(word, result->as.array);
    }
    die(EXIT_FAILURE, "the file has no variable '%s': see gpuopsctl module", word);
}

void verb_launch(struct words operands) {
    gpuops_job_options options = job_options();
    struct part *parts = allocate(operands.count, sizeof *parts);
    gpuops_launch *launches = allocate(operands.count, sizeof *launches);
    size_t count = split_launches(operands, parts, launches);
    struct words reads = option_all(OPTION_READ);

    /* A kernel that is loaded alone may be a template that the source does not instantiate. */
    gpuops_module *module = count > 1 || reads.count ? load_module(operands.items[0]) : NULL;
    for (size_t i = 0; module && i < count; i++)
        check(gpuops_module_kernel(module, parts[i].kernel, &launches[i].kernel));
    if (!module) {
        gpuops_source source = source_of(operands.items[0]);
        check_and_show_output(
            gpuops_kernel_load(connection(), &source, parts->kernel, &launches->kernel), stderr);
    }

    size_t most_outputs = operands.count + reads.count + option_all(OPTION_ARRAY).count;
    struct outputs outputs = {allocate(most_outputs, sizeof(gpuops_value)), 0};
    struct arrays arrays = common_arrays(&outputs);
    for (size_t i = 0; i < count; i++)
        add_arguments(&launches[i], &parts[i], &arrays, &outputs);
    gpuops_value *variables = allocate(reads.count, sizeof *variables);
    for (size_t i = 0; i < reads.count; i++)
        variables[i] = variable_output(module, text_of("%s", reads.items[i]), &outputs);

    bool prints_results = option_text(OPTION_JSON);
    for (size_t i = 0; i < outputs.count; i++)
        prints_results |= !strcmp(outputs.results[i].name, "-");
    check_and_show_output(gpuops_sequence_run(connection(), launches, count, &options),
                          prints_results ? stderr : stdout);
    if (reads.count)
        check(gpuops_module_get(module, variables, reads.count));
    output_deliver(outputs.results, outputs.count);
}

void verb_module(struct words operands) {
    const gpuops_module_info *contents = gpuops_module_contents(load_module(operands.items[0]));
    json_t *kernels = json_array(), *variables = json_array();
    json_auto_t *both = json_pack("{soso}", "kernels", kernels, "variables", variables);
    int failed = !both;
    for (size_t i = 0; !failed && i < contents->kernel_count; i++)
        failed = json_array_append_new(kernels, json_pack("{ss}", "name", contents->kernels[i]));
    for (size_t i = 0; !failed && i < contents->variable_count; i++) {
        const gpuops_variable *variable = &contents->variables[i];
        json_t *shape = json_array();
        for (uint32_t axis = 0; axis < variable->rank; axis++)
            failed |= json_array_append_new(shape, json_integer(variable->shape[axis]));
        failed |= json_array_append_new(variables,
                                        json_pack("{ssssso}", "name", variable->name, "dtype",
                                                  dtype_name(variable->dtype), "shape", shape));
    }
    if (failed)
        die(EXIT_FAILURE, "cannot list the module: a name is not UTF-8, or memory ran out");
    if (option_text(OPTION_JSON)) {
        print_json(both);
        return;
    }
    static const struct column of_kernels[] = {{"KERNEL", "name", STYLE_TEXT}, {0}};
    static const struct column of_variables[] = {{"VARIABLE", "name", STYLE_TEXT},
                                                 {"DTYPE", "dtype", STYLE_TEXT},
                                                 {"SHAPE", "shape", STYLE_SHAPE},
                                                 {0}};
    listing_print(stdout, of_kernels, kernels);
    if (contents->variable_count) {
        putchar('\n');
        listing_print(stdout, of_variables, variables);
    }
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
