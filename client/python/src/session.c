/* A connection that threads take turns at, without the GIL, and that is safe to fork. */
#include "client/python/src/core.h"

#include "proto/util.h"

#include <pthread.h>
#include <stdatomic.h>

/* A call that ends this soon after a signal leaves the handler to run once the connection is free.
 */
#define HANDLER_DELAY (50 * MILLISECOND)
/* A signal that another thread receives does not wake a wait for a turn. */
#define SIGNAL_POLL (100 * MILLISECOND)
#define TIMEOUT_MESSAGE "timed out waiting for gpuopsd, behind other threads on this connection"

enum {
    FORK_POLL_US = 100,
    FORK_POLLS = 10000,
};

static atomic_int threads_in_library;
static unsigned forks;

/* The forking thread holds the GIL, so each other thread soon stops to wait for it, at a point
 * where its connection is whole: at the end of its call, or in keep_waiting. */
static void before_fork(void) {
    for (int i = 0; i < FORK_POLLS && atomic_load(&threads_in_library); i++)
        usleep(FORK_POLL_US);
}

static void in_child(void) {
    atomic_store(&threads_in_library, 0);
    forks++;
}

static void release_gil(struct session *session) {
    atomic_fetch_add(&threads_in_library, 1);
    session->thread = PyEval_SaveThread();
}

static void take_gil(struct session *session) {
    atomic_fetch_sub(&threads_in_library, 1);
    PyEval_RestoreThread(session->thread);
    session->thread = NULL;
}

static bool is_overdue(const struct session *session) {
    return session->deadline && now_ns() >= session->deadline;
}

/* No handler may run while freeing or closing. Ctrl-C still ends the wait, and is raised later. */
static bool is_interrupted(void) {
    if (!PyOS_InterruptOccurred())
        return false;
    PyErr_SetInterrupt();
    return true;
}

static bool keep_waiting(void *context) {
    struct session *session = context;
    uint64_t now = now_ns();
    if (!session->handlers_due)
        session->handlers_due = now + HANDLER_DELAY;
    /* Freeing starts with the GIL held, as it seldom waits. */
    if (session->thread)
        take_gil(session);
    bool go_on = session->runs_handlers
                     ? !PyErr_Occurred() && (now < session->handlers_due || !PyErr_CheckSignals())
                     : !is_interrupted();
    release_gil(session);
    return go_on && !is_overdue(session);
}

/* Taking turns */

static bool try_lock(struct session *session) {
    if (session->forks != forks) {
        session->forks = forks;
        session->busy = false;
        session->waiters = 0;
        session->thread = NULL;
        sem_init(&session->turn, 0, 0);
    }
    if (session->busy)
        return false;
    session->busy = true;
    session->user = PyThread_get_thread_ident();
    return true;
}

/* Frees the library's part of what was dropped, hangs up if it must, and gives the list of the
 * rest. Other threads may add to both while it waits. */
static struct resource *clean_up(struct session *session) {
    struct resource *garbage = NULL;
    session->runs_handlers = false;
    session->deadline = 0;
    while (session->garbage || session->must_hang_up) {
        struct resource *resource = session->garbage;
        if (resource) {
            session->garbage = resource->next;
            resource->next = garbage;
            garbage = resource;
            gpuops_job_free(resource->job);
            gpuops_program_free(resource->program);
            gpuops_module_free(resource->module);
            gpuops_array_free(resource->array);
        } else {
            session->must_hang_up = false;
            release_gil(session);
            gpuops_disconnect(session->connection);
        }
        if (session->thread)
            take_gil(session);
    }
    return garbage;
}

/* A waiter is handed the connection, so that a busy thread cannot starve it. */
bool session_leave(struct session *session, bool succeeded) {
    struct resource *garbage = clean_up(session);
    gpuops_status status = session->status;
    PyObject *failure = session->failure;
    session->failure = NULL;
    session->user = 0;
    if (session->waiters) {
        session->waiters--;
        sem_post(&session->turn);
    } else {
        session->busy = false;
    }

    /* Python code may run from here on. */
    for (struct resource *next; garbage; garbage = next) {
        next = garbage->next;
        call_free(&garbage->call);
        free(garbage);
    }
    if (failure)
        raise_text(status, failure);
    Py_XDECREF(failure);
    return succeeded;
}

void session_discard(struct session *session, struct resource *resource) {
    resource->next = session->garbage;
    session->garbage = resource;
    if (try_lock(session))
        session_leave(session, true);
}

/* False with an exception, or with none at the deadline. */
static bool wait_for_turn(struct session *session, uint64_t deadline) {
    if (session->user == PyThread_get_thread_ident()) {
        PyErr_SetString(PyExc_RuntimeError, "a signal handler or a finalizer used the connection "
                                            "during a call on it: give it a connection of its own");
        return false;
    }
    /* Once finalization has begun, no other thread gets the GIL again. */
    if (!Py_IsInitialized()) {
        PyErr_SetString(PyExc_RuntimeError,
                        "Python is exiting, and a daemon thread was left using the connection");
        return false;
    }
    session->waiters++;
    for (;;) {
        uint64_t end = MIN(now_ns() + SIGNAL_POLL, deadline);
        struct timespec until = {(time_t)(end / SECOND), (long)(end % SECOND)};
        PyThreadState *thread = PyEval_SaveThread();
        bool has_turn = !sem_clockwait(&session->turn, CLOCK_MONOTONIC, &until);
        PyEval_RestoreThread(thread);
        if (has_turn)
            break;
        if (PyErr_CheckSignals() || now_ns() >= deadline) {
            if (!sem_trywait(&session->turn))
                return session_leave(session, false);
            session->waiters--;
            return false;
        }
    }
    session->user = PyThread_get_thread_ident();
    return true;
}

static void fail_call(struct session *session, gpuops_status status, const char *message) {
    session->status = status;
    session->failure = text_new(message);
}

static bool begin_call(struct session *session) {
    if (session->closed) {
        fail_call(session, GPUOPS_INVALID, CLOSED_MESSAGE);
        return session_leave(session, false);
    }
    session->runs_handlers = true;
    session->handlers_due = 0;
    release_gil(session);
    return true;
}

static uint64_t call_deadline(const struct session *session) {
    return session->timeout_ms ? now_ns() + session->timeout_ms * MILLISECOND : UINT64_MAX;
}

/* Sets *waiters to what a call here should wait through, or to null if it should block. */
static bool find_waiters(struct session *session, PyObject **waiters) {
    *waiters = session->own_waiters;
    if (*waiters || !session->connection || !PyDict_GetItem(hooks.modules, hooks.gevent))
        return true;
    PyObject *type = PyObject_CallNoArgs(hooks.gevent_waiters);
    if (type && type != Py_None && !session->closed) {
        if (!session->gevent_waiters)
            session->gevent_waiters = PyObject_CallFunctionObjArgs(type, session, NULL);
        *waiters = session->gevent_waiters;
    }
    Py_XDECREF(type);
    return !PyErr_Occurred();
}

static bool enter_without_deferring(struct session *session) {
    if (try_lock(session))
        return begin_call(session);
    uint64_t deadline = call_deadline(session);
    if (wait_for_turn(session, deadline)) {
        session->deadline = deadline;
        return begin_call(session);
    }
    if (!PyErr_Occurred())
        raise_error(GPUOPS_TIMEOUT, TIMEOUT_MESSAGE);
    return false;
}

bool session_enter(struct session *session) {
    PyObject *waiters;
    if (!find_waiters(session, &waiters))
        return false;
    Py_XINCREF(waiters); /* until session_return, as another thread may close the session */
    if (!enter_without_deferring(session)) {
        Py_XDECREF(waiters);
        return false;
    }
    session->waiting_in = waiters;
    if (waiters)
        gpuops_defer(session->connection, &session->deferred);
    return true;
}

bool session_enter_within(struct session *session, int *timeout_ms) {
    if (try_lock(session))
        return begin_call(session);
    /* An event loop that asks whether a job is done needs the true answer, so it waits too. */
    uint64_t deadline =
        *timeout_ms > 0 ? now_ns() + (uint64_t)*timeout_ms * MILLISECOND : call_deadline(session);
    if (!wait_for_turn(session, deadline))
        return false;
    uint64_t now = now_ns();
    if (*timeout_ms > 0)
        *timeout_ms = (int)((deadline - MIN(deadline, now)) / MILLISECOND);
    return begin_call(session);
}

/* Whatever signals come, since the call's job must be freed before its caller goes on. */
static void take_turn_again(struct session *session) {
    if (!try_lock(session)) {
        session->waiters++;
        PyThreadState *thread = PyEval_SaveThread();
        while (sem_wait(&session->turn))
            continue;
        PyEval_RestoreThread(thread);
        session->user = PyThread_get_thread_ident();
    }
    session->runs_handlers = false;
}

/* Other calls run meanwhile, perhaps on this part of the stack. The library writes this one's
 * outputs only in the wait at the end. An exception, such as a task's cancellation, cancels it. */
static gpuops_status await_deferred(struct session *session, PyObject *waiters) {
    gpuops_job *job = session->deferred;
    session->deferred = NULL;
    struct resource *ended = calloc(1, sizeof *ended);
    struct handle *handle =
        ended ? (struct handle *)handle_new(session, (struct resource){0}) : NULL;
    if (!handle) {
        gpuops_job_cancel(job);
        gpuops_job_free(job);
        free(ended);
        PyErr_NoMemory();
        return GPUOPS_NO_MEMORY;
    }
    handle->resource->job = ended->job = job;
    if (!gpuops_job_has_ended(job)) {
        session_leave(session, true);
        PyObject *seconds = session->timeout_ms ? PyFloat_FromDouble(session->timeout_ms / 1e3)
                                                : Py_NewRef(Py_None);
        if (seconds)
            Py_XDECREF(PyObject_CallMethodObjArgs(waiters, hooks.wait, handle, seconds, NULL));
        Py_XDECREF(seconds);
        take_turn_again(session);
    }
    handle->resource->job = NULL;
    Py_DECREF((PyObject *)handle);
    gpuops_status status = PyErr_Occurred() ? GPUOPS_CANCELLED : gpuops_job_wait(job, 0);
    if (!gpuops_job_has_ended(job))
        gpuops_job_cancel(job);
    /* Freed by session_leave, so that the call's output lasts until then. */
    ended->next = session->garbage;
    session->garbage = ended;
    return status;
}

bool session_return(struct session *session, gpuops_status status) {
    take_gil(session);
    PyObject *waiters = session->waiting_in;
    session->waiting_in = NULL;
    if (session->deferred)
        status = await_deferred(session, waiters);
    Py_XDECREF(waiters);
    if (PyErr_Occurred())
        return false;
    if (status == GPUOPS_INTERRUPTED && is_overdue(session))
        fail_call(session, GPUOPS_TIMEOUT, TIMEOUT_MESSAGE);
    else if (status != GPUOPS_OK)
        fail_call(session, status, gpuops_error_message(session->connection));
    return status == GPUOPS_OK;
}

/* The type */

static PyObject *session_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    (void)keywords;
    gpuops_connect_options options = {.size = sizeof options, .keep_waiting = keep_waiting};
    int spin, lazy;
    if (!PyArg_ParseTuple(args, "yzzIpp", &options.socket, &options.device, &options.label,
                          &options.timeout_ms, &spin, &lazy))
        return NULL;
    struct session *session = (struct session *)PyType_GenericAlloc(type, 0);
    if (!session)
        return NULL;
    session->forks = forks;
    session->timeout_ms = options.timeout_ms;
    sem_init(&session->turn, 0, 0);
    options.no_spin = !spin;
    options.lazy = lazy;
    options.context = session;
    bool connected = SESSION_CALL(session, gpuops_connect(&options, &session->connection));
    /* After the library's own, so that this one runs before the library locks itself. */
    static bool watching_forks;
    if (!watching_forks && session->connection)
        watching_forks = !pthread_atfork(before_fork, NULL, in_child);
    if (connected)
        session->daemon = realpath(gpuops_socket_path(session->connection), NULL);
    else
        Py_CLEAR(session);
    return (PyObject *)session;
}

static void session_dealloc(struct session *session) {
    session->must_hang_up = session->connection && !session->closed;
    if (try_lock(session))
        session_leave(session, true);
    gpuops_close(session->connection);
    free(session->daemon);
    sem_destroy(&session->turn);
    PyObject_Free(session);
    Py_DECREF(session_type);
}

/* Only hangs up: NumPy arrays may still point into the connection's memory. It never waits for
 * a turn, since a finalizer calls it: a call that is under way hangs up when it ends. */
static PyObject *session_close(struct session *session, PyObject *unused) {
    (void)unused;
    session->closed = session->must_hang_up = true;
    if (try_lock(session))
        session_leave(session, true);
    /* They refer to the session. Those with jobs left are woken by the descriptor. */
    Py_CLEAR(session->own_waiters);
    Py_CLEAR(session->gevent_waiters);
    Py_RETURN_NONE;
}

static PyObject *session_set_waiters(struct session *session, PyObject *waiters) {
    session->own_waiters = Py_NewRef(waiters);
    Py_RETURN_NONE;
}

static PyObject *session_waiters(struct session *session, PyObject *unused) {
    (void)unused;
    PyObject *waiters;
    return find_waiters(session, &waiters) ? Py_NewRef(waiters ? waiters : Py_None) : NULL;
}

/* Those of a dict's keys, which are jobs' handles, that need no more waiting for. */
static PyObject *session_ended(struct session *session, PyObject *jobs) {
    PyObject *ended = PyList_New(0), *key;
    if (!ended || !enter_without_deferring(session)) {
        Py_XDECREF(ended);
        return NULL;
    }
    bool listed = session_return(session, GPUOPS_OK);
    for (Py_ssize_t at = 0; listed && PyDict_Next(jobs, &at, &key, NULL);) {
        const gpuops_job *job = ((struct handle *)key)->resource->job;
        listed = (job && !gpuops_job_has_ended(job)) || !PyList_Append(ended, key);
    }
    if (!session_leave(session, listed))
        Py_CLEAR(ended);
    return ended;
}

static PyObject *session_path(struct session *session, PyObject *unused) {
    (void)unused;
    return PyUnicode_DecodeFSDefault(gpuops_socket_path(session->connection));
}

static PyObject *session_fileno(struct session *session, PyObject *unused) {
    (void)unused;
    if (!enter_without_deferring(session))
        return NULL;
    int descriptor = gpuops_fd(session->connection);
    if (!session_leave(session, session_return(session, descriptor < 0 ? GPUOPS_LIMIT : GPUOPS_OK)))
        return NULL;
    return PyLong_FromLong(descriptor);
}

static PyObject *session_process(struct session *session, PyObject *unused) {
    (void)unused;
    return SESSION_CALL(session, gpuops_process(session->connection)) ? Py_NewRef(Py_None) : NULL;
}

#define METHOD(name, flags) \
    { #name, (PyCFunction)(void (*)(void))session_##name, flags, NULL }
static PyMethodDef methods[] = {
    METHOD(close, METH_NOARGS),
    METHOD(path, METH_NOARGS),
    METHOD(fileno, METH_NOARGS),
    METHOD(process, METH_NOARGS),
    METHOD(query, METH_VARARGS),
    METHOD(prepare, METH_VARARGS),
    METHOD(load, METH_VARARGS),
    METHOD(load_module, METH_VARARGS),
    METHOD(run_sequence, METH_VARARGS),
    METHOD(submit_sequence, METH_VARARGS),
    METHOD(compile, METH_VARARGS),
    METHOD(new_array, METH_VARARGS),
    METHOD(open, METH_VARARGS),
    METHOD(store, METH_VARARGS),
    METHOD(search, METH_FASTCALL),
    METHOD(open_collection, METH_VARARGS),
    METHOD(upsert, METH_VARARGS),
    METHOD(delete_records, METH_VARARGS),
    METHOD(get_records, METH_VARARGS),
    METHOD(search_records, METH_VARARGS),
    METHOD(share, METH_VARARGS),
    METHOD(remove, METH_VARARGS),
    METHOD(sync, METH_NOARGS),
    METHOD(snapshot, METH_VARARGS),
    METHOD(set_waiters, METH_O),
    METHOD(waiters, METH_NOARGS),
    METHOD(ended, METH_O),
    METHOD(open_shared, METH_VARARGS),
    METHOD(dlpack, METH_VARARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, session_new}, {Py_tp_dealloc, session_dealloc}, {Py_tp_methods, methods}, {0}};
PyType_Spec session_spec = {"gpuops._core.Session", sizeof(struct session), 0, Py_TPFLAGS_DEFAULT,
                            slots};
