/* libgpuops: use the GPU that gpuopsd owns, with no CUDA in this process.
 *
 * A connection, with its arrays, programs and jobs, is for one thread at a time. It survives fork
 * and a restart of the daemon by connecting anew. The library never prints, exits, starts a thread
 * or touches signals. A null options pointer means the defaults; otherwise zero the struct and set
 * its `size` to sizeof. */
#ifndef GPUOPS_H
#define GPUOPS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPUOPS_API __attribute__((visibility("default")))
#define GPUOPS_MAX_RANK 16

typedef struct gpuops_connection gpuops_connection;
typedef struct gpuops_array gpuops_array;
typedef struct gpuops_program gpuops_program;
typedef struct gpuops_module gpuops_module;
typedef struct gpuops_job gpuops_job;

/* Numbers are never reused. gpuops_error_message gives the cause. */
typedef enum gpuops_status {
    GPUOPS_OK = 0,
    GPUOPS_INVALID = 1,          /* a wrong argument, expression, shape or index */
    GPUOPS_NOT_FOUND = 2,        /* no such name, handle, kernel or topic */
    GPUOPS_EXISTS = 3,           /* GPUOPS_PUT_IF_ABSENT found the name taken */
    GPUOPS_DENIED = 4,           /* not this user's to do */
    GPUOPS_NO_MEMORY = 5,        /* the device or the host is out of memory */
    GPUOPS_LIMIT = 6,            /* past a quota or a stated limit */
    GPUOPS_UNSUPPORTED = 7,      /* not on this backend, release or configuration */
    GPUOPS_NO_DAEMON = 8,        /* nothing ran */
    GPUOPS_OUTCOME_UNKNOWN = 9,  /* the daemon went away with the job in flight */
    GPUOPS_GONE = 10,            /* the array did not survive a fork, a stop or a crash */
    GPUOPS_TIMEOUT = 11,         /* the wait ended; the job did not */
    GPUOPS_INTERRUPTED = 12,     /* keep_waiting said no */
    GPUOPS_DEADLINE = 13,        /* the job outran its deadline and was ended */
    GPUOPS_CANCELLED = 14,       /* by gpuops_job_cancel */
    GPUOPS_COMPILE_FAILED = 15,  /* the message holds the compiler's */
    GPUOPS_KERNEL_FAULT = 16,    /* a user's kernel faulted, asserted or trapped */
    GPUOPS_DEVICE_FAILED = 17,   /* the driver reported an error */
    GPUOPS_PROTOCOL = 18,        /* a malformed message, or versions that do not match */
    GPUOPS_UNKNOWN_PROGRAM = 19, /* nothing ran: prepare it again */
    GPUOPS_CHANGED = 20,         /* a named array changed since it was read */
    GPUOPS_DISK_FAILED = 21,     /* the daemon cannot write or read its state folder */
} gpuops_status;

typedef enum gpuops_dtype {
    GPUOPS_BOOL = 1,
    GPUOPS_I8 = 2,
    GPUOPS_I16 = 3,
    GPUOPS_I32 = 4,
    GPUOPS_I64 = 5,
    GPUOPS_U8 = 6,
    GPUOPS_U16 = 7,
    GPUOPS_U32 = 8,
    GPUOPS_U64 = 9,
    GPUOPS_F16 = 10,
    GPUOPS_BF16 = 11,
    GPUOPS_F32 = 12,
    GPUOPS_F64 = 13,
} gpuops_dtype;

/* Elements in C order. */
typedef struct gpuops_view {
    void *data;
    const int64_t *shape;
    uint32_t rank;
    gpuops_dtype dtype;
} gpuops_view;

/* Connections */

typedef struct gpuops_connect_options {
    size_t size;
    const char *socket;  /* null: $GPUOPS_SOCKET, `device`, $GPUOPS_DEVICE, the default paths */
    const char *device;  /* "0", "1", ...: that GPU's daemon, in nvidia-smi's order */
    const char *label;   /* what `gpuopsctl clients` shows; null: the program's name */
    uint32_t timeout_ms; /* for each blocking call; 0: none */
    bool no_spin;        /* sleep at once when waiting */
    /* Asked after a signal, and every 100 ms of a wait. False ends it with GPUOPS_INTERRUPTED,
     * and cancels the job of a blocking call. It must not use the connection. */
    bool (*keep_waiting)(void *context);
    void *context;
    bool lazy; /* leave connecting to the first call that needs the daemon */
} gpuops_connect_options;

/* Sets *connection on failure too (unless memory ran out), for its message. Close it either way. */
GPUOPS_API gpuops_status gpuops_connect(const gpuops_connect_options *options,
                                        gpuops_connection **connection);
/* Waits for the submitted jobs that change a name or a shared array, freed or not, as a blocking
 * call would. Then frees the connection's arrays, programs, modules and jobs. */
GPUOPS_API void gpuops_close(gpuops_connection *connection);
/* Waits and hangs up like gpuops_close, but frees nothing: host and shared arrays keep their
 * memory, and the next call connects anew. */
GPUOPS_API void gpuops_disconnect(gpuops_connection *connection);
/* The absolute path of the socket in use, or that could not be reached. */
GPUOPS_API const char *gpuops_socket_path(const gpuops_connection *connection);
/* Why the last failed call failed. Valid until the next call. */
GPUOPS_API const char *gpuops_error_message(const gpuops_connection *connection);
/* What the last finished call printed: compiler warnings, a kernel's printf. */
GPUOPS_API const char *gpuops_output(const gpuops_connection *connection);
/* For an event loop: readable when gpuops_process has work. The same across reconnects, but a
 * forked child asks again. -1 on failure. */
GPUOPS_API int gpuops_fd(gpuops_connection *connection);
/* Moves every job on, and never blocks. Then ask each job, with a timeout of 0. */
GPUOPS_API gpuops_status gpuops_process(gpuops_connection *connection);
/* Keeps the connection's next call that returns a status from blocking. If that call succeeds and
 * has work left, it sets *job, which is otherwise null. A wait for the job gives the call's status
 * and sets its outputs. Those, and the memory of its values, are borrowed until the job is freed.
 * gpuops_submit sets only its own `job`. */
GPUOPS_API void gpuops_defer(gpuops_connection *connection, gpuops_job **job);
/* Topics: status, ops, arrays, all-arrays, clients, metrics, and "function NAME". Valid until the
 * next call. */
GPUOPS_API gpuops_status gpuops_query(gpuops_connection *connection, const char *topic,
                                      const char **json);

/* Arrays */

typedef enum gpuops_place {
    GPUOPS_HOST = 1,   /* memory of the library's, copied like the caller's own */
    GPUOPS_SHARED = 2, /* host memory that the GPU reads and writes in place */
    GPUOPS_DEVICE = 3, /* private to the connection, and gone with it */
} gpuops_place;

/* The array starts zeroed. */
GPUOPS_API gpuops_status gpuops_array_new(gpuops_connection *connection, gpuops_place place,
                                          gpuops_dtype dtype, uint32_t rank, const int64_t *shape,
                                          gpuops_array **array);
/* A shared array that all of this uid's processes can open, and that stays until the name is
 * removed. If there is none it is created, zeroed; one of another type is an error. With a dtype
 * of 0 it must exist, and may have any type. Opening it twice gives one array, to free twice. */
GPUOPS_API gpuops_status gpuops_shared_open(gpuops_connection *connection, const char *name,
                                            gpuops_dtype dtype, uint32_t rank, const int64_t *shape,
                                            gpuops_array **array);
/* Follows the name ("vectors", "alice/vectors"): each job sees the array as it then is. */
GPUOPS_API gpuops_status gpuops_array_open(gpuops_connection *connection, const char *name,
                                           gpuops_array **array);
/* Holds the named arrays as they all are at one moment, without a copy, and sets one of `arrays`
 * for each. They can be viewed and read, but given to no job. Free them soon: until then a set has
 * to copy the array, and a replaced one keeps its memory. */
GPUOPS_API gpuops_status gpuops_snapshot(gpuops_connection *connection, const char *const *names,
                                         size_t count, gpuops_array **arrays);
/* `data` is null for an array on the device. For a named one this asks the daemon. */
GPUOPS_API gpuops_status gpuops_array_view(gpuops_array *array, gpuops_view *view);
/* A snapshot's generation, or a named array's as of the last open or view; 0 for any other array.
 */
GPUOPS_API uint64_t gpuops_array_generation(const gpuops_array *array);
/* Byte ranges, for streaming, after the jobs that use the array. Named arrays change only through
 * gpuops_store, and reading an open one fails with GPUOPS_CHANGED once it has been replaced or set
 * since the last open or view: read a snapshot instead. */
GPUOPS_API gpuops_status gpuops_array_write(gpuops_array *array, uint64_t offset, const void *data,
                                            size_t size);
GPUOPS_API gpuops_status gpuops_array_read(gpuops_array *array, uint64_t offset, void *data,
                                           size_t size);
/* Safe while a job uses the array. */
GPUOPS_API void gpuops_array_free(gpuops_array *array);

/* Values: the arguments and results of a job */

typedef enum gpuops_kind {
    GPUOPS_NEW_HOST = 0,   /* a result: becomes a GPUOPS_ARRAY on the host, the caller's to free */
    GPUOPS_NEW_DEVICE = 1, /* likewise, on the device */
    GPUOPS_ARRAY = 2,
    GPUOPS_MEMORY = 3, /* the caller's own, borrowed until the job ends or is freed */
    GPUOPS_NAMED = 4,  /* as a result, a put */
    GPUOPS_INT = 5,    /* scalars are weak, like Python's: they adopt the dtype they meet */
    GPUOPS_UINT = 6,
    GPUOPS_FLOAT = 7,
    GPUOPS_TRUTH = 8,
    GPUOPS_BYTES = 9, /* a kernel's parameter by value */
} gpuops_kind;

/* What a kernel does with GPUOPS_MEMORY, which says which way it is copied. */
typedef enum gpuops_access {
    GPUOPS_INOUT = 0,
    GPUOPS_IN = 1,
    GPUOPS_OUT = 2, /* starts zeroed */
} gpuops_access;

typedef struct gpuops_value {
    const char *name; /* an expression's variable, a kernel's symbol, or the name to store under */
    gpuops_kind kind;
    gpuops_access access;
    union {
        gpuops_view memory;
        gpuops_array *array;
        const char *named;
        int64_t integer;
        uint64_t natural;
        double real;
        bool truth;
        struct {
            const void *data;
            size_t size;
            gpuops_dtype dtype; /* of a scalar, to have it checked; 0 for a struct */
        } bytes;
    } as;
} gpuops_value;

static inline gpuops_value gpuops_memory(const char *name, const void *data, gpuops_dtype dtype,
                                         uint32_t rank, const int64_t *shape) {
    gpuops_value value = {name, GPUOPS_MEMORY, GPUOPS_INOUT, {{(void *)data, shape, rank, dtype}}};
    return value;
}

#define GPUOPS_VALUE_MAKER(function, value_kind, type, member)                                 \
    static inline gpuops_value function(const char *name, type member) {                       \
        gpuops_value value = {name, value_kind, GPUOPS_INOUT, {{NULL, NULL, 0, GPUOPS_BOOL}}}; \
        value.as.member = member;                                                              \
        return value;                                                                          \
    }
GPUOPS_VALUE_MAKER(gpuops_use, GPUOPS_ARRAY, gpuops_array *, array)
GPUOPS_VALUE_MAKER(gpuops_named, GPUOPS_NAMED, const char *, named)
GPUOPS_VALUE_MAKER(gpuops_int, GPUOPS_INT, int64_t, integer)
GPUOPS_VALUE_MAKER(gpuops_float, GPUOPS_FLOAT, double, real)
#undef GPUOPS_VALUE_MAKER

/* Programs and jobs */

typedef enum gpuops_priority {
    GPUOPS_INTERACTIVE = 0,
    GPUOPS_BATCH = 1, /* yields to the same user's interactive jobs */
} gpuops_priority;

typedef struct gpuops_job_options {
    size_t size;
    gpuops_priority priority;
    uint32_t deadline_ms; /* 0: none, or for a kernel the operator's default */
    uint32_t grid[3];     /* kernels only; a y or z of 0 means 1 */
    uint32_t block[3];
    uint32_t shared_bytes;
} gpuops_job_options;

GPUOPS_API gpuops_status gpuops_prepare(gpuops_connection *connection, const char *expression,
                                        gpuops_program **program);
GPUOPS_API size_t gpuops_program_result_count(const gpuops_program *program);
GPUOPS_API void gpuops_program_free(gpuops_program *program);

/* An expression's arguments go by name; a result that the caller supplies must have the result's
 * dtype and shape. A kernel has no results: its arguments without a name are its parameters, in
 * order, and the others set symbols. This returns once the daemon has the job, or at once while it
 * is away. `results` is borrowed until the job is freed: a wait that succeeds puts the new arrays
 * there. */
GPUOPS_API gpuops_status gpuops_submit(gpuops_program *program, const gpuops_value *args,
                                       size_t arg_count, gpuops_value *results, size_t result_count,
                                       const gpuops_job_options *options, gpuops_job **job);
/* The job's status, or GPUOPS_TIMEOUT. A negative timeout waits for as long as it takes. */
GPUOPS_API gpuops_status gpuops_job_wait(gpuops_job *job, int timeout_ms);
/* Whether a wait would find it ended, as of the connection's last call. */
GPUOPS_API bool gpuops_job_has_ended(const gpuops_job *job);
/* Asks for the job to end early. gpuops_job_wait tells whether it did. */
GPUOPS_API gpuops_status gpuops_job_cancel(gpuops_job *job);
/* An unfinished job still runs, and writes the arrays and names that it was given. It does not
 * touch the caller's own memory again. */
GPUOPS_API void gpuops_job_free(gpuops_job *job);

/* Submit, wait and free. */
GPUOPS_API gpuops_status gpuops_run(gpuops_program *program, const gpuops_value *args,
                                    size_t arg_count, gpuops_value *results, size_t result_count,
                                    const gpuops_job_options *options);
/* Prepare (remembered for recent texts) and run. The expression "x" copies between places. */
GPUOPS_API gpuops_status gpuops_eval(gpuops_connection *connection, const char *expression,
                                     const gpuops_value *args, size_t arg_count,
                                     gpuops_value *results, size_t result_count,
                                     const gpuops_job_options *options);

/* Search */

typedef enum gpuops_metric {
    GPUOPS_DOT = 0,
    GPUOPS_COSINE = 1,
    GPUOPS_L2 = 2,
    GPUOPS_HAMMING = 3, /* of u8 rows and queries, as packed bits */
} gpuops_metric;

typedef struct gpuops_search_options {
    size_t size;
    gpuops_metric metric;
    const char *where;              /* a bool expression with one element for each row */
    const gpuops_value *where_args; /* `where` must read each */
    size_t where_arg_count;
    const gpuops_job_options *job;
    /* Each of these may be null, and else has an element for each row. */
    const gpuops_value *mask; /* bool, like the result of `where`; with both, a row needs both */
    const gpuops_value *bias; /* added to the score */
    const gpuops_value *ids;  /* integers, given in place of row numbers */
    size_t columns;           /* unless 0, only the first so many of each row are searched */
} gpuops_search_options;

/* results[0] gets f32 scores and results[1] i64 row numbers, or ids, best first. */
GPUOPS_API gpuops_status gpuops_search(gpuops_connection *connection, const gpuops_value *rows,
                                       const gpuops_value *queries, uint32_t k,
                                       gpuops_value results[2],
                                       const gpuops_search_options *options);

/* Named arrays */

typedef enum gpuops_store_mode {
    GPUOPS_PUT = 0,
    GPUOPS_PUT_IF_ABSENT = 1,
    GPUOPS_APPEND = 2,
    GPUOPS_SET = 3,
} gpuops_store_mode;

/* What a name stands for. */
typedef enum gpuops_name_kind {
    GPUOPS_NAME_ARRAY = 0,
    GPUOPS_NAME_BUNDLE = 1,
    GPUOPS_NAME_FUNCTION = 2,
    GPUOPS_NAME_COLUMN = 3, /* of a collection */
    GPUOPS_NAME_COLLECTION = 4,
    GPUOPS_NAME_SHARED = 5, /* see gpuops_shared_open */
} gpuops_name_kind;

/* A snapshot's kind, or a named array's as of the last open or view. */
GPUOPS_API gpuops_name_kind gpuops_array_kind(const gpuops_array *array);

typedef struct gpuops_store_options {
    size_t size;
    gpuops_store_mode mode;
    const gpuops_value *rows; /* GPUOPS_SET: the numbers of the rows to overwrite */
    /* The device arrays among the values are given up, which spares a put its copy. They report
     * GPUOPS_GONE afterwards, and are still to be freed. */
    bool take;
    /* Null, or one for each value: the generation that its name must have, or 0 if the name must
     * not exist. Otherwise the store fails with GPUOPS_CHANGED. */
    const uint64_t *if_generations;
    const gpuops_name_kind *kinds; /* a put: null for plain arrays, or one for each value */
    bool temporary;                /* a put: the names are never saved, until they are removed */
} gpuops_store_options;

/* Stores each value under its name, all or none. An append sets *first_row, unless it is null. */
GPUOPS_API gpuops_status gpuops_store(gpuops_connection *connection, const gpuops_value *values,
                                      size_t count, const gpuops_store_options *options,
                                      int64_t *first_row);
/* `audience` is "none", "all" or "group:GROUP". */
GPUOPS_API gpuops_status gpuops_share(gpuops_connection *connection, const char *name,
                                      const char *audience);
GPUOPS_API gpuops_status gpuops_remove(gpuops_connection *connection, const char *name);
/* Waits until every change that was acknowledged before the call, to anyone, is on disk. */
GPUOPS_API gpuops_status gpuops_sync(gpuops_connection *connection);

/* Bundles and functions */

typedef struct gpuops_definition {
    size_t size;
    const gpuops_value *arrays; /* memory or arrays, each with its key as its name */
    size_t array_count;
    const char *expression; /* null for a plain bundle */
    const char *const *parameters;
    size_t parameter_count;
    const char *const *results; /* optional: a name for each */
    size_t result_count;
} gpuops_definition;

/* Both are puts, and cannot be deferred. Of the options, `take` and `kinds` are not read. */
GPUOPS_API gpuops_status gpuops_define(gpuops_connection *connection, const char *name,
                                       const gpuops_definition *definition,
                                       const gpuops_store_options *options);
/* `path` is one safetensors file. The device needs room for it twice, during the call. */
GPUOPS_API gpuops_status gpuops_load(gpuops_connection *connection, const char *name,
                                     const char *path, const gpuops_store_options *options);
/* Like gpuops_eval, for a named function. Arguments with no name go by position, and come first. */
GPUOPS_API gpuops_status gpuops_call(gpuops_connection *connection, const char *name,
                                     const gpuops_value *args, size_t arg_count,
                                     gpuops_value *results, size_t result_count,
                                     const gpuops_job_options *options);

/* Collections: columns of equal length, one of them a unique key. They are shared and removed like
 * any name. Text is u8 whose last axis has the column's length: UTF-8, padded with zeroes. */

typedef struct gpuops_column {
    const char *name;
    const int64_t *shape; /* of one record's value */
    uint32_t rank;
    gpuops_dtype dtype;
    bool is_text; /* with GPUOPS_U8, and a shape of one length */
} gpuops_column;

typedef struct gpuops_collection_info {
    const gpuops_column *columns; /* the key first; valid until the next call */
    size_t column_count;
    int64_t length;
} gpuops_collection_info;

typedef struct gpuops_collection_options {
    size_t size;
    bool temporary;  /* to create or put: it is never saved */
    bool no_sync;    /* to create, put, upsert or delete: do not wait for the disk */
    bool missing_ok; /* to get: leave out the keys that have no record, in place of failing */
} gpuops_collection_options;

/* Describes the collection in *info, unless that is null. With columns, of which the first is the
 * key, it creates the collection if there is none, and fails with GPUOPS_EXISTS if it has others.
 */
GPUOPS_API gpuops_status gpuops_collection_open(gpuops_connection *connection, const char *name,
                                                const gpuops_column *columns, size_t count,
                                                const gpuops_collection_options *options,
                                                gpuops_collection_info *info);
/* Makes the name a collection of just these records, in one transaction, and in place of any
 * collection that it was. Each value is a column, by name, and the first is the key. `is_text` is
 * null, or has a flag for each. Device arrays are given up, as by gpuops_store with `take`. */
GPUOPS_API gpuops_status gpuops_collection_put(gpuops_connection *connection, const char *name,
                                               const gpuops_value *values, const bool *is_text,
                                               size_t count,
                                               const gpuops_collection_options *options);
/* Adds records, all or none, which replace any with the same keys. There is a value for each
 * column, by name, with one row or several. */
GPUOPS_API gpuops_status gpuops_collection_upsert(gpuops_connection *connection, const char *name,
                                                  const gpuops_value *values, size_t count,
                                                  const gpuops_collection_options *options);
/* Sets *deleted, unless it is null, to how many of the keys had a record. */
GPUOPS_API gpuops_status gpuops_collection_delete(gpuops_connection *connection, const char *name,
                                                  const gpuops_view *keys,
                                                  const gpuops_collection_options *options,
                                                  int64_t *deleted);
/* Sets one of `arrays` for each column: a new device array, with a row for each key. */
GPUOPS_API gpuops_status gpuops_collection_get(gpuops_connection *connection, const char *name,
                                               const gpuops_view *keys, const char *const *columns,
                                               size_t count,
                                               const gpuops_collection_options *options,
                                               gpuops_array **arrays);
/* Searches a column. results[0] gets f32 scores, and each further result the column that its
 * `name` says. results[1] is for the key, and needs no name. In `where`, a variable with no value
 * is a column, and a `bias` is a column's name, given by gpuops_named. With fewer than `k`
 * candidates, the rest have the score -inf (inf for l2) and stand for no record. */
GPUOPS_API gpuops_status gpuops_collection_search(gpuops_connection *connection, const char *name,
                                                  const char *column, const gpuops_value *queries,
                                                  uint32_t k, gpuops_value *results, size_t count,
                                                  const gpuops_search_options *options);

/* Loans: an array's device memory, for a process that uses CUDA itself */

typedef struct gpuops_loan {
    const char *device; /* the GPU's UUID; empty on the CPU backend, whose slabs are for mmap */
    uint64_t id;        /* the same for loans of the same slabs */
    size_t slab_count;
    const int *slabs; /* descriptors for cuMemImportFromShareableHandle, to be mapped end to end */
    const uint64_t *slab_sizes;
    uint64_t offset;  /* of the first element */
    gpuops_view view; /* with no `data` */
} gpuops_loan;

/* Borrows a device array or one of this uid's names, or with a `key` one array of a named bundle.
 * The loan outlives them, and the connection. */
GPUOPS_API gpuops_status gpuops_borrow(gpuops_connection *connection, const gpuops_value *array,
                                       const char *key, gpuops_loan **loan);
/* On any thread, once the slabs are unmapped. */
GPUOPS_API void gpuops_loan_end(gpuops_loan *loan);

/* Users' kernels */

typedef struct gpuops_file {
    const char *name; /* as messages show it, and as #include spells it */
    const void *data;
    size_t size;
} gpuops_file;

typedef struct gpuops_source {
    size_t size;
    gpuops_file code; /* CUDA C, PTX or cubin, told apart by content */
    const gpuops_file *headers;
    size_t header_count;
    const char *const *defines; /* "NAME" or "NAME=VALUE" */
    size_t define_count;
    bool trusted; /* code.name is a file in the operator's folder of trusted kernels */
} gpuops_source;

typedef enum gpuops_format {
    GPUOPS_PTX = 0,
    GPUOPS_CUBIN = 1,
} gpuops_format;

/* `kernel` is its name as the source spells it: "add", "gemm<16>". */
GPUOPS_API gpuops_status gpuops_kernel_load(gpuops_connection *connection,
                                            const gpuops_source *source, const char *kernel,
                                            gpuops_program **program);
/* The dtype of a kernel's parameter, or of what it points to; 0 where that is not known. */
GPUOPS_API gpuops_dtype gpuops_kernel_parameter(const gpuops_program *program, size_t index);
/* `arch` is like "sm_90"; null for the daemon's GPU. *image is valid until the next call. */
GPUOPS_API gpuops_status gpuops_compile(gpuops_connection *connection, const gpuops_source *source,
                                        gpuops_format format, const char *arch, const void **image,
                                        size_t *size);

/* Modules: a source that is compiled once, with all of its kernels and variables */

/* A __constant__ or __device__ variable. One of a type that is not known is described as bytes. */
typedef struct gpuops_variable {
    const char *name;
    const int64_t *shape;
    uint32_t rank;
    gpuops_dtype dtype;
} gpuops_variable;

typedef struct gpuops_module_info {
    const char *const *kernels;
    size_t kernel_count;
    const gpuops_variable *variables;
    size_t variable_count;
} gpuops_module_info;

GPUOPS_API gpuops_status gpuops_module_load(gpuops_connection *connection,
                                            const gpuops_source *source, gpuops_module **module);
/* Valid until the module is freed. */
GPUOPS_API const gpuops_module_info *gpuops_module_contents(const gpuops_module *module);
/* Like gpuops_kernel_load, with no compilation. The program may outlive the module. */
GPUOPS_API gpuops_status gpuops_module_kernel(gpuops_module *module, const char *kernel,
                                              gpuops_program **program);
/* Copies each value to the start of the variable of its name. */
GPUOPS_API gpuops_status gpuops_module_set(gpuops_module *module, const gpuops_value *values,
                                           size_t count);
/* Fills each value, which is memory or an array, from the start of the variable of its name. */
GPUOPS_API gpuops_status gpuops_module_get(gpuops_module *module, const gpuops_value *values,
                                           size_t count);
GPUOPS_API void gpuops_module_free(gpuops_module *module);

/* Sequences: launches that run in order, as one job */

typedef struct gpuops_launch {
    gpuops_program *kernel;
    const gpuops_value *args;
    size_t arg_count;
    uint32_t grid[3]; /* a y or z of 0 means 1 */
    uint32_t block[3];
    uint32_t shared_bytes;
} gpuops_launch;

/* Like gpuops_run and gpuops_submit, for 1 to 64 launches. Each sees what the earlier ones wrote.
 * Of the options, only the priority and the deadline are read. */
GPUOPS_API gpuops_status gpuops_sequence_run(gpuops_connection *connection,
                                             const gpuops_launch *launches, size_t count,
                                             const gpuops_job_options *options);
GPUOPS_API gpuops_status gpuops_sequence_submit(gpuops_connection *connection,
                                                const gpuops_launch *launches, size_t count,
                                                const gpuops_job_options *options,
                                                gpuops_job **job);

#ifdef __cplusplus
}
#endif

#endif
