/* A job: one call's work, from its first request to its last reply. */
#pragma once

#include "client/lib/array.h"
#include "client/lib/program.h"
#include "proto/arena.h"

enum {
    /* The caller's memory that goes with the request itself, each way. The rest goes in chunks. */
    DIRECT_BYTES = 1 << 20,
};

/* How the caller's memory gets to the daemon, or back. */
enum route {
    ROUTE_NONE,     /* it is not the caller's memory, or there is no need */
    ROUTE_IN_PLACE, /* it lies in a shared array */
    ROUTE_DIRECT,   /* in the staging ring, or else in the message */
    ROUTE_CHUNKS,   /* by way of a temporary device array */
};

/* An argument or a result. Host and shared arrays appear as GPUOPS_MEMORY, named ones by name. */
struct operand {
    gpuops_value value;
    gpuops_array *array; /* held: the one given, or the shared one that the memory lies in */
    uint64_t size;       /* of the memory */
    bool read, written;
    bool discarded;  /* the job was freed, so what it writes here goes nowhere */
    uint16_t alias;  /* unless 0: a kernel was given the same memory this many operands earlier */
    bool is_version; /* a launch writes it, and later launches of the sequence may read that */
    enum route route;
    const uint8_t *staged;
    uint64_t room;
    uint64_t temporary;
    uint64_t uploaded, requested; /* bytes whose chunks have been posted, each way */
    gpuops_array *made;           /* a new result, until the caller has it */
};

/* One launch of a sequence. */
struct job_launch {
    gpuops_program *kernel; /* held */
    size_t first, count;    /* of the job's operands */
    uint32_t grid[3], block[3], shared_bytes;
};

enum job_kind {
    JOB_RUN,
    JOB_LAUNCH, /* of `program`, or else a sequence */
    JOB_STORE,
    JOB_READ, /* a range of an array on the device */
    JOB_WRITE,
    JOB_HOST_READ, /* a range of a host or shared array, after the jobs that use it */
    JOB_HOST_WRITE,
    JOB_REQUEST, /* one request, as it is */
    JOB_SET_UP,  /* only what any job starts with: the connection, its program and its array */
};

enum job_state {
    JOB_UNSENT, /* nothing that counts has reached the daemon */
    JOB_SENT,
    JOB_DOWNLOADING,
    JOB_ENDED,
};

struct gpuops_job {
    struct link link;
    gpuops_connection *connection;
    gpuops_program *program; /* held */
    gpuops_array *array;     /* held: the one that the job makes, describes, reads or writes */
    enum job_kind kind;
    enum job_state state;
    bool submitted; /* it outlives the call that made it, and has copies of that call's structs */
    bool freed;
    bool abandoned; /* freed, and never to be sent again */
    bool cancelled;
    bool started; /* sending has begun, in this epoch */
    bool send_names;
    bool reads_variables; /* of a module, into its arguments */
    int attempts;
    struct mark mark;
    size_t awaited; /* replies to chunks, and to requests that set the job up */

    gpuops_status status;
    char *message, *output;
    Gpuops__Reply *reply; /* of a JOB_REQUEST */

    /* What is particular to the call that made the job. Each may be null. `check` runs before the
     * job is sent, once its program is described; `accept` when a JOB_REQUEST has succeeded; and
     * `deliver` in the first wait that finds the job ended, whatever its status. */
    bool (*check)(const gpuops_job *job, struct error *error);
    bool (*accept)(gpuops_job *job, struct error *error);
    void (*deliver)(gpuops_job *job);
    void *outputs[2]; /* the caller's pointers, for `deliver` */

    const char *collection; /* that a store changes, or whose columns a filter reads */
    gpuops_job_options options;
    gpuops_value *results;
    struct job_launch *launches; /* of a sequence */
    size_t launch_count;
    struct arena *copies; /* of what a submitted job's values point to */
    union {
        struct {
            gpuops_store_mode mode;
            bool take, has_rows;
            const uint64_t *if_generations;
            const gpuops_name_kind *kinds;
            bool temporary, no_sync;
            bool puts_collection;
            uint32_t text_columns; /* a bit for each value of such a put */
            int64_t first_row;
        } store;
        struct {
            uint64_t offset, revision;
        } transfer;
        struct {
            Gpuops__Request *message; /* the job's own once it is submitted */
            bool changes;             /* running it twice would show */
            bool creates;             /* it makes a name, unless that exists */
            /* The job's own socket pair, whose second end goes with the message. */
            bool has_sockets;
            int sockets[2];
        } request;
        unsigned filter_lines; /* of a search */
    };
    size_t arg_count, count;
    struct operand operands[]; /* the arguments, then the results */
};

static inline void *operand_data(const struct operand *operand) {
    return operand->made ? operand->made->data : operand->value.as.memory.data;
}

static inline bool operand_is_new(const struct operand *operand) {
    return operand->value.kind == GPUOPS_NEW_HOST || operand->value.kind == GPUOPS_NEW_DEVICE;
}

static inline bool job_needs_daemon(const gpuops_job *job) {
    return job->kind != JOB_HOST_READ && job->kind != JOB_HOST_WRITE;
}

/* The job that was submitted after this unfinished one, or null. */
static inline gpuops_job *job_next(const gpuops_job *job) {
    return list_after(&job->connection->jobs, &job->link, offsetof(gpuops_job, link));
}

/* Queues a job with room for `count` operands. Null, with the connection's error set, on failure.
 * The job holds the program and the array, which may be null. */
gpuops_job *job_new(gpuops_connection *connection, enum job_kind kind, gpuops_program *program,
                    gpuops_array *array, size_t count);
/* Takes the first unsent job, or one that was sent already, to a later state. */
void job_set_state(gpuops_job *job, enum job_state state);
/* Undoes an attempt at sending. Every later job must be unsent, or be reset before it is used. */
void job_reset(gpuops_job *job);
void job_end(gpuops_job *job, gpuops_status status, const char *message);
void job_destroy(gpuops_job *job);
void jobs_end_all(gpuops_connection *connection, gpuops_status status, const char *message);
/* Whether an unfinished job before `job`, or any if that is null, can touch the array. */
bool jobs_use_array(const gpuops_array *array, const gpuops_job *job);
