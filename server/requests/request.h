/* A request: a job with a message and a reply. A handler is its first stage. */
#pragma once

#include "gpuops.pb-c.h"
#include "proto/arena.h"
#include "proto/lane.h"
#include "server/requests/client.h"

struct contents;

struct request {
    struct client *client;
    uint32_t id;
    int route;
    int descriptor; /* that came with it, or -1; closed at the end unless taken */
    bool descriptor_is_charged;
    uint64_t arrived_ns;
    size_t queued_bytes; /* its part of the client's */
    bool is_compact;     /* it came in the form of compact.h, and a Run's reply may go so */
    struct job job;

    const Gpuops__Request *message;
    Gpuops__Reply reply;      /* sent at the end; on failure, its `text` joins the message */
    void *state;              /* the handler's */
    struct bundles *bundles;  /* see bundles.h */
    struct cleanup *cleanups; /* a stack: see request_add_cleanup */
    uint64_t inline_bytes;
    struct wait_queue *blocked_on; /* what failed may work once this is woken */
    const char *blocked_reason;
    bool lacks_staging;
    job_stage *after_staging;
    struct arena arena, arena_at_start;
    _Alignas(ARENA_ALIGNMENT) char first_bytes[4096];
};

static inline struct request *request_of(struct job *job) {
    return CONTAINER_OF(job, struct request, job);
}

/* These set job.error when they fail. Memory and references last until the request ends. */

/* Zeroed. */
void *request_alloc(struct request *request, size_t count, size_t size);
/* Pushes a call of undo(object). The calls are made last first, when the request ends (after its
 * reply is packed) or starts over. On failure, this one is made at once. */
bool request_add_cleanup(struct request *request, void (*undo)(void *object), void *object);
/* Pushes the drop of the caller's reference. */
bool request_keep(struct request *request, struct buffer *buffer);
/* Drops the buffers that were kept since the last other cleanup was pushed. */
void request_drop_buffers(struct request *request);
/* Pushes the release of a task, and starts it. */
bool request_start_task(struct request *request, enum task_kind kind, struct task *task);
/* The array that a value stands for, from `data` (copied to staging), `array`, `region` or `named`.
 * Bind all of a job's arrays in one stage, so that it sees one snapshot. */
bool request_array(struct request *request, const Gpuops__Value *value, struct array *array);
/* Likewise, and gives its bytes. */
bool request_sized_array(struct request *request, const Gpuops__Value *value, struct array *array,
                         uint64_t *size);
/* request_array for `named`, which may also be a bundle. *contents is valid within this stage. */
bool request_named(struct request *request, const Gpuops__Value *value, struct array *array,
                   const struct contents **contents);
/* The two parts of that: `data` of that type, and `size` bytes of a value's region. */
bool request_stage_data(struct request *request, const ProtobufCBinaryData *data,
                        const struct array_type *type, struct array *array);
bool request_region_part(struct request *request, const Gpuops__Value *value, uint64_t size,
                         struct array *array);
/* The name's entry, if the client may start to read it now. */
const struct entry *request_readable_entry(struct request *request, const char *name);
/* Likewise, but it may be a collection. */
const struct entry *request_readable_name(struct request *request, const char *name);
/* A new array in staging, which the daemon can read and write. */
bool request_staged_array(struct request *request, const struct array_type *type,
                          struct array *array);
bool request_device_array(struct request *request, const struct array_type *type,
                          struct array *array);
/* Marks a failure as one that may not come again once the queue is woken. Gives false. */
bool request_block(struct request *request, struct wait_queue *queue, const char *reason);
/* Likewise for an allocation, if freed memory is on its way back. */
bool request_block_on_memory(struct request *request);
/* What a stage returns after one of those has failed. If the request is blocked (staging is full, a
 * `set` holds readers off), it is undone, waits, and starts over. So a handler binds its arrays
 * before it changes anything. */
enum job_state request_restart_or_fail(struct request *request);
/* Undoes the request and starts it over, at once. */
enum job_state request_start_over(struct request *request);
/* After staging_alloc found no room, for a request that holds none. */
enum job_state request_await_staging(struct request *request, job_stage *again);

/* Adds a value to the reply, with the type's dtype and shape if one is given. */
Gpuops__Value *request_reply_value(struct request *request, const struct array_type *type);

/* For dispatch.c, request.c and server.c. */
job_stage request_dispatch;
void request_clean_up(struct request *request);
void requests_free_spares(struct server *server);
void loans_close(struct server *server);

/* Whether it is a Run that changes no name: see job_let_next_start. */
bool run_may_start_early(const Gpuops__Request *message);

/* The handlers. Each finds its message in request_of(job)->message. */
job_stage handle_hello, handle_open_lane, handle_release_request;   /* session.c */
job_stage handle_new_array, handle_copy, handle_add_region;         /* arrays.c */
job_stage handle_prepare, handle_run;                               /* run.c */
job_stage handle_query;                                             /* query.c */
job_stage handle_store;                                             /* store.c */
job_stage handle_share, handle_remove;                              /* named.c */
job_stage handle_describe;                                          /* listing.c */
job_stage handle_open_collection, handle_put_collection;            /* collections.c */
job_stage handle_upsert, handle_delete_records, handle_get_records; /* records.c */
job_stage handle_sync;                                              /* sync.c */
job_stage handle_borrow, handle_open_shared;                        /* loans.c */
job_stage handle_snapshot;                                          /* snapshots.c */
job_stage handle_load_kernel, handle_launch, handle_compile;
