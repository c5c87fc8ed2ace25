/* The verbs that read and change named arrays. */
#include "client/ctl/bundles.h"
#include "client/ctl/cell.h"
#include "client/ctl/collections.h"
#include "client/ctl/input.h"
#include "client/ctl/output.h"
#include "client/ctl/session.h"
#include "client/ctl/verbs.h"

#include <inttypes.h>

/* Null if there are none. */
static const uint64_t *expected_generations(size_t count) {
    struct words given = option_all(OPTION_IF_GENERATION);
    if (!given.count)
        return NULL;
    if (given.count != count)
        die(EXIT_USAGE, "give one --if-generation for each name: %zu here, not %zu", count,
            given.count);
    uint64_t *generations = allocate(count, sizeof *generations);
    for (size_t i = 0; i < count; i++) {
        if (!cell_is_count(given.items[i]))
            option_refuse(OPTION_IF_GENERATION);
        generations[i] = strtoull(given.items[i], NULL, 10);
    }
    return generations;
}

/* A large INPUT is in a device array already, which the daemon takes over. */
static int64_t store(gpuops_store_mode mode, const gpuops_value *values, size_t count,
                     const gpuops_value *rows) {
    gpuops_store_options options = {.size = sizeof options,
                                    .mode = mode,
                                    .rows = rows,
                                    .take = true,
                                    .temporary = option_text(OPTION_TEMPORARY),
                                    .if_generations = expected_generations(count)};
    uint64_t read = input_generation_read(values->name);
    if (mode == GPUOPS_PUT && read && !options.if_generations) /* put x f32:@x */
        options.if_generations = &read;
    int64_t first_row = 0;
    check(gpuops_store(connection(), values, count, &options, &first_row));
    return first_row;
}

/* Text is read straight into the array's dtype, as any dtype between them could change it. */
static gpuops_value rows_for(const char *name, const char *spec) {
    gpuops_value value = input_array(spec, input_named_dtype(input_name(name)));
    value.name = input_name(name);
    return value;
}

gpuops_store_options put_options(void) {
    return (gpuops_store_options){.size = sizeof(gpuops_store_options),
                                  .mode = option_text(OPTION_IF_ABSENT) ? GPUOPS_PUT_IF_ABSENT
                                                                        : GPUOPS_PUT,
                                  .take = true,
                                  .temporary = option_text(OPTION_TEMPORARY),
                                  .if_generations = expected_generations(1)};
}

static void put_bundle(const char *name, const char *path) {
    gpuops_store_options options = put_options();
    options.kinds = (const gpuops_name_kind[]){GPUOPS_NAME_BUNDLE};
    gpuops_value value = bundle_upload(path);
    value.name = name;
    check(gpuops_store(connection(), &value, 1, &options, NULL));
}

void verb_put(struct words operands) {
    if (input_is_bundle(operands.items[1])) {
        put_bundle(input_name(operands.items[0]), operands.items[1]);
        return;
    }
    gpuops_value value = input_array(operands.items[1], 0);
    value.name = input_name(operands.items[0]);
    store(option_text(OPTION_IF_ABSENT) ? GPUOPS_PUT_IF_ABSENT : GPUOPS_PUT, &value, 1, NULL);
}

/* NAME[KEY], where `bracket` points into `word`. */
static void get_member(const char *word, const char *bracket) {
    gpuops_value *result = output_results(1);
    gpuops_value source = gpuops_named("w", text_of("%.*s", (int)(bracket - word), word));
    const char *key = text_of("%.*s", (int)strlen(bracket) - 2, bracket + 1);
    check(gpuops_eval(connection(), text_of("w[%s]", quoted(key)), &source, 1, result, 1, NULL));
    output_deliver(result, 1);
}

void verb_get(struct words operands) {
    const char *name = input_name(operands.items[0]), *bracket = strchr(name, '[');
    const char *target = option_text(OPTION_OUTPUT), *ending = target ? strrchr(target, '.') : NULL;
    if (operands.count > 1) {
        get_records(name, (struct words){operands.items + 1, operands.count - 1});
        return;
    }
    if (option_text(OPTION_SELECT))
        die(EXIT_USAGE, "--select is for a collection's records: give their keys");
    if (bracket && strchr(name, '\0')[-1] == ']') {
        get_member(name, bracket);
        return;
    }
    bool wants_bundle = ending && *target != '@' && !strcmp(ending, ".safetensors");
    gpuops_value *result = wants_bundle ? NULL : output_results(1);
    if (result && result->kind == GPUOPS_NAMED) {
        gpuops_value source = gpuops_named(result->as.named, name);
        check(gpuops_store(connection(), &source, 1, NULL, NULL));
        output_deliver(result, 1);
        return;
    }
    gpuops_array *snapshot = NULL;
    check(gpuops_snapshot(connection(), &name, 1, &snapshot));
    gpuops_name_kind kind = gpuops_array_kind(snapshot);
    if (kind == GPUOPS_NAME_BUNDLE || kind == GPUOPS_NAME_FUNCTION) {
        bundle_deliver(snapshot);
        return;
    }
    if (!result)
        die(EXIT_USAGE, "@%s is no bundle: end the file in .npy, .csv or .tsv", name);
    *result = gpuops_use(result->name, snapshot);
    output_deliver(result, 1);
}

void verb_rm(struct words operands) {
    check(gpuops_remove(connection(), input_name(operands.items[0])));
}

void verb_share(struct words operands) {
    check(gpuops_share(connection(), input_name(operands.items[0]), operands.items[1]));
}

void verb_append(struct words operands) {
    if (operands.count % 2)
        die(EXIT_USAGE, "append takes pairs of NAME and INPUT");
    size_t count = operands.count / 2;
    gpuops_value *values = allocate(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = rows_for(operands.items[2 * i], operands.items[2 * i + 1]);
    int64_t first_row = store(GPUOPS_APPEND, values, count, NULL);
    printf(option_text(OPTION_JSON) ? "{\"first_row\": %" PRId64 "}\n" : "%" PRId64 "\n",
           first_row);
}

void verb_set(struct words operands) {
    gpuops_value rows = input_array(operands.items[1], GPUOPS_I64);
    gpuops_value value = rows_for(operands.items[0], operands.items[2]);
    store(GPUOPS_SET, &value, 1, &rows);
}

void verb_sync(struct words operands) {
    (void)operands;
    check(gpuops_sync(connection()));
}
