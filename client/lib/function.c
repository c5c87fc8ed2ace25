/* Calling a named function, as the expression `call(f, ...)`. */
#include "client/lib/call.h"
#include "proto/bundle.h"

#include <stdio.h>

static void write_keyword(FILE *text, const char *keyword) {
    putc('"', text);
    for (; *keyword; keyword++)
        if ((uint8_t)*keyword < ' ' || *keyword == '"' || *keyword == '\\')
            fprintf(text, "\\x%02x", *keyword);
        else
            putc(*keyword, text);
    fputs("\"=", text);
}

static void write_results(FILE *text, size_t count) {
    for (size_t i = 0; count > 1 && i < count; i++)
        fprintf(text, i ? ", r%zu" : "r%zu", i);
}

/* `variables` has the function, and then a variable for each of `args`. */
static gpuops_program *call_text(gpuops_connection *connection, const gpuops_value *variables,
                                 const gpuops_value *args, size_t arg_count, size_t result_count) {
    CLEANUP(free_pointer) char *expression = NULL;
    size_t length;
    FILE *text = open_memstream(&expression, &length);
    if (text) {
        write_results(text, result_count);
        fputs(result_count > 1 ? " = call(f" : "call(f", text);
        for (size_t i = 0; i < arg_count; i++) {
            fputs(", ", text);
            if (args[i].name)
                write_keyword(text, args[i].name);
            fputs(variables[1 + i].name, text);
        }
        fputs(");", text);
        write_results(text, result_count);
    }
    if (text && !(ferror(text) | fclose(text)) && expression)
        return program_for_text(connection, expression);
    (void)fail_no_memory(&connection->error);
    return NULL;
}

static bool call(gpuops_connection *connection, const char *name, const gpuops_value *args,
                 size_t arg_count, gpuops_value *results, size_t result_count,
                 const gpuops_job_options *options) {
    if (arg_count > MAX_FUNCTION_PARAMETERS || result_count > MAX_RESULTS)
        return fail(&connection->error, GPUOPS_LIMIT,
                    "a function has at most %d arguments and %d results", MAX_FUNCTION_PARAMETERS,
                    MAX_RESULTS);
    gpuops_value variables[MAX_ARGUMENTS];
    char names[MAX_FUNCTION_PARAMETERS][sizeof "a00"];
    variables[0] = gpuops_named("f", name);
    for (size_t i = 0; i < arg_count; i++) {
        variables[1 + i] = args[i];
        variables[1 + i].name =
            memcpy(names[i], (char[]){'a', (char)('0' + i / 10), (char)('0' + i % 10), 0},
                   sizeof names[i]);
    }
    gpuops_job *job = call_program(call_text(connection, variables, args, arg_count, result_count),
                                   variables, 1 + arg_count, results, result_count, options);
    if (job)
        job->deliver = call_drop_own_position;
    return call_run(job);
}

gpuops_status gpuops_call(gpuops_connection *connection, const char *name, const gpuops_value *args,
                          size_t arg_count, gpuops_value *results, size_t result_count,
                          const gpuops_job_options *options) {
    call_begin(connection);
    return call_end(connection,
                    call(connection, name, args, arg_count, results, result_count, options));
}
