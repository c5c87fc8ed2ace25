/* Python objects to a job's values, and its results back. */
#include "client/python/src/core.h"

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "a buffer's shape is passed as it lies");

/* Freed calls are kept for reuse, as malloc is slow at this size. The GIL guards them. */
enum {
    MAX_SPARE_CALLS = 64
};
static struct call *spare_calls[MAX_SPARE_CALLS];
static size_t spare_count;

struct call *call_new(void) {
    struct call *call = spare_count ? spare_calls[--spare_count] : malloc(sizeof *call);
    if (!call) {
        PyErr_NoMemory();
        return NULL;
    }
    call->count = call->buffer_count = call->first_result = call->made_count = 0;
    call->kept = NULL;
    call->next = NULL;
    call->options = (gpuops_job_options){.size = sizeof call->options};
    return call;
}

static void release_values(struct call *call) {
    while (call->buffer_count)
        PyBuffer_Release(&call->buffers[--call->buffer_count]);
    while (call->made_count)
        Py_XDECREF(call->made[--call->made_count]);
    Py_CLEAR(call->kept);
}

void call_free(struct call **first) {
    for (struct call *call; (call = *first);) {
        *first = call->next;
        release_values(call);
        if (spare_count < MAX_SPARE_CALLS)
            spare_calls[spare_count++] = call;
        else
            free(call);
    }
}

/* 0 for a format that is not native, aligned and one of ours. */
static gpuops_dtype format_dtype(const char *format) {
    static const char codes[] = "?bhilBHILe-fd";
    int code = format[0] == 'q' ? 'l' : format[0] == 'Q' ? 'L' : format[0];
    const char *found = code && !format[1] ? strchr(codes, code) : NULL;
    return found ? (gpuops_dtype)(GPUOPS_BOOL + (found - codes)) : 0;
}

/* False, perhaps with an exception, for an array that must be converted first. */
static bool set_memory(struct call *call, gpuops_value *value, PyObject *array, gpuops_dtype dtype,
                       enum role role) {
    Py_buffer *buffer = &call->buffers[call->buffer_count];
    if (PyObject_GetBuffer(array, buffer, role == ROLE_OUTPUT ? PyBUF_RECORDS : PyBUF_RECORDS_RO))
        return false;
    if (!dtype)
        dtype = format_dtype(buffer->format);
    if (!dtype || !PyBuffer_IsContiguous(buffer, 'C')) {
        PyBuffer_Release(buffer);
        return false;
    }
    call->buffer_count++;
    value->kind = GPUOPS_MEMORY;
    value->access = buffer->readonly ? GPUOPS_IN : GPUOPS_INOUT;
    value->as.memory =
        (gpuops_view){buffer->buf, (int64_t *)buffer->shape, (uint32_t)buffer->ndim, dtype};
    return true;
}

static bool set_integer(gpuops_value *value, PyObject *object) {
    int overflow;
    value->kind = GPUOPS_INT;
    value->as.integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (!overflow)
        return true;
    value->kind = GPUOPS_UINT;
    value->as.natural = PyLong_AsUnsignedLongLong(object);
    if (!PyErr_Occurred())
        return true;
    PyErr_Clear();
    return raise_error(GPUOPS_INVALID, "an integer does not fit in 64 bits: pass it as a float");
}

static bool keep(struct call *call, PyObject *object) {
    return (call->kept || (call->kept = PyList_New(0))) && !PyList_Append(call->kept, object);
}

static bool check_daemon(const struct session *session, const struct session *origin,
                         const char *name) {
    if (origin == session ||
        (origin->daemon && session->daemon && !strcmp(origin->daemon, session->daemon)))
        return true;
    PyObject *message = PyUnicode_FromFormat(
        "the name '%s' belongs to the daemon at %s, not to that at %s: pass its .numpy()", name,
        gpuops_socket_path(origin->connection), gpuops_socket_path(session->connection));
    if (message)
        raise_text(GPUOPS_INVALID, message);
    Py_XDECREF(message);
    return false;
}

/* `lowered` is what the package made of an object: (array, handle, name or bytes; dtype; access),
 * and for a name its session. */
static bool set_lowered(struct call *call, struct session *session, gpuops_value *value,
                        PyObject *lowered, enum role role) {
    PyObject *object;
    struct session *origin = session;
    int dtype, access;
    if (!keep(call, lowered) ||
        !PyArg_ParseTuple(lowered, "Oii|O!", &object, &dtype, &access, session_type, &origin))
        return false;
    if (Py_IS_TYPE(object, handle_type)) {
        value->kind = GPUOPS_ARRAY;
        return (value->as.array = handle_array(session, object));
    }
    if (PyUnicode_Check(object)) {
        value->kind = GPUOPS_NAMED;
        return PyArg_Parse(object, "s", &value->as.named) &&
               check_daemon(session, origin, value->as.named);
    }
    if (PyBytes_Check(object)) {
        value->kind = GPUOPS_BYTES;
        value->as.bytes.data = PyBytes_AsString(object);
        value->as.bytes.size = (size_t)PyBytes_Size(object);
        value->as.bytes.dtype = (gpuops_dtype)dtype;
        return true;
    }
    if (!set_memory(call, value, object, (gpuops_dtype)dtype, role))
        return !PyErr_Occurred() && raise_error(GPUOPS_INVALID, "an array is not in C order");
    value->access = (gpuops_access)access;
    return true;
}

bool call_add(struct call *call, struct session *session, PyObject *name, PyObject *object,
              enum role role) {
    if (role == ROLE_INPUT && call->count == MAX_ARGUMENTS)
        return raise_error(GPUOPS_LIMIT, "a job has at most 64 arguments");
    gpuops_value *value = &call->values[call->count++];
    *value = (gpuops_value){0};
    if (name) {
        Py_ssize_t length;
        if (!(value->name = PyUnicode_AsUTF8AndSize(name, &length)))
            return false;
        if (strlen(value->name) != (size_t)length)
            return raise_error(GPUOPS_INVALID, "a name has a null character in it");
    }
    if (Py_IS_TYPE(object, (PyTypeObject *)hooks.ndarray)) {
        if (set_memory(call, value, object, 0, role))
            return true;
        PyErr_Clear();
    } else if (PyBool_Check(object)) {
        value->kind = GPUOPS_TRUTH;
        value->as.truth = object == Py_True;
        return true;
    } else if (PyLong_Check(object)) {
        return set_integer(value, object);
    } else if (PyFloat_CheckExact(object)) { /* numpy.float64 is a subclass, and is not weak */
        value->kind = GPUOPS_FLOAT;
        value->as.real = PyFloat_AsDouble(object);
        return true;
    }
    PyObject *lowered = PyObject_CallFunctionObjArgs(hooks.convert, object, NULL);
    bool set = lowered && set_lowered(call, session, value, lowered, role);
    Py_XDECREF(lowered);
    return set;
}

bool call_add_array(struct call *call, struct session *session, PyObject *object) {
    if (!PyUnicode_Check(object))
        return call_add(call, session, NULL, object, ROLE_INPUT);
    gpuops_value *value = &call->values[call->count++];
    *value = (gpuops_value){.kind = GPUOPS_NAMED};
    return PyArg_Parse(object, "s", &value->as.named);
}

bool call_add_named(struct call *call, struct session *session, PyObject *dict) {
    PyObject *name, *object;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &name, &object);)
        if (!call_add(call, session, name, object, ROLE_INPUT))
            return false;
    return true;
}

bool call_add_results(struct call *call, struct session *session, PyObject *places, size_t count) {
    call->first_result = call->count;
    if (places != Py_None)
        count = (size_t)PyTuple_Size(places);
    if (count > MAX_RESULTS)
        return raise_error(GPUOPS_LIMIT, "a job has at most 16 results");
    for (size_t i = 0; i < count; i++) {
        PyObject *place = places == Py_None ? Py_None : PyTuple_GetItem(places, (Py_ssize_t)i);
        if (place == Py_None || place == Py_Ellipsis)
            call->values[call->count++] =
                (gpuops_value){.kind = place == Py_None ? GPUOPS_NEW_HOST : GPUOPS_NEW_DEVICE};
        else if (!call_add(call, session, NULL, place, ROLE_OUTPUT))
            return false;
        call->made[call->made_count++] = NULL;
        call->asked[i] = call->values[call->count - 1].kind;
    }
    return true;
}

bool call_set_options(struct call *call, PyObject *options) {
    gpuops_job_options *to = &call->options;
    return options == Py_None ||
           PyArg_ParseTuple(options, "II|(III)(III)I", &to->priority, &to->deadline_ms,
                            &to->grid[0], &to->grid[1], &to->grid[2], &to->block[0], &to->block[1],
                            &to->block[2], &to->shared_bytes);
}

PyObject *shape_tuple(const gpuops_view *view) {
    PyObject *shape = PyTuple_New(view->rank);
    for (uint32_t axis = 0; shape && axis < view->rank; axis++) {
        PyObject *length = PyLong_FromLongLong(view->shape[axis]);
        if (!length || PyTuple_SetItem(shape, axis, length))
            Py_CLEAR(shape);
    }
    return shape;
}

PyObject *ndarray_new(PyObject *object, const gpuops_view *view) {
    struct handle *handle = (struct handle *)object;
    handle->data = view->data;
    handle->size = (Py_ssize_t)dtype_size(view->dtype);
    for (uint32_t axis = 0; axis < view->rank; axis++)
        handle->size *= view->shape[axis];
    PyObject **dtype = &hooks.dtypes[view->dtype], *shape = NULL, *ndarray = NULL;
    if (!*dtype) {
        /* On failure, this must not erase what an interrupting call has found. */
        PyObject *found = PyObject_CallFunction(hooks.numpy_dtype, "i", (int)view->dtype);
        if (!found)
            return NULL;
        *dtype = found;
    }
    if ((shape = shape_tuple(view)))
        ndarray = PyObject_CallFunctionObjArgs(hooks.ndarray, shape, *dtype, handle, NULL);
    Py_XDECREF(shape);
    return ndarray;
}

void call_adopt_results(struct call *call, struct session *session) {
    for (size_t i = 0; i < call->made_count; i++) {
        gpuops_value *value = &call->values[call->first_result + i];
        if (value->kind == call->asked[i])
            continue;
        if (call->asked[i] == GPUOPS_NEW_HOST)
            (void)gpuops_array_view(value->as.array, &call->views[i]);
        call->made[i] = handle_new(session, (struct resource){.array = value->as.array});
        value->kind = call->asked[i];
    }
}

static PyObject *result_new(gpuops_kind asked, PyObject *made, const gpuops_view *view) {
    if (asked != GPUOPS_NEW_HOST && asked != GPUOPS_NEW_DEVICE)
        return Py_NewRef(Py_None);
    if (!made)
        return PyErr_NoMemory();
    return asked == GPUOPS_NEW_HOST ? ndarray_new(made, view) : Py_NewRef(made);
}

PyObject *call_results(const struct call *call) {
    PyObject *results = PyErr_Occurred() ? NULL : PyTuple_New((Py_ssize_t)call->made_count);
    for (size_t i = 0; results && i < call->made_count; i++) {
        PyObject *result = result_new(call->asked[i], call->made[i], &call->views[i]);
        if (!result || PyTuple_SetItem(results, (Py_ssize_t)i, result))
            Py_CLEAR(results);
    }
    return results;
}

PyObject *call_conclude(struct call *call, struct session *session, gpuops_status status) {
    bool succeeded = session_return(session, status);
    call_adopt_results(call, session);
    return session_leave(session, succeeded) ? call_results(call) : NULL;
}
