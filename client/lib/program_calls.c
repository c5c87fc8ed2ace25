/* The public calls that prepare expressions, and that load and compile kernels and modules. */
#include "client/lib/call.h"
#include "proto/dtype.h"

#include <string.h>

static void deliver_program(gpuops_job *job) {
    if (job->status != GPUOPS_OK)
        return;
    *(gpuops_program **)job->outputs[0] = job->program;
    job->program = NULL;
}

/* Takes `made`, which is null after a failure, and gives it to the daemon and then the caller. */
static bool set_up(gpuops_program *made, void (*deliver)(gpuops_job *job), void *output) {
    gpuops_job *job = made ? job_new(made->connection, JOB_SET_UP, made, NULL, 0) : NULL;
    program_drop(made);
    if (job) {
        job->deliver = deliver;
        job->outputs[0] = output;
    }
    return call_run(job);
}

gpuops_status gpuops_prepare(gpuops_connection *connection, const char *expression,
                             gpuops_program **program) {
    call_begin(connection);
    return call_end(connection, set_up(program_new_expression(connection, expression),
                                       deliver_program, (void *)program));
}

size_t gpuops_program_result_count(const gpuops_program *program) {
    return program->description->result_count;
}

void gpuops_program_free(gpuops_program *program) {
    if (!program)
        return;
    gpuops_connection *connection = program->connection;
    call_begin(connection);
    program_drop(program);
    call_leave(connection);
}

/* Kernels */

static Gpuops__File file_message(const gpuops_file *file) {
    Gpuops__File message = GPUOPS__FILE__INIT;
    if (file->name)
        message.name = (char *)file->name;
    message.content = (ProtobufCBinaryData){file->size, (uint8_t *)file->data};
    return message;
}

static bool source_message(gpuops_connection *connection, const gpuops_source *given,
                           struct arena *arena, Gpuops__Source *message) {
    gpuops_source source;
    if (!options_read(connection, given, &source, sizeof source))
        return false;
    Gpuops__File *files = arena_alloc(arena, (source.header_count + 1) * sizeof *files);
    Gpuops__File **headers = arena_alloc(arena, source.header_count * sizeof *headers);
    if (!files || !headers)
        return fail_no_memory(&connection->error);
    files[0] = file_message(&source.code);
    for (size_t i = 0; i < source.header_count; i++) {
        files[i + 1] = file_message(&source.headers[i]);
        headers[i] = &files[i + 1];
    }
    gpuops__source__init(message);
    message->code = files;
    message->n_headers = source.header_count;
    message->headers = headers;
    message->n_defines = source.define_count;
    message->defines = (char **)source.defines;
    message->trusted = source.trusted;
    return true;
}

/* Null on failure. */
static gpuops_program *new_of_source(gpuops_connection *connection, const gpuops_source *source,
                                     Gpuops__LoadKernel load) {
    CLEANUP(arena_free) struct arena arena;
    arena_init(&arena, NULL, 0, SIZE_MAX);
    Gpuops__Source code;
    load.source = &code;
    connection_set_output(connection, NULL);
    return source_message(connection, source, &arena, &code)
               ? program_new(connection, REQUEST(LOAD_KERNEL, load_kernel, &load))
               : NULL;
}

gpuops_status gpuops_kernel_load(gpuops_connection *connection, const gpuops_source *source,
                                 const char *kernel, gpuops_program **program) {
    call_begin(connection);
    Gpuops__LoadKernel load = GPUOPS__LOAD_KERNEL__INIT;
    load.kernel = (char *)kernel;
    return call_end(connection, set_up(new_of_source(connection, source, load), deliver_program,
                                       (void *)program));
}

gpuops_dtype gpuops_kernel_parameter(const gpuops_program *program, size_t index) {
    const Gpuops__Reply *description = program->description;
    if (index >= description->n_values || !dtype_is_valid(description->values[index]->dtype))
        return 0;
    return (gpuops_dtype)description->values[index]->dtype;
}

static void deliver_image(gpuops_job *job) {
    if (job->status != GPUOPS_OK)
        return;
    *(const void **)job->outputs[0] = job->reply->image.data;
    *(size_t *)job->outputs[1] = job->reply->image.len;
    job->output = strdup(job->reply->text);
}

gpuops_status gpuops_compile(gpuops_connection *connection, const gpuops_source *source,
                             gpuops_format format, const char *arch, const void **image,
                             size_t *size) {
    call_begin(connection);
    CLEANUP(arena_free) struct arena arena;
    arena_init(&arena, NULL, 0, SIZE_MAX);
    Gpuops__Source code;
    Gpuops__Compile compile = GPUOPS__COMPILE__INIT;
    compile.source = &code;
    compile.format = (Gpuops__Compile__Format)format;
    compile.arch = (char *)arch;
    connection_set_output(connection, NULL);
    if (!source_message(connection, source, &arena, &code))
        return call_end(connection, false);
    gpuops_job *job = call_request(connection, REQUEST(COMPILE, compile, &compile), NULL);
    if (job) {
        job->deliver = deliver_image;
        job->outputs[0] = (void *)image;
        job->outputs[1] = size;
    }
    return call_end(connection, call_run(job));
}

/* Modules */

static void deliver_module(gpuops_job *job) {
    if (job->status != GPUOPS_OK)
        return;
    *(gpuops_module **)job->outputs[0] = CONTAINER_OF(job->program, gpuops_module, program);
    job->program = NULL;
}

gpuops_status gpuops_module_load(gpuops_connection *connection, const gpuops_source *source,
                                 gpuops_module **module) {
    call_begin(connection);
    Gpuops__LoadKernel load = GPUOPS__LOAD_KERNEL__INIT;
    load.as_module = true;
    return call_end(connection, set_up(new_of_source(connection, source, load), deliver_module,
                                       (void *)module));
}

const gpuops_module_info *gpuops_module_contents(const gpuops_module *module) {
    return module->program.contents;
}

gpuops_status gpuops_module_kernel(gpuops_module *module, const char *kernel,
                                   gpuops_program **program) {
    gpuops_connection *connection = module->program.connection;
    call_begin(connection);
    Gpuops__LoadKernel load = GPUOPS__LOAD_KERNEL__INIT;
    load.kernel = (char *)kernel;
    gpuops_program *made = program_new(connection, REQUEST(LOAD_KERNEL, load_kernel, &load));
    if (made) {
        made->module = &module->program;
        made->module->references++;
    }
    return call_end(connection, set_up(made, deliver_program, (void *)program));
}

static gpuops_status copy_variables(gpuops_module *module, const gpuops_value *values, size_t count,
                                    bool reads) {
    gpuops_connection *connection = module->program.connection;
    call_begin(connection);
    return call_end(connection, call_run(call_module(&module->program, values, count, reads)));
}

gpuops_status gpuops_module_set(gpuops_module *module, const gpuops_value *values, size_t count) {
    return copy_variables(module, values, count, false);
}

gpuops_status gpuops_module_get(gpuops_module *module, const gpuops_value *values, size_t count) {
    return copy_variables(module, values, count, true);
}

void gpuops_module_free(gpuops_module *module) {
    if (module)
        gpuops_program_free(&module->program);
}
