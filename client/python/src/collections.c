/* A session's methods for collections. */
#include "client/python/src/core.h"

#include "proto/util.h"

struct columns {
    size_t count;
    gpuops_column all[MAX_COLUMNS];
    int64_t shapes[MAX_COLUMNS][GPUOPS_MAX_RANK];
};

/* Each is (name, dtype, shape, is_text). */
static bool parse_columns(PyObject *tuple, struct columns *columns) {
    if ((columns->count = (size_t)PyTuple_Size(tuple)) > MAX_COLUMNS)
        return raise_error(GPUOPS_LIMIT, "a collection has at most 32 columns");
    for (size_t i = 0; i < columns->count; i++) {
        gpuops_column *column = &columns->all[i];
        PyObject *lengths;
        int is_text;
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, (Py_ssize_t)i), "siO!p", &column->name,
                              &column->dtype, &PyTuple_Type, &lengths, &is_text))
            return false;
        column->is_text = is_text;
        column->shape = columns->shapes[i];
        column->rank = (uint32_t)MIN(PyTuple_Size(lengths), GPUOPS_MAX_RANK);
        for (uint32_t axis = 0; axis < column->rank; axis++)
            if (!PyArg_Parse(PyTuple_GetItem(lengths, axis), "L", &columns->shapes[i][axis]))
                return false;
    }
    return true;
}

static PyObject *describe_collection(const gpuops_collection_info *info) {
    PyObject *columns = PyTuple_New((Py_ssize_t)info->column_count);
    for (size_t i = 0; columns && i < info->column_count; i++) {
        const gpuops_column *column = &info->columns[i];
        PyObject *item =
            Py_BuildValue("siNi", column->name, (int)column->dtype,
                          shape_tuple(&(gpuops_view){.shape = column->shape, .rank = column->rank}),
                          (int)column->is_text);
        if (!item || PyTuple_SetItem(columns, (Py_ssize_t)i, item))
            Py_CLEAR(columns);
    }
    return Py_BuildValue("NL", columns, (long long)info->length);
}

PyObject *session_open_collection(struct session *session, PyObject *args) {
    const char *name;
    PyObject *tuple;
    int temporary, sync;
    struct columns columns;
    if (!PyArg_ParseTuple(args, "sO!pp", &name, &PyTuple_Type, &tuple, &temporary, &sync) ||
        !parse_columns(tuple, &columns) || !session_enter(session))
        return NULL;
    gpuops_collection_options options = {sizeof options, .temporary = temporary, .no_sync = !sync};
    gpuops_collection_info info = {0};
    bool opened =
        session_return(session, gpuops_collection_open(session->connection, name, columns.all,
                                                       columns.count, &options, &info));
    /* A new tuple may start the garbage collector, and so Python code. */
    int was_collecting = PyGC_Disable();
    PyObject *description = opened ? describe_collection(&info) : NULL;
    if (was_collecting)
        PyGC_Enable();
    session_leave(session, true);
    return description;
}

PyObject *session_upsert(struct session *session, PyObject *args) {
    const char *name;
    PyObject *values;
    int sync;
    if (!PyArg_ParseTuple(args, "sO!p", &name, &PyDict_Type, &values, &sync))
        return NULL;
    CLEANUP(call_free) struct call *call = call_new();
    gpuops_collection_options options = {sizeof options, .no_sync = !sync};
    if (!call || !call_add_named(call, session, values) ||
        !SESSION_CALL(session, gpuops_collection_upsert(session->connection, name, call->values,
                                                        call->count, &options)))
        return NULL;
    Py_RETURN_NONE;
}

static bool add_keys(struct call *call, struct session *session, PyObject *keys) {
    return call && call_add(call, session, NULL, keys, ROLE_INPUT) &&
           (call->values[0].kind == GPUOPS_MEMORY ||
            raise_error(GPUOPS_INVALID, "keys must be a NumPy array"));
}

PyObject *session_delete_records(struct session *session, PyObject *args) {
    const char *name;
    PyObject *keys;
    int sync;
    if (!PyArg_ParseTuple(args, "sOp", &name, &keys, &sync))
        return NULL;
    CLEANUP(call_free) struct call *call = call_new();
    gpuops_collection_options options = {sizeof options, .no_sync = !sync};
    int64_t deleted = 0;
    if (!add_keys(call, session, keys) ||
        !SESSION_CALL(session,
                      gpuops_collection_delete(session->connection, name,
                                               &call->values[0].as.memory, &options, &deleted)))
        return NULL;
    return PyLong_FromLongLong(deleted);
}

static bool parse_names(PyObject *tuple, const char **names, size_t *count) {
    if ((*count = (size_t)PyTuple_Size(tuple)) > MAX_COLUMNS)
        return raise_error(GPUOPS_LIMIT, "a collection has at most 32 columns");
    for (size_t i = 0; i < *count; i++)
        if (!PyArg_Parse(PyTuple_GetItem(tuple, (Py_ssize_t)i), "s", &names[i]))
            return false;
    return true;
}

PyObject *session_get_records(struct session *session, PyObject *args) {
    const char *name, *columns[MAX_COLUMNS];
    PyObject *keys, *tuple;
    int missing_ok;
    size_t count;
    if (!PyArg_ParseTuple(args, "sOO!p", &name, &keys, &PyTuple_Type, &tuple, &missing_ok) ||
        !parse_names(tuple, columns, &count))
        return NULL;
    CLEANUP(call_free) struct call *call = call_new();
    gpuops_collection_options options = {sizeof options, .missing_ok = missing_ok};
    gpuops_array *arrays[MAX_COLUMNS] = {0};
    bool succeeded = add_keys(call, session, keys) &&
                     SESSION_CALL(session, gpuops_collection_get(session->connection, name,
                                                                 &call->values[0].as.memory,
                                                                 columns, count, &options, arrays));
    PyObject *handles = succeeded ? PyTuple_New((Py_ssize_t)count) : NULL;
    /* A signal handler may have raised although the call succeeded. */
    for (size_t i = 0; i < count && arrays[i]; i++) {
        PyObject *handle = handle_new(session, (struct resource){.array = arrays[i]});
        if (!handles)
            Py_XDECREF(handle);
        else if (!handle || PyTuple_SetItem(handles, (Py_ssize_t)i, handle))
            Py_CLEAR(handles);
    }
    return handles;
}

PyObject *session_search_records(struct session *session, PyObject *args) {
    gpuops_search_options options = {.size = sizeof options};
    const char *name, *column, *bias, *selected[MAX_COLUMNS] = {0};
    PyObject *queries, *where_args, *select, *job;
    unsigned k, prefix;
    size_t count;
    if (!PyArg_ParseTuple(args, "ssOIIzO!zIO!O", &name, &column, &queries, &k, &options.metric,
                          &options.where, &PyDict_Type, &where_args, &bias, &prefix, &PyTuple_Type,
                          &select, &job) ||
        !parse_names(select, selected, &count))
        return NULL;
    CLEANUP(call_free) struct call *call = call_new();
    if (!call || !call_add(call, session, NULL, queries, ROLE_INPUT) ||
        !call_add_named(call, session, where_args) ||
        !call_add_results(call, session, Py_None, 1 + count) || !call_set_options(call, job))
        return NULL;
    gpuops_value *results = &call->values[call->first_result], boost = gpuops_named(NULL, bias);
    for (size_t i = 0; i < count; i++)
        results[1 + i].name = selected[i];
    options.where_args = &call->values[1];
    options.where_arg_count = call->first_result - 1;
    options.bias = bias ? &boost : NULL;
    options.columns = prefix;
    options.job = &call->options;
    if (!session_enter(session))
        return NULL;
    return call_conclude(call, session,
                         gpuops_collection_search(session->connection, name, column, call->values,
                                                  k, results, 1 + count, &options));
}
