/* An array, a program or a job. The package calls only the methods that fit each. */
#include "client/python/src/core.h"

#include "proto/util.h"

PyObject *handle_new(struct session *session, struct resource resource) {
    struct resource *kept = malloc(sizeof *kept);
    if (!kept)
        return PyErr_NoMemory(); /* it goes with the connection */
    *kept = resource;
    struct handle *handle = (struct handle *)PyType_GenericAlloc(handle_type, 0);
    if (!handle) {
        session_discard(session, kept);
        return NULL;
    }
    Py_INCREF((PyObject *)session);
    handle->session = session;
    handle->resource = kept;
    return (PyObject *)handle;
}

static void handle_dealloc(struct handle *handle) {
    session_discard(handle->session, handle->resource);
    Py_DECREF(handle->session);
    PyObject_Free(handle);
    Py_DECREF(handle_type);
}

gpuops_array *handle_array(struct session *session, PyObject *object) {
    struct handle *handle = (struct handle *)object;
    if (handle->session == session)
        return handle->resource->array;
    raise_error(GPUOPS_INVALID, "a device array belongs to another connection");
    return NULL;
}

/* Arrays */

static int get_buffer(struct handle *handle, Py_buffer *buffer, int flags) {
    return PyBuffer_FillInfo(buffer, (PyObject *)handle, handle->data, handle->size, 0, flags);
}

static PyObject *handle_describe(struct handle *handle, PyObject *unused) {
    (void)unused;
    struct session *session = handle->session;
    gpuops_view view = {0};
    if (!session_enter(session))
        return NULL;
    PyObject *type = NULL;
    if (session_return(session, gpuops_array_view(handle->resource->array, &view)))
        type = Py_BuildValue("iN", (int)view.dtype, shape_tuple(&view));
    session_leave(session, true);
    return type;
}

static PyObject *transfer(struct handle *handle, PyObject *args, bool write) {
    gpuops_array *array = handle->resource->array;
    unsigned long long offset;
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, write ? "Ky*" : "Kw*", &offset, &buffer))
        return NULL;
    size_t size = (size_t)buffer.len;
    bool done =
        SESSION_CALL(handle->session, write ? gpuops_array_write(array, offset, buffer.buf, size)
                                            : gpuops_array_read(array, offset, buffer.buf, size));
    PyBuffer_Release(&buffer);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *handle_read(struct handle *handle, PyObject *args) {
    return transfer(handle, args, false);
}

static PyObject *handle_write(struct handle *handle, PyObject *args) {
    return transfer(handle, args, true);
}

/* Programs */

/* `args` is (parameters: tuple, named: dict, places, options). */
static bool fill_call(struct handle *handle, struct call *call, PyObject *const *args,
                      Py_ssize_t count) {
    if (count != 4 || !PyTuple_Check(args[0]) || !PyDict_Check(args[1]))
        return PyErr_BadArgument();
    for (Py_ssize_t i = 0; i < PyTuple_Size(args[0]); i++)
        if (!call_add(call, handle->session, NULL, PyTuple_GetItem(args[0], i), ROLE_INPUT))
            return false;
    return call_add_named(call, handle->session, args[1]) &&
           call_add_results(call, handle->session, args[2],
                            gpuops_program_result_count(handle->resource->program)) &&
           call_set_options(call, args[3]);
}

/* Ends a call that waited for a job. Gives the results, or a kernel's output if there are none. */
static PyObject *finish(struct session *session, struct call *call, gpuops_status status) {
    bool succeeded = session_return(session, status);
    if (call->count == call->first_result) {
        PyObject *output = succeeded ? text_new(gpuops_output(session->connection)) : NULL;
        session_leave(session, true);
        return output;
    }
    PyObject *results = call_take_results(call, session);
    session_leave(session, true);
    return results;
}

static PyObject *handle_run(struct handle *handle, PyObject *const *args, Py_ssize_t count) {
    CLEANUP(call_clear) struct call call;
    call_init(&call);
    if (!fill_call(handle, &call, args, count) || !session_enter(handle->session))
        return NULL;
    return finish(handle->session, &call,
                  gpuops_run(handle->resource->program, call.values, call.first_result,
                             call.values + call.first_result, call.count - call.first_result,
                             &call.options));
}

static PyObject *handle_submit(struct handle *handle, PyObject *const *args, Py_ssize_t count) {
    struct call *call = malloc(sizeof *call);
    if (!call)
        return PyErr_NoMemory();
    call_init(call);
    struct handle *job =
        (struct handle *)handle_new(handle->session, (struct resource){.call = call});
    if (job && !(fill_call(handle, call, args, count) &&
                 SESSION_CALL(handle->session,
                              gpuops_submit(handle->resource->program, call->values,
                                            call->first_result, call->values + call->first_result,
                                            call->count - call->first_result, &call->options,
                                            &job->resource->job))))
        Py_CLEAR(job);
    return (PyObject *)job;
}

static PyObject *handle_result_count(struct handle *handle, PyObject *unused) {
    (void)unused;
    return PyLong_FromSize_t(gpuops_program_result_count(handle->resource->program));
}

static PyObject *handle_parameter(struct handle *handle, PyObject *index) {
    size_t number = PyLong_AsSize_t(index);
    if (PyErr_Occurred())
        return NULL;
    return PyLong_FromLong(gpuops_kernel_parameter(handle->resource->program, number));
}

/* Jobs */

/* None if the time ran out. */
static PyObject *handle_wait(struct handle *handle, PyObject *timeout) {
    struct session *session = handle->session;
    int timeout_ms;
    if (!PyArg_Parse(timeout, "i", &timeout_ms) || !session_enter(session))
        return NULL;
    gpuops_status status = gpuops_job_wait(handle->resource->job, timeout_ms);
    if (status != GPUOPS_TIMEOUT)
        return finish(session, handle->resource->call, status);
    return session_leave(session, session_return(session, GPUOPS_OK)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *handle_cancel(struct handle *handle, PyObject *unused) {
    (void)unused;
    return SESSION_CALL(handle->session, gpuops_job_cancel(handle->resource->job))
               ? Py_NewRef(Py_None)
               : NULL;
}

#define METHOD(name, flags) \
    { #name, (PyCFunction)(void (*)(void))handle_##name, flags, NULL }
static PyMethodDef methods[] = {
    METHOD(describe, METH_NOARGS), METHOD(read, METH_VARARGS),
    METHOD(write, METH_VARARGS),   METHOD(run, METH_FASTCALL),
    METHOD(submit, METH_FASTCALL), METHOD(result_count, METH_NOARGS),
    METHOD(parameter, METH_O),     METHOD(wait, METH_O),
    METHOD(cancel, METH_NOARGS),   {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, handle_dealloc}, {Py_tp_methods, methods}, {Py_bf_getbuffer, get_buffer}, {0}};
PyType_Spec handle_spec = {"gpuops._core.Handle", sizeof(struct handle), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
