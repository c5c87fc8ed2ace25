/* Binds collections and their columns to a Run's variables. */
#include "server/requests/collections.h"
#include "server/requests/run.h"

static void set_argument(struct run *run, size_t variable, const struct array *array,
                         enum collection_part part) {
    run->arguments[variable].part = part;
    run->arguments[variable].type = array->type;
    run->named_variables |= 1ULL << variable;
    run->buffers[variable] = array_address(array);
}

static bool bind_column(struct request *request, struct run *run, size_t variable,
                        const struct collection *collection, const char *name,
                        enum collection_part part) {
    int column = part == PART_STORED_COLUMN && !strcmp(name, KEY_COLUMN)
                     ? 0
                     : collection_find_column(collection, name, &request->job.error);
    struct array array;
    if (column < 0 || !request_column(request, collection, (size_t)column, &array))
        return false;
    set_argument(run, variable, &array, part);
    run->arguments[variable].is_text = collection->schema.columns[column].is_text;
    return true;
}

static bool bind_mask(struct request *request, struct run *run, size_t variable,
                      const struct collection *collection, enum collection_part part) {
    struct array mask = {.buffer = buffer_hold(collection->masks[0].buffer),
                         .type = {GPUOPS_BOOL, 1, {collection_rows(collection)}}};
    set_argument(run, variable, &mask, part);
    run->arguments[variable].live_rows = collection_length(collection);
    return request_keep(request, mask.buffer);
}

bool run_bind_collection(struct request *request, struct run *run, size_t variable,
                         const char *name) {
    const struct entry *entry = catalog_find_readable(
        request->client->server->catalog, &request->client->who, name, &(struct error){0});
    if (!entry || entry->contents.kind != GPUOPS_NAME_COLLECTION || request->blocked_on)
        return false;
    request->job.error.status = GPUOPS_OK;
    const struct collection *collection = entry_collection(entry, &request->job.error);
    if (!collection || (!run->collections && !(run->collections = request_alloc(
                                                   request, run->variable_count, sizeof(void *)))))
        return false;
    run->collections[variable] = collection;
    return bind_mask(request, run, variable, collection, PART_COLLECTION);
}

bool run_bind_column(struct request *request, struct run *run, size_t variable, size_t parent) {
    run->arguments[variable].collection = (uint8_t)parent;
    return bind_column(request, run, variable, run->collections[parent],
                       expression_variable(run->program->expression, variable), PART_COLUMN);
}

bool run_bind_stored_column(struct request *request, struct run *run, size_t variable,
                            const char *name, const char *column) {
    const struct collection *collection = request_collection(request, name);
    if (!collection)
        return false;
    if (run->searched_collection && run->searched_collection != collection)
        return fail(&request->job.error, GPUOPS_INVALID,
                    "a job's stored columns must be of one collection");
    run->searched_collection = collection;
    return strcmp(column, LIVE_COLUMN) != 0
               ? bind_column(request, run, variable, collection, column, PART_STORED_COLUMN)
               : bind_mask(request, run, variable, collection, PART_LIVE_MASK);
}

bool run_bind_stored_name(struct request *request, struct run *run, size_t variable,
                          const char *path) {
    size_t length = strcspn(path, ":");
    char *name = request_alloc(request, length + 1, 1);
    return name && run_bind_stored_column(request, run, variable, memcpy(name, path, length),
                                          path + length + 1);
}

bool run_check_filter_values(struct request *request, struct run *run) {
    const struct collection *collection =
        request_collection(request, request->message->run->collection);
    const struct expression *expression = run->program->expression;
    for (size_t i = 0; collection && i < expression_required_count(expression); i++) {
        struct argument *argument = &run->arguments[i];
        const char *name = expression_variable(expression, i);
        if (argument->part || argument->bundle)
            continue;
        if (collection_find_column(collection, name, &(struct error){0}) >= 0)
            return fail(&request->job.error, GPUOPS_INVALID,
                        "'%s' is both a column and a variable: give the variable another name",
                        name);
        argument->is_text = argument->kind == ARGUMENT_ARRAY && argument->type.dtype == GPUOPS_U8 &&
                            argument->type.rank > 0;
    }
    return collection;
}
