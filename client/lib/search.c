/* A search, as the expression that calls the language's `search` after the caller's filter. */
#include "client/lib/call.h"
#include "proto/padding.h"

#include <stdio.h>
#include <string.h>

/* The variables of a search, named so as to leave the filter its own. No column starts with __. */
#define ROWS "__rows"
#define QUERIES "__queries"
#define MASK "__mask"
#define BIAS "__bias"
#define IDS "__ids"
#define SELECTED "__selected_"

/* For a collection: the columns that the results after the scores are taken from. */
struct selection {
    const char *collection;
    size_t count;
    gpuops_value columns[MAX_RESULTS];
};

static bool reads(const gpuops_program *program, const char *name) {
    for (size_t i = 0; i < program->description->n_variables; i++)
        if (!strcmp(program->description->variables[i], name))
            return true;
    return false;
}

/* A variable that the filter does not read was meant to narrow the search, and would not. */
static bool check_variables(const gpuops_job *job, struct error *error) {
    for (size_t i = 0; job->send_names && i < job->arg_count; i++) {
        const char *name = job->operands[i].value.name ? job->operands[i].value.name : "";
        if (!reads(job->program, name))
            return fail(error, GPUOPS_INVALID,
                        "where does not read '%s'%s, so it would filter nothing", name,
                        job->filter_lines ? "" : ": there is no where");
    }
    return true;
}

/* Alone, an unfinished filter gets a better message than when it runs into the line after it. */
static bool check_filter(gpuops_connection *connection, const char *where) {
    if (connection->deferred)
        return true;
    gpuops_program *filter = program_for_text(connection, where);
    return filter &&
           (filter->description || call_run(job_new(connection, JOB_SET_UP, filter, NULL, 0)));
}

static gpuops_program *search_program(gpuops_connection *connection, uint32_t k,
                                      const gpuops_search_options *options, size_t selected) {
    static const char *const metrics[] = {[GPUOPS_DOT] = "dot",
                                          [GPUOPS_COSINE] = "cosine",
                                          [GPUOPS_L2] = "l2",
                                          [GPUOPS_HAMMING] = "hamming"};
    if ((size_t)options->metric >= COUNT_OF(metrics)) {
        error_format(&connection->error, GPUOPS_INVALID, "unknown metric number %d",
                     (int)options->metric);
        return NULL;
    }
    if (options->where && !check_filter(connection, options->where))
        return NULL;
    /* The filter comes first, so that a mistake in it has its own line and column. */
    const char *where = options->where;
    const char *filter = !where          ? options->mask ? ", where=" MASK : ""
                         : options->mask ? ", where=array(_) & " MASK
                                         : ", where=array(_)";
    char columns[32] = "", *text;
    if (options->columns)
        snprintf(columns, sizeof columns, "[:, :%zu]", options->columns);
    char takes[MAX_RESULTS * 64] = "", *end = selected ? stpcpy(takes, "; __scores") : takes;
    for (size_t i = 0; i < selected; i++)
        end += sprintf(end, ", take(" SELECTED "%zu, __found, 0, fill=False)", i);
    if (asprintf(&text, "%s%s%ssearch(" ROWS "%s, " QUERIES ", %u, metric=\"%s\"%s%s%s)%s",
                 where ? where : "", where ? "\n" : "", selected ? "__scores, __found = " : "",
                 columns, k, metrics[options->metric], filter, options->bias ? ", bias=" BIAS : "",
                 options->ids ? ", ids=" IDS : "", takes) < 0) {
        (void)fail_no_memory(&connection->error);
        return NULL;
    }
    gpuops_program *program = program_for_text(connection, text);
    free(text);
    return program;
}

static bool search(gpuops_connection *connection, const gpuops_value *rows,
                   const gpuops_value *queries, uint32_t k, gpuops_value *results,
                   const gpuops_search_options *given, const struct selection *selection) {
    gpuops_search_options options;
    if (!options_read(connection, given, &options, sizeof options))
        return false;
    const gpuops_value *own[] = {rows, queries, options.mask, options.bias, options.ids};
    static const char *const names[] = {ROWS, QUERIES, MASK, BIAS, IDS};
    gpuops_value args[MAX_ARGUMENTS];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(own); i++)
        if (own[i]) {
            args[count] = *own[i];
            args[count++].name = names[i];
        }
    size_t selected = selection ? selection->count : 0;
    char selected_names[MAX_RESULTS][sizeof SELECTED + 20];
    for (size_t i = 0; i < selected; i++) {
        args[count] = selection->columns[i];
        args[count++].name = selected_names[i];
        snprintf(selected_names[i], sizeof selected_names[i], SELECTED "%zu", i);
    }
    if (options.where_arg_count > MAX_ARGUMENTS - count)
        return fail(&connection->error, GPUOPS_LIMIT, "a filter has at most %zu arguments, not %zu",
                    MAX_ARGUMENTS - count, options.where_arg_count);
    for (size_t i = 0; i < options.where_arg_count; i++)
        args[count++] = options.where_args[i];
    gpuops_job *job = call_program(search_program(connection, k, &options, selected), args, count,
                                   results, selected ? 1 + selected : 2, options.job);
    if (!job)
        return false;
    job->collection = selection && options.where ? selection->collection : NULL;
    job->check = check_variables;
    job->deliver = call_drop_own_position;
    job->filter_lines = options.where != NULL;
    for (const char *next = options.where; next && *next; next++)
        job->filter_lines += *next == '\n';
    return call_run(job);
}

gpuops_status gpuops_search(gpuops_connection *connection, const gpuops_value *rows,
                            const gpuops_value *queries, uint32_t k, gpuops_value results[2],
                            const gpuops_search_options *options) {
    call_begin(connection);
    return call_end(connection, search(connection, rows, queries, k, results, options, NULL));
}

/* Collections */

struct column_path {
    char text[LOGIN_NAME_MAX + 2 * MAX_NAME_LENGTH + 8];
};

/* A path that is cut short has a name or a column that is too long, and so is still refused. */
static gpuops_value stored_column(struct column_path *path, const char *name, const char *column) {
    char *end = mempcpy(path->text, name, strnlen(name, LOGIN_NAME_MAX + MAX_NAME_LENGTH + 2));
    *end++ = ':';
    *(char *)mempcpy(end, column, strnlen(column, MAX_NAME_LENGTH + 1)) = '\0';
    return gpuops_named(NULL, path->text);
}

/* Every u8 array among a filter's variables is text, which would match nothing if not padded. */
static bool check_texts(const gpuops_search_options *options, struct error *error) {
    for (size_t i = 0; i < MIN(options->where_arg_count, MAX_ARGUMENTS); i++) {
        const gpuops_value *value = &options->where_args[i];
        const gpuops_view *view = &value->as.memory;
        struct array_type type;
        if (value->kind == GPUOPS_MEMORY && view->dtype == GPUOPS_U8 && view->rank && view->shape &&
            view->data &&
            array_type_init(&type, view->dtype, view->rank, view->shape, &(struct error){0}) &&
            !texts_are_padded(view->data, array_type_bytes(&type),
                              (size_t)type.shape[type.rank - 1]))
            return fail(error, GPUOPS_INVALID, "the variable '%.100s' " BADLY_PADDED,
                        value->name ?: "");
    }
    return true;
}

static bool search_collection(gpuops_connection *connection, const char *name, const char *column,
                              const gpuops_value *queries, uint32_t k, gpuops_value *results,
                              size_t count, const gpuops_search_options *given) {
    struct error *error = &connection->error;
    gpuops_search_options options;
    if (!options_read(connection, given, &options, sizeof options))
        return false;
    if (count < 2 || count > MAX_RESULTS)
        return fail(error, count < 2 ? GPUOPS_INVALID : GPUOPS_LIMIT,
                    "a search gives scores, keys, and at most %d other columns", MAX_RESULTS - 2);
    if (options.mask || options.ids ||
        (options.bias && (options.bias->kind != GPUOPS_NAMED || !options.bias->as.named)))
        return fail(error, GPUOPS_INVALID,
                    "a collection's rows have no numbers: its search takes no mask and no ids, and "
                    "as its bias the name of a column");
    if (!check_texts(&options, error))
        return false;
    struct column_path paths[4 + MAX_RESULTS], *path = paths;
    gpuops_value rows = stored_column(path++, name, column), bias;
    gpuops_value live = stored_column(path++, name, LIVE_COLUMN);
    struct selection selection;
    selection.collection = name;
    selection.count = count > 2 ? count - 1 : 0;
    selection.columns[0] = stored_column(path++, name, results[1].name ?: KEY_COLUMN);
    for (size_t i = 2; i < count; i++)
        selection.columns[i - 1] = stored_column(path++, name, results[i].name ?: "");
    if (options.bias) {
        bias = stored_column(path, name, options.bias->as.named);
        options.bias = &bias;
    }
    options.size = sizeof options;
    options.mask = &live;
    options.ids = selection.count ? NULL : selection.columns;
    return search(connection, &rows, queries, k, results, &options, &selection);
}

gpuops_status gpuops_collection_search(gpuops_connection *connection, const char *name,
                                       const char *column, const gpuops_value *queries, uint32_t k,
                                       gpuops_value *results, size_t count,
                                       const gpuops_search_options *options) {
    call_begin(connection);
    return call_end(connection, search_collection(connection, name, column, queries, k, results,
                                                  count, options));
}
