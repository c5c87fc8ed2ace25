/* A session's methods that each make one call of the library. */
#include "client/python/src/core.h"

#include "proto/util.h"

PyObject *session_query(struct session *session, PyObject *args) {
    const char *topic, *json = NULL;
    if (!PyArg_ParseTuple(args, "s", &topic) || !session_enter(session))
        return NULL;
    bool answered = session_return(session, gpuops_query(session->connection, topic, &json));
    PyObject *text = answered ? text_new(json) : NULL;
    session_leave(session, true);
    return text;
}

PyObject *session_prepare(struct session *session, PyObject *args) {
    const char *expression;
    gpuops_program *program = NULL;
    if (!PyArg_ParseTuple(args, "s", &expression) ||
        !SESSION_CALL(session, gpuops_prepare(session->connection, expression, &program)))
        return NULL;
    return handle_new(session, (struct resource){.program = program});
}

/* Arrays */

/* The library refuses too high a rank before it reads the shape. */
static bool parse_shape(PyObject *lengths, uint32_t *rank, int64_t shape[GPUOPS_MAX_RANK]) {
    *rank = (uint32_t)PyTuple_Size(lengths);
    for (uint32_t axis = 0; axis < *rank && axis < GPUOPS_MAX_RANK; axis++)
        if (!PyArg_Parse(PyTuple_GetItem(lengths, axis), "L", &shape[axis]))
            return false;
    return true;
}

/* An ndarray for a shared array, and a handle for any other. */
static PyObject *own_array(struct session *session, gpuops_array *array, bool shared) {
    PyObject *handle = handle_new(session, (struct resource){.array = array});
    if (!handle || !shared)
        return handle;
    gpuops_view view;
    ((struct handle *)handle)->shared = true;
    PyObject *ndarray =
        SESSION_CALL(session, gpuops_array_view(array, &view)) ? ndarray_new(handle, &view) : NULL;
    Py_DECREF(handle);
    return ndarray;
}

PyObject *session_new_array(struct session *session, PyObject *args) {
    int place, dtype;
    PyObject *lengths;
    uint32_t rank;
    int64_t shape[GPUOPS_MAX_RANK];
    gpuops_array *array = NULL;
    if (!PyArg_ParseTuple(args, "iiO!", &place, &dtype, &PyTuple_Type, &lengths) ||
        !parse_shape(lengths, &rank, shape) ||
        !SESSION_CALL(session, gpuops_array_new(session->connection, (gpuops_place)place,
                                                (gpuops_dtype)dtype, rank, shape, &array)))
        return NULL;
    return own_array(session, array, place == GPUOPS_SHARED);
}

PyObject *session_open_shared(struct session *session, PyObject *args) {
    const char *name;
    int dtype;
    PyObject *lengths;
    uint32_t rank;
    int64_t shape[GPUOPS_MAX_RANK];
    gpuops_array *array = NULL;
    if (!PyArg_ParseTuple(args, "siO!", &name, &dtype, &PyTuple_Type, &lengths) ||
        !parse_shape(lengths, &rank, shape) ||
        !SESSION_CALL(session, gpuops_shared_open(session->connection, name, (gpuops_dtype)dtype,
                                                  rank, shape, &array)))
        return NULL;
    return own_array(session, array, true);
}

PyObject *session_open(struct session *session, PyObject *args) {
    const char *name;
    gpuops_array *array = NULL;
    if (!PyArg_ParseTuple(args, "s", &name) ||
        !SESSION_CALL(session, gpuops_array_open(session->connection, name, &array)))
        return NULL;
    return handle_new(session, (struct resource){.array = array});
}

PyObject *session_snapshot(struct session *session, PyObject *args) {
    const char *name;
    gpuops_array *array = NULL;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    bool succeeded = SESSION_CALL(session, gpuops_snapshot(session->connection, &name, 1, &array));
    /* A signal handler may have raised although the call succeeded. */
    PyObject *handle = array ? handle_new(session, (struct resource){.array = array}) : NULL;
    if (!succeeded)
        Py_CLEAR(handle);
    return handle;
}

PyObject *session_store(struct session *session, PyObject *args) {
    PyObject *values, *rows, *expected;
    int mode, take, temporary;
    const char *given_kinds;
    Py_ssize_t kind_count;
    if (!PyArg_ParseTuple(args, "O!iOpOz#p", &PyDict_Type, &values, &mode, &rows, &take, &expected,
                          &given_kinds, &kind_count, &temporary))
        return NULL;
    CLEANUP(call_free) struct call *call = call_new();
    if (!call || !call_add_named(call, session, values))
        return NULL;
    size_t count = call->count;
    if (rows != Py_None && !call_add(call, session, NULL, rows, ROLE_INPUT))
        return NULL;
    uint64_t generations[MAX_ARGUMENTS];
    for (size_t i = 0; expected != Py_None && i < count; i++) {
        PyObject *generation = PyTuple_GetItem(expected, (Py_ssize_t)i);
        if (!generation || !PyArg_Parse(generation, "K", &generations[i]))
            return NULL;
    }
    gpuops_name_kind kinds[MAX_ARGUMENTS] = {0};
    for (size_t i = 0; given_kinds && i < MIN(count, (size_t)kind_count); i++)
        kinds[i] = (gpuops_name_kind)given_kinds[i];
    gpuops_store_options options = {.size = sizeof options,
                                    .kinds = given_kinds ? kinds : NULL,
                                    .mode = (gpuops_store_mode)mode,
                                    .rows = rows == Py_None ? NULL : &call->values[count],
                                    .take = take,
                                    .if_generations = expected == Py_None ? NULL : generations,
                                    .temporary = temporary};
    int64_t first_row = 0;
    if (!SESSION_CALL(session,
                      gpuops_store(session->connection, call->values, count, &options, &first_row)))
        return NULL;
    return PyLong_FromLongLong(first_row);
}

PyObject *session_share(struct session *session, PyObject *args) {
    const char *name, *audience;
    if (!PyArg_ParseTuple(args, "ss", &name, &audience) ||
        !SESSION_CALL(session, gpuops_share(session->connection, name, audience)))
        return NULL;
    Py_RETURN_NONE;
}

PyObject *session_remove(struct session *session, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name) ||
        !SESSION_CALL(session, gpuops_remove(session->connection, name)))
        return NULL;
    Py_RETURN_NONE;
}

PyObject *session_sync(struct session *session, PyObject *unused) {
    (void)unused;
    if (!SESSION_CALL(session, gpuops_sync(session->connection)))
        return NULL;
    Py_RETURN_NONE;
}

/* The package has checked the numbers. */
PyObject *session_search(struct session *session, PyObject *const *args, Py_ssize_t count) {
    if (count != 12 || !PyDict_Check(args[9])) {
        PyErr_BadArgument();
        return NULL;
    }
    PyObject *rows = args[0], *queries = args[1], *where = args[4], *const *for_each_row = &args[5];
    PyObject *where_args = args[9], *places = args[10], *job = args[11];
    uint32_t k = (uint32_t)PyLong_AsSize_t(args[2]);
    gpuops_search_options options = {.size = sizeof options,
                                     .metric = (gpuops_metric)PyLong_AsSize_t(args[3]),
                                     .columns = PyLong_AsSize_t(args[8])};
    if (PyErr_Occurred() || (where != Py_None && !PyArg_Parse(where, "s", &options.where)))
        return NULL;
    CLEANUP(call_free) struct call *call = call_new();
    if (!call || !call_add_array(call, session, rows) ||
        !call_add(call, session, NULL, queries, ROLE_INPUT))
        return NULL;
    for (size_t i = 0; i < 3; i++)
        if (for_each_row[i] != Py_None && !call_add_array(call, session, for_each_row[i]))
            return NULL;
    if (!call_add_named(call, session, where_args) || !call_add_results(call, session, places, 2) ||
        !call_set_options(call, job))
        return NULL;
    if (call->count - call->first_result != 2)
        return raise_error(GPUOPS_INVALID, "a search has two results: scores and rows");
    const gpuops_value *next = &call->values[2];
    options.mask = for_each_row[0] != Py_None ? next++ : NULL;
    options.bias = for_each_row[1] != Py_None ? next++ : NULL;
    options.ids = for_each_row[2] != Py_None ? next++ : NULL;
    options.where_args = next;
    options.where_arg_count = (size_t)(&call->values[call->first_result] - next);
    options.job = &call->options;
    if (!session_enter(session))
        return NULL;
    return call_conclude(call, session,
                         gpuops_search(session->connection, &call->values[0], &call->values[1], k,
                                       &call->values[call->first_result], &options));
}
