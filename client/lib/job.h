/* A job: uploads, one request that does the work, and downloads. */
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
    enum route route;
    const uint8_t *staged;
    uint64_t room;
    uint64_t temporary;
    uint64_t requested; /* of a download */
    gpuops_array *made; /* a new result, until the caller has it */
};

enum job_kind {
    JOB_RUN,
    JOB_LAUNCH,
    JOB_STORE,
    JOB_READ,
    JOB_WRITE,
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
    gpuops_program *program;
    enum job_kind kind;
    enum job_state state;
    bool submitted; /* the caller has a handle on it */
    bool cancelled;
    bool send_names;
    int attempts;
    struct mark mark;
    size_t chunks; /* in flight */

    gpuops_status status;
    char *message, *output;

    gpuops_job_options options;
    gpuops_value *results;
    struct arena *copies; /* of what a submitted job's values point to */
    union {
        struct {
            gpuops_store_mode mode;
            bool take, has_rows;
            const uint64_t *if_generations;
            int64_t first_row;
        } store;
        struct {
            gpuops_array *array;
            uint64_t offset;
        } transfer;
    };
    size_t arg_count, count;
    struct operand operands[]; /* the arguments, then the results */
};

static inline void *operand_data(const struct operand *operand) {
    return operand->made ? operand->made->data : operand->value.as.memory.data;
}

/* job.c */

gpuops_job *job_new(gpuops_connection *connection, enum job_kind kind, size_t count);
gpuops_job *job_new_transfer(gpuops_array *array, uint64_t offset, void *data, size_t size,
                             enum job_kind kind);
/* Sends the job and waits for it. */
bool job_finish(gpuops_job *job);
/* Likewise, and destroys it. Null stands for a failure to make it. */
bool job_run(gpuops_job *job);
bool job_run_program(gpuops_program *program, const gpuops_value *args, size_t arg_count,
                     gpuops_value *results, size_t result_count, const gpuops_job_options *options);
void job_end(gpuops_job *job, gpuops_status status, const char *message);
void job_destroy(gpuops_job *job);
/* Sends every job that is unsent, in order. Fails only by a timeout or an interruption. */
bool jobs_send(gpuops_connection *connection);
/* Until no job, freed or not, can touch this host or shared array. */
bool jobs_wait_for_array(gpuops_array *array);
/* After a hang-up: each job either starts over or ends. */
void jobs_lost(gpuops_connection *connection);
void jobs_end_all(gpuops_connection *connection, gpuops_status status, const char *message);
/* Undoes an attempt at sending. */
void job_reset(gpuops_job *job);

/* operand.c */

bool job_add_argument(gpuops_job *job, const gpuops_value *value);
bool job_add_result(gpuops_job *job, const gpuops_value *value);
bool job_copy_values(gpuops_job *job);
/* Whether `job` must not touch its memory before `earlier` has ended. */
bool job_depends_on(const gpuops_job *job, const gpuops_job *earlier);
/* Whether nobody could tell if it ran twice. */
bool job_is_repeatable(const gpuops_job *job);

/* send.c */

bool job_send(gpuops_job *job);

/* transfer.c */

/* Returns once the daemon has answered every chunk, or the job has ended. */
bool job_upload(gpuops_job *job, const struct operand *operand, uint64_t array, uint64_t offset);
void job_start_downloads(gpuops_job *job);
void downloads_advance(gpuops_connection *connection);
