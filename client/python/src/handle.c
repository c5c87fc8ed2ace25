/* An array, a program, a module or a job. The package calls only the methods that fit each. */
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
    Py_XDECREF(handle->text);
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

/* (dtype, shape, generation) */
static PyObject *handle_describe(struct handle *handle, PyObject *unused) {
    (void)unused;
    gpuops_array *array = handle->resource->array;
    gpuops_view view = {0};
    if (!SESSION_CALL(handle->session, gpuops_array_view(array, &view)))
        return NULL;
    /* Only a named array's type can change, and the package never shares a handle of one. */
    return Py_BuildValue("iNK", (int)view.dtype, shape_tuple(&view),
                         (unsigned long long)gpuops_array_generation(array));
}

static PyObject *handle_kind(struct handle *handle, PyObject *unused) {
    (void)unused;
    return PyLong_FromLong(gpuops_array_kind(handle->resource->array));
}

static PyObject *handle_is_shared(struct handle *handle, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(handle->shared);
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

/* Gives the results, or a kernel's output if there are none. */
static PyObject *handle_run(struct handle *handle, PyObject *const *args, Py_ssize_t count) {
    struct session *session = handle->session;
    CLEANUP(call_free) struct call *call = call_new();
    if (!call || !fill_call(handle, call, args, count) || !session_enter(session))
        return NULL;
    bool succeeded = session_return(
        session, gpuops_run(handle->resource->program, call->values, call->first_result,
                            call->values + call->first_result, call->made_count, &call->options));
    call_adopt_results(call, session);
    PyObject *output =
        succeeded && !call->made_count ? text_new(gpuops_output(session->connection)) : NULL;
    return session_leave(session, succeeded) && call->made_count ? call_results(call) : output;
}

static PyObject *handle_submit(struct handle *handle, PyObject *const *args, Py_ssize_t count) {
    struct call *call = call_new();
    if (!call)
        return NULL;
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

/* `copies` is a list of (array, stand-in), each a plain ndarray, so that no Python code runs. */
static bool copy_back(PyObject *copies) {
    for (Py_ssize_t i = 0; i < PyList_Size(copies); i++) {
        PyObject *array, *copy;
        if (!PyArg_ParseTuple(PyList_GetItem(copies, i), "OO", &array, &copy) ||
            PyObject_SetItem(array, Py_Ellipsis, copy))
            return false;
    }
    return true;
}

/* The library reports an ended job as often as it is asked, so after an exception the next poll
 * takes this step again. Holding the connection keeps other threads from taking it too. */
static void record_end(struct handle *job, gpuops_status status, PyObject *copies) {
    gpuops_connection *connection = job->session->connection;
    call_adopt_results(job->resource->call, job->session);
    if (PyErr_Occurred() || status == GPUOPS_TIMEOUT || (status == GPUOPS_OK && !copy_back(copies)))
        return;
    job->status = status;
    job->text = text_new(status == GPUOPS_OK ? gpuops_output(connection)
                                             : gpuops_error_message(connection));
}

/* Whether the job has ended. The job's own error is left for `outcome` to raise. */
static PyObject *handle_poll(struct handle *job, PyObject *args) {
    struct session *session = job->session;
    int timeout_ms;
    PyObject *copies;
    if (!PyArg_ParseTuple(args, "iO!", &timeout_ms, &PyList_Type, &copies))
        return NULL;
    if (!job->text && session->closed && !session->busy) {
        job->status = GPUOPS_INVALID;
        job->text = text_new(CLOSED_MESSAGE);
    } else if (!job->text && session_enter_within(session, &timeout_ms)) {
        /* Another thread may have seen it end while this one waited for its turn. */
        gpuops_status status =
            job->text ? GPUOPS_TIMEOUT : gpuops_job_wait(job->resource->job, timeout_ms);
        session_return(session, GPUOPS_OK);
        record_end(job, status, copies);
        session_leave(session, true);
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(job->text != NULL);
}

/* What `run` would have given. It changes nothing, so it can be interrupted and repeated. */
static PyObject *handle_outcome(struct handle *job, PyObject *unused) {
    (void)unused;
    if (job->status != GPUOPS_OK)
        return raise_text(job->status, job->text);
    return job->resource->call->made_count ? call_results(job->resource->call)
                                           : Py_XNewRef(job->text);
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
    METHOD(describe, METH_NOARGS),
    METHOD(read, METH_VARARGS),
    METHOD(write, METH_VARARGS),
    METHOD(run, METH_FASTCALL),
    METHOD(submit, METH_FASTCALL),
    METHOD(result_count, METH_NOARGS),
    METHOD(parameter, METH_O),
    METHOD(poll, METH_VARARGS),
    METHOD(outcome, METH_NOARGS),
    METHOD(is_shared, METH_NOARGS),
    METHOD(cancel, METH_NOARGS),
    METHOD(kind, METH_NOARGS),
    METHOD(contents, METH_NOARGS),
    METHOD(kernel, METH_VARARGS),
    METHOD(set, METH_O),
    METHOD(get, METH_O),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, handle_dealloc}, {Py_tp_methods, methods}, {Py_bf_getbuffer, get_buffer}, {0}};
PyType_Spec handle_spec = {"gpuops._core.Handle", sizeof(struct handle), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
