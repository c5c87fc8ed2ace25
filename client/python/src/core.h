/* gpuops._core: libgpuops for the Python package, which adds the names and the defaults. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "proto/dtype.h"
#include "proto/limits.h"

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

/* What the package gives the module when it is imported. */
struct hooks {
    PyObject *error, *ndarray, *numpy_dtype, *convert, *gevent_waiters;
    PyObject *modules, *gevent;  /* sys.modules, and that key of it */
    PyObject *wait;              /* the name of the waiters' method */
    PyObject *dtypes[DTYPE_END]; /* numpy_dtype's answers so far */
};
extern struct hooks hooks;
extern PyTypeObject *session_type, *handle_type;
extern PyType_Spec session_spec, handle_spec;

/* The values of one job, and the Python objects whose memory they borrow. */
struct call {
    size_t count, buffer_count, made_count;
    size_t first_result;
    gpuops_kind asked[MAX_RESULTS]; /* each result's kind, before the job changed it */
    PyObject *made[MAX_RESULTS];    /* the handles of the new results, once the job has ended */
    PyObject *kept;                 /* a list, or null */
    struct call *next;              /* that of a sequence's next launch, or null */
    gpuops_job_options options;
    gpuops_view views[MAX_RESULTS]; /* of the new results in host memory */
    gpuops_value values[MAX_ARGUMENTS + MAX_RESULTS];
    Py_buffer buffers[MAX_ARGUMENTS + MAX_RESULTS];
};

/* One of these pointers is set, or `job` and `call`. */
struct resource {
    struct resource *next;
    gpuops_array *array;
    gpuops_program *program;
    gpuops_module *module;
    gpuops_job *job;
    struct call *call;
};

/* A connection. All but `connection` itself is guarded by the GIL.
 *
 * Any Python code may be interrupted by a signal handler or a finalizer that uses the connection.
 * So none runs between session_enter and session_leave, except signal handlers in a long wait. */
struct session {
    PyObject base;
    gpuops_connection *connection;
    char *daemon; /* the socket's real path */
    bool closed;
    bool must_hang_up; /* closed while the connection was busy */
    bool busy;         /* a thread is using the connection */
    unsigned long user;
    PyThreadState *thread;
    bool runs_handlers;    /* during its waits; freeing and closing do not */
    uint32_t timeout_ms;   /* of each blocking call, or 0 */
    uint64_t deadline;     /* of a call that had to wait for its turn, or 0 */
    uint64_t handlers_due; /* when this call starts to run signal handlers; 0 until it is asked */
    gpuops_status status;  /* with `failure`, what session_leave raises */
    PyObject *failure;
    size_t waiters;
    sem_t turn;
    unsigned forks;
    PyObject *own_waiters; /* see _waiting.py: an event loop's, through which every call waits */
    PyObject *gevent_waiters;
    PyObject *waiting_in; /* the one of those that this call waits through, or null */
    gpuops_job *deferred;
    struct resource *garbage; /* dropped while the connection was busy */
};

struct handle {
    PyObject base;
    struct session *session;
    struct resource *resource;
    void *data; /* of a host or shared array */
    Py_ssize_t size;
    bool shared;
    gpuops_status status; /* of an ended job */
    PyObject *text;       /* null until the job has ended; then its error or what it printed */
};

#define CLOSED_MESSAGE "the connection is closed"

/* Waits for the connection, then releases the GIL. False with an exception. */
bool session_enter(struct session *session);
/* Likewise for a job's wait, which goes on for what is then left of *timeout_ms. False with no
 * exception if that ran out. */
bool session_enter_within(struct session *session, int *timeout_ms);
/* Takes the GIL back. In an event loop it then waits for the library's call, and lets go of the
 * connection meanwhile, so make only one such call after session_enter. False if `status` is not
 * OK, or a signal handler has raised. */
bool session_return(struct session *session, gpuops_status status);
/* Lets the next thread have the connection, raises the call's error, and passes `succeeded` on. */
bool session_leave(struct session *session, bool succeeded);
/* Frees it now, or once the connection is free. */
void session_discard(struct session *session, struct resource *resource);
#define SESSION_CALL(session, call) \
    (session_enter(session) && session_leave(session, session_return(session, call)))

PyObject *text_new(const char *text);
PyObject *raise_text(gpuops_status status, PyObject *message);
PyObject *raise_error(gpuops_status status, const char *message);
/* Takes over what `resource` points to, also on failure. */
PyObject *handle_new(struct session *session, struct resource resource);
/* Null with an exception if it is not this session's array. */
gpuops_array *handle_array(struct session *session, PyObject *object);

enum role {
    ROLE_INPUT,
    ROLE_OUTPUT,
};

/* Null with an exception. A call is large, and greenlet copies the stack at each wait. */
struct call *call_new(void);
void call_free(struct call **first);
bool call_add(struct call *call, struct session *session, PyObject *name, PyObject *object,
              enum role role);
/* One of the call's first few inputs, for which a str is a name. The caller keeps it alive. */
bool call_add_array(struct call *call, struct session *session, PyObject *object);
bool call_add_named(struct call *call, struct session *session, PyObject *dict);
/* `places` is None for `count` new host arrays, or a tuple. */
bool call_add_results(struct call *call, struct session *session, PyObject *places, size_t count);
/* `options` is None, or (priority, deadline_ms, grid, block, shared_bytes). */
bool call_set_options(struct call *call, PyObject *options);
/* Owns the arrays that the job has made. Follows every wait, before session_leave, and runs no
 * Python code. */
void call_adopt_results(struct call *call, struct session *session);
/* Follows session_enter, with the status of a call that made results: gives call_results. */
PyObject *call_conclude(struct call *call, struct session *session, gpuops_status status);
/* A tuple with an ndarray or a handle for each new result, and None for each other. */
PyObject *call_results(const struct call *call);
PyObject *shape_tuple(const gpuops_view *view);
/* An ndarray over the memory of a host or shared array's handle. */
PyObject *ndarray_new(PyObject *object, const gpuops_view *view);

PyObject *session_prepare(struct session *session, PyObject *args);
PyObject *session_load(struct session *session, PyObject *args);
PyObject *session_load_module(struct session *session, PyObject *args);
PyObject *session_run_sequence(struct session *session, PyObject *args);
PyObject *session_submit_sequence(struct session *session, PyObject *args);
PyObject *handle_contents(struct handle *handle, PyObject *unused);
PyObject *handle_kernel(struct handle *handle, PyObject *args);
PyObject *handle_set(struct handle *handle, PyObject *values);
PyObject *handle_get(struct handle *handle, PyObject *values);
PyObject *session_compile(struct session *session, PyObject *args);
PyObject *session_new_array(struct session *session, PyObject *args);
PyObject *session_open_shared(struct session *session, PyObject *args);
PyObject *session_dlpack(struct session *session, PyObject *args);
PyObject *module_cuda_ordinal(PyObject *module, PyObject *args);
PyObject *session_open(struct session *session, PyObject *args);
PyObject *session_snapshot(struct session *session, PyObject *args);
PyObject *session_store(struct session *session, PyObject *args);
PyObject *session_search(struct session *session, PyObject *const *args, Py_ssize_t count);
PyObject *session_share(struct session *session, PyObject *args);
PyObject *session_remove(struct session *session, PyObject *args);
PyObject *session_sync(struct session *session, PyObject *unused);
PyObject *session_query(struct session *session, PyObject *args);
PyObject *session_open_collection(struct session *session, PyObject *args);
PyObject *session_upsert(struct session *session, PyObject *args);
PyObject *session_delete_records(struct session *session, PyObject *args);
PyObject *session_get_records(struct session *session, PyObject *args);
PyObject *session_search_records(struct session *session, PyObject *args);
