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
    free(program->contents);
    free(program);
}

void program_drop(gpuops_program *program) {
    while (program && !--program->references) {
        gpuops_program *module = program->module;
        program_destroy(program);
        program = module;
    }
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

bool program_describe(gpuops_program *program, Gpuops__Reply *reply) {
    if (program_is_kernel(program) && program->source->load_kernel->as_module) {
        gpuops_module_info *info = malloc(sizeof *info + reply->n_values * sizeof(gpuops_variable));
        if (!info)
            return false;
        gpuops_variable *variables = (gpuops_variable *)(info + 1);
        for (size_t i = 0; i < reply->n_values; i++) {
            const Gpuops__Value *value = reply->values[i];
            variables[i] = (gpuops_variable){value->name, value->shape, (uint32_t)value->n_shape,
                                             (gpuops_dtype)value->dtype};
        }
        *info = (gpuops_module_info){(const char *const *)reply->kernels, reply->n_kernels,
                                     variables, reply->n_values};
        program->contents = info;
    }
    program->description = reply;
    return true;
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
