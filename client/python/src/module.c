/* The module itself. */
#include "client/python/src/core.h"

struct hooks hooks;
PyTypeObject *session_type, *handle_type;

PyObject *text_new(const char *text) {
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

PyObject *raise_text(gpuops_status status, PyObject *message) {
    PyObject *error = PyObject_CallFunction(hooks.error, "iO", (int)status, message);
    if (error)
        PyErr_SetObject(hooks.error, error);
    Py_XDECREF(error);
    return NULL;
}

PyObject *raise_error(gpuops_status status, const char *message) {
    PyObject *text = text_new(message);
    if (text)
        raise_text(status, text);
    Py_XDECREF(text);
    return NULL;
}

static PyObject *set_hooks(PyObject *module, PyObject *args) {
    (void)module;
    if (!PyArg_ParseTuple(args, "OOOOO", &hooks.error, &hooks.ndarray, &hooks.numpy_dtype,
                          &hooks.convert, &hooks.gevent_waiters) ||
        !(hooks.gevent = PyUnicode_InternFromString("gevent.hub")) ||
        !(hooks.wait = PyUnicode_InternFromString("wait")))
        return NULL;
    hooks.modules = Py_NewRef(PyImport_GetModuleDict());
    Py_INCREF(args); /* for good */
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"set_hooks", set_hooks, METH_VARARGS, NULL},
                                  {"cuda_ordinal", module_cuda_ordinal, METH_VARARGS, NULL},
                                  {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "gpuops._core", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void);
PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (session_type = (PyTypeObject *)PyType_FromSpec(&session_spec)) &&
        (handle_type = (PyTypeObject *)PyType_FromSpec(&handle_spec)) &&
        !PyModule_AddType(module, session_type) && !PyModule_AddType(module, handle_type) &&
        !PyModule_AddStringConstant(module, "RELEASE", GPUOPS_RELEASE))
        return module;
    Py_XDECREF(module);
    return NULL;
}
