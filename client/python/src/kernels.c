/* Users' kernels: loading and compiling them, modules, and sequences. */
#include "client/python/src/core.h"

#include "proto/util.h"

static bool parse_file(PyObject *pair, gpuops_file *file) {
    Py_ssize_t size;
    if (!PyArg_ParseTuple(pair, "sy#", &file->name, &file->data, &size))
        return false;
    file->size = (size_t)size;
    return true;
}

static void free_source(gpuops_source *source) {
    PyMem_Free((void *)source->headers);
    PyMem_Free((void *)source->defines);
}

/* `tuple` is (file, headers, defines, trusted), where a file is (name, bytes). */
static bool parse_source(PyObject *tuple, gpuops_source *source) {
    PyObject *code, *header_tuple, *define_tuple;
    int trusted;
    if (!PyArg_ParseTuple(tuple, "OO!O!p", &code, &PyTuple_Type, &header_tuple, &PyTuple_Type,
                          &define_tuple, &trusted) ||
        !parse_file(code, &source->code))
        return false;
    source->trusted = trusted;
    source->header_count = (size_t)PyTuple_Size(header_tuple);
    source->define_count = (size_t)PyTuple_Size(define_tuple);
    gpuops_file *headers = PyMem_Calloc(source->header_count + 1, sizeof *headers);
    const char **defines = PyMem_Calloc(source->define_count + 1, sizeof *defines);
    source->headers = headers;
    source->defines = defines;
    if (!headers || !defines) {
        PyErr_NoMemory();
        return false;
    }
    for (size_t i = 0; i < source->header_count; i++)
        if (!parse_file(PyTuple_GetItem(header_tuple, (Py_ssize_t)i), &headers[i]))
            return false;
    for (size_t i = 0; i < source->define_count; i++)
        if (!PyArg_Parse(PyTuple_GetItem(define_tuple, (Py_ssize_t)i), "s", &defines[i]))
            return false;
    return true;
}

PyObject *session_load(struct session *session, PyObject *args) {
    CLEANUP(free_source) gpuops_source source = {.size = sizeof source};
    PyObject *tuple, *messages = NULL;
    const char *kernel;
    gpuops_program *program = NULL;
    if (!PyArg_ParseTuple(args, "Os", &tuple, &kernel) || !parse_source(tuple, &source) ||
        !session_enter(session))
        return NULL;
    if (session_return(session, gpuops_kernel_load(session->connection, &source, kernel, &program)))
        messages = text_new(gpuops_output(session->connection));
    if (!session_leave(session, messages))
        return NULL;
    return Py_BuildValue("NN", handle_new(session, (struct resource){.program = program}),
                         messages);
}

PyObject *session_compile(struct session *session, PyObject *args) {
    CLEANUP(free_source) gpuops_source source = {.size = sizeof source};
    PyObject *tuple, *bytes = NULL, *messages = NULL;
    int format;
    const char *arch;
    const void *image = NULL;
    size_t size = 0;
    if (!PyArg_ParseTuple(args, "Oiz", &tuple, &format, &arch) || !parse_source(tuple, &source) ||
        !session_enter(session))
        return NULL;
    if (session_return(session, gpuops_compile(session->connection, &source, (gpuops_format)format,
                                               arch, &image, &size)) &&
        (bytes = PyBytes_FromStringAndSize(image, (Py_ssize_t)size)))
        messages = text_new(gpuops_output(session->connection));
    return session_leave(session, bytes) ? Py_BuildValue("NN", bytes, messages) : NULL;
}

/* Modules */

PyObject *session_load_module(struct session *session, PyObject *args) {
    CLEANUP(free_source) gpuops_source source = {.size = sizeof source};
    PyObject *tuple, *messages = NULL;
    gpuops_module *module = NULL;
    if (!PyArg_ParseTuple(args, "O", &tuple) || !parse_source(tuple, &source) ||
        !session_enter(session))
        return NULL;
    if (session_return(session, gpuops_module_load(session->connection, &source, &module)))
        messages = text_new(gpuops_output(session->connection));
    if (!session_leave(session, messages))
        return NULL;
    return Py_BuildValue("NN", handle_new(session, (struct resource){.module = module}), messages);
}

/* (kernels, variables), where a variable is (name, dtype, shape). */
PyObject *handle_contents(struct handle *handle, PyObject *unused) {
    (void)unused;
    const gpuops_module_info *info = gpuops_module_contents(handle->resource->module);
    PyObject *kernels = PyTuple_New((Py_ssize_t)info->kernel_count);
    for (size_t i = 0; kernels && i < info->kernel_count; i++) {
        PyObject *name = text_new(info->kernels[i]);
        if (!name || PyTuple_SetItem(kernels, (Py_ssize_t)i, name))
            Py_CLEAR(kernels);
    }
    PyObject *variables = kernels ? PyTuple_New((Py_ssize_t)info->variable_count) : NULL;
    for (size_t i = 0; variables && i < info->variable_count; i++) {
        const gpuops_variable *variable = &info->variables[i];
        gpuops_view view = {.shape = variable->shape, .rank = variable->rank};
        PyObject *item = Py_BuildValue("NiN", text_new(variable->name), (int)variable->dtype,
                                       shape_tuple(&view));
        if (!item || PyTuple_SetItem(variables, (Py_ssize_t)i, item))
            Py_CLEAR(variables);
    }
    return Py_BuildValue("NN", kernels, variables);
}

PyObject *handle_kernel(struct handle *handle, PyObject *args) {
    const char *name;
    gpuops_program *program = NULL;
    if (!PyArg_ParseTuple(args, "s", &name) ||
        !SESSION_CALL(handle->session,
                      gpuops_module_kernel(handle->resource->module, name, &program)))
        return NULL;
    return handle_new(handle->session, (struct resource){.program = program});
}

static PyObject *copy_variables(struct handle *handle, PyObject *values, bool reads) {
    gpuops_module *module = handle->resource->module;
    CLEANUP(call_free) struct call *call = call_new();
    if (!call || !call_add_named(call, handle->session, values) ||
        !SESSION_CALL(handle->session, reads
                                           ? gpuops_module_get(module, call->values, call->count)
                                           : gpuops_module_set(module, call->values, call->count)))
        return NULL;
    Py_RETURN_NONE;
}

PyObject *handle_set(struct handle *handle, PyObject *values) {
    return copy_variables(handle, values, false);
}

PyObject *handle_get(struct handle *handle, PyObject *values) {
    return copy_variables(handle, values, true);
}

/* Sequences */

struct sequence {
    gpuops_launch launches[MAX_LAUNCHES];
    size_t count;
};

/* `tuple` is (kernel, parameters, named, (grid, block, shared_bytes)). */
static bool parse_launch(struct session *session, PyObject *tuple, struct call *call,
                         gpuops_launch *launch) {
    struct handle *kernel;
    PyObject *parameters, *named;
    uint32_t *grid = launch->grid, *block = launch->block;
    if (!PyArg_ParseTuple(tuple, "O!O!O!((III)(III)I)", handle_type, &kernel, &PyTuple_Type,
                          &parameters, &PyDict_Type, &named, &grid[0], &grid[1], &grid[2],
                          &block[0], &block[1], &block[2], &launch->shared_bytes))
        return false;
    for (Py_ssize_t i = 0; i < PyTuple_Size(parameters); i++)
        if (!call_add(call, session, NULL, PyTuple_GetItem(parameters, i), ROLE_INPUT))
            return false;
    if (!call_add_named(call, session, named))
        return false;
    launch->kernel = kernel->resource->program;
    launch->args = call->values;
    launch->arg_count = call->count;
    return true;
}

/* `args` is (launches, options). Adds a call to `call` for each launch but the first. */
static bool parse_sequence(struct session *session, PyObject *args, struct call *call,
                           struct sequence *sequence) {
    PyObject *launches, *options;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &launches, &options) ||
        !call_set_options(call, options))
        return false;
    /* The library refuses too high a count before it reads the launches. */
    sequence->count = (size_t)PyTuple_Size(launches);
    for (size_t i = 0; i < sequence->count && i < MAX_LAUNCHES; i++) {
        if (i && !(call = call->next = call_new()))
            return false;
        if (!parse_launch(session, PyTuple_GetItem(launches, (Py_ssize_t)i), call,
                          &sequence->launches[i]))
            return false;
    }
    return true;
}

PyObject *session_run_sequence(struct session *session, PyObject *args) {
    struct sequence sequence;
    CLEANUP(call_free) struct call *call = call_new();
    if (!call || !parse_sequence(session, args, call, &sequence) || !session_enter(session))
        return NULL;
    bool succeeded =
        session_return(session, gpuops_sequence_run(session->connection, sequence.launches,
                                                    sequence.count, &call->options));
    PyObject *output = succeeded ? text_new(gpuops_output(session->connection)) : NULL;
    session_leave(session, succeeded);
    return output;
}

PyObject *session_submit_sequence(struct session *session, PyObject *args) {
    struct call *call = call_new();
    if (!call)
        return NULL;
    struct sequence sequence;
    struct handle *job = (struct handle *)handle_new(session, (struct resource){.call = call});
    if (job && !(parse_sequence(session, args, call, &sequence) &&
                 SESSION_CALL(session, gpuops_sequence_submit(
                                           session->connection, sequence.launches, sequence.count,
                                           &call->options, &job->resource->job))))
        Py_CLEAR(job);
    return (PyObject *)job;
}
