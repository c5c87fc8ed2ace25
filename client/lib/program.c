/* Preparing expressions, and loading and compiling kernels. */
#include "client/lib/program.h"

#include "client/lib/variables.h"
#include "proto/arena.h"
#include "proto/dtype.h"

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

void gpuops_program_free(gpuops_program *program) {
    if (!program)
        return;
    gpuops_connection *connection = program->connection;
    call_begin(connection);
    program_drop(program);
    call_end(connection, true);
}

static Gpuops__Request *copy_request(const Gpuops__Request *request) {
    uint8_t *packed = malloc(gpuops__request__get_packed_size(request));
    if (!packed)
        return NULL;
    Gpuops__Request *copy =
        gpuops__request__unpack(NULL, gpuops__request__pack(request, packed), packed);
    free(packed);
    return copy;
}

static gpuops_program *program_new(gpuops_connection *connection, const Gpuops__Request *source) {
    const Gpuops__Reply *reply = connection_call(connection, source, -1, false);
    if (!reply)
        return NULL;
    gpuops_program *program = calloc(1, sizeof *program);
    if (!program || !(program->source = copy_request(source))) {
        connection_release(connection, reply->handle);
        free(program);
        (void)fail_no_memory(&connection->error);
        return NULL;
    }
    program->connection = connection;
    program->references = 1;
    program->handle = reply->handle;
    program->epoch = connection->epoch;
    program->description = connection->reply;
    connection->reply = NULL;
    list_append(&connection->programs, &program->link);
    return program;
}

static const Gpuops__Reply *load_again(const gpuops_program *program) {
    gpuops_connection *connection = program->connection;
    if (!program_is_kernel(program))
        return connection_exchange(connection, program->source, -1, false);
    Gpuops__LoadKernel load = *program->source->load_kernel;
    return variables_recall(connection, &load)
               ? connection_exchange(connection, REQUEST(LOAD_KERNEL, load_kernel, &load), -1,
                                     false)
               : NULL;
}

bool program_make_ready(gpuops_program *program) {
    gpuops_connection *connection = program->connection;
    if (program->epoch == connection->epoch)
        return true;
    const Gpuops__Reply *reply = load_again(program);
    if (!reply)
        return false;
    program->handle = reply->handle;
    program->epoch = connection->epoch;
    return true;
}

/* Expressions */

static gpuops_program *prepare(gpuops_connection *connection, const char *expression) {
    Gpuops__Prepare message = GPUOPS__PREPARE__INIT;
    message.expression = (char *)expression;
    return program_new(connection, REQUEST(PREPARE, prepare, &message));
}

gpuops_status gpuops_prepare(gpuops_connection *connection, const char *expression,
                             gpuops_program **program) {
    call_begin(connection);
    gpuops_program *made = prepare(connection, expression);
    if (made)
        *program = made;
    return call_end(connection, made);
}

size_t gpuops_program_result_count(const gpuops_program *program) {
    return program->description->result_count;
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
        if (!(program = prepare(connection, expression)))
            return NULL;
        if (connection->recent_program_count == MAX_RECENT_PROGRAMS)
            program_drop(CONTAINER_OF(recent->previous, gpuops_program, link));
        else
            connection->recent_program_count++;
    }
    list_remove(&program->link);
    list_append(recent->next, &program->link); /* before the first */
    return program;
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

gpuops_status gpuops_kernel_load(gpuops_connection *connection, const gpuops_source *source,
                                 const char *kernel, gpuops_program **program) {
    call_begin(connection);
    CLEANUP(arena_free) struct arena arena;
    arena_init(&arena, NULL, 0, SIZE_MAX);
    Gpuops__Source code;
    Gpuops__LoadKernel load = GPUOPS__LOAD_KERNEL__INIT;
    load.source = &code;
    load.kernel = (char *)kernel;
    gpuops_program *made = NULL;
    if (source_message(connection, source, &arena, &code) && variables_recall(connection, &load) &&
        (made = program_new(connection, REQUEST(LOAD_KERNEL, load_kernel, &load))))
        *program = made;
    connection_set_output(connection, made ? made->description->text : NULL);
    return call_end(connection, made);
}

gpuops_dtype gpuops_kernel_parameter(const gpuops_program *program, size_t index) {
    const Gpuops__Reply *description = program->description;
    if (index >= description->n_values || !dtype_is_valid(description->values[index]->dtype))
        return 0;
    return (gpuops_dtype)description->values[index]->dtype;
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
    const Gpuops__Reply *reply = NULL;
    if (source_message(connection, source, &arena, &code) &&
        (reply = connection_call(connection, REQUEST(COMPILE, compile, &compile), -1, false))) {
        *image = reply->image.data;
        *size = reply->image.len;
    }
    connection_set_output(connection, reply ? reply->text : NULL);
    return call_end(connection, reply);
}
