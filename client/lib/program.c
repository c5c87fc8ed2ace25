/* Making and keeping programs. The daemon learns of one when a job needs it. */
#include "client/lib/program.h"

#include <string.h>

enum {
    MAX_RECENT_PROGRAMS = 64,
};

void program_destroy(gpuops_program *program) {
    if (program->epoch == program->connection->epoch)
        connection_release(program->connection, program->handle);
    list_remove(&program->link);
    gpuops__request__free_unpacked(program->source, NULL);
    gpuops__reply__free_unpacked(program->description, NULL);
    free(program);
}

void program_drop(gpuops_program *program) {
    if (program && !--program->references)
        program_destroy(program);
}

gpuops_program *program_new(gpuops_connection *connection, const Gpuops__Request *source) {
    gpuops_program *program = calloc(1, sizeof *program);
    if (!program || !(program->source = request_copy(source))) {
        free(program);
        (void)fail_no_memory(&connection->error);
        return NULL;
    }
    program->connection = connection;
    program->references = 1;
    list_append(&connection->programs, &program->link);
    return program;
}

gpuops_program *program_new_expression(gpuops_connection *connection, const char *expression) {
    Gpuops__Prepare message = GPUOPS__PREPARE__INIT;
    message.expression = (char *)expression;
    return program_new(connection, REQUEST(PREPARE, prepare, &message));
}

static gpuops_program *find_recent(gpuops_connection *connection, const char *expression) {
    LIST_FOR_EACH (gpuops_program, program, &connection->recent_programs, link)
        if (!strcmp(program->source->prepare->expression, expression))
            return program;
    return NULL;
}

gpuops_program *program_for_text(gpuops_connection *connection, const char *expression) {
    struct link *recent = &connection->recent_programs;
    gpuops_program *program = find_recent(connection, expression);
    if (!program) {
        if (!(program = program_new_expression(connection, expression)))
            return NULL;
        if (connection->recent_program_count++ == MAX_RECENT_PROGRAMS) {
            /* A job may still hold the oldest. */
            gpuops_program *oldest = CONTAINER_OF(recent->previous, gpuops_program, link);
            list_remove(&oldest->link);
            list_append(&connection->programs, &oldest->link);
            program_drop(oldest);
            connection->recent_program_count--;
        }
    }
    list_remove(&program->link);
    list_append(recent->next, &program->link); /* before the first */
    return program;
}
