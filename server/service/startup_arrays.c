/* What is done to named arrays at start: unfinished sets, collections, and the config's files. Each
 * is a job of the array's owner, which runs to its end before any client is served. */
#include "server/service/startup_arrays.h"

#include "proto/bundle_file.h"
#include "server/base/log.h"
#include "server/catalog/records.h"
#include "server/memory/staging.h"
#include "server/plan/bundle_header.h"

#include <errno.h>
#include <string.h>
#include <systemd/sd-daemon.h>

enum {
    /* How often a long load asks the service manager for more time. */
    REASSURE_BYTES = 256 << 20
};

struct startup_job {
    struct job job;
    const struct name_key *key; /* of a set */
    const struct preload *preload;
    FILE *file;
    struct npy_reader reader;
    struct bundle_file bundle; /* in place of those two, if it has a header */
    struct buffer *staging;
    uint64_t loaded_bytes;
};

static struct startup_job *startup_job_of(struct job *job) {
    return CONTAINER_OF(job, struct startup_job, job);
}

/* No other job runs, so it locks nothing. It has events of its own, since the daemon's would bring
 * in clients. */
bool run_startup_job(struct server *server, struct job *job, uid_t uid, const char *name,
                     job_stage *first) {
    if (server->engine.fatal_error.status) {
        job->error = server->engine.fatal_error;
        return false;
    }
    struct identity owner = {.uid = uid};
    struct account *account = allocator_account(&server->allocator, uid);
    struct job_queue queue;
    if (!account || !job_queue_init(&queue, &server->engine, account))
        return fail_no_memory(&job->error);
    struct event_base *events = event_base_new();
    if (!events)
        return fail_no_memory(&job->error);
    if (transaction_begin(job, server->catalog, &owner, events, COLLECTION_TARGETS, 0) &&
        (!name || transaction_add_write(job->transaction, name, false)))
        job_submit(&queue, job, 0, first, transaction_end);
    else
        transaction_end(job);
    while (queue.count) {
        server->engine.now_ns = now_ns();
        if (!engine_turn(&server->engine))
            usleep(20);
        event_base_loop(events, EVLOOP_NONBLOCK);
    }
    event_base_free(events);
    return !job->error.status;
}

/* By its key, since a column's name is not one that a request may give. */
static enum job_state finish_set(struct job *job) {
    job->transaction->targets[job->transaction->count++].key = *startup_job_of(job)->key;
    return transaction_find(job->transaction, false)
               ? transaction_apply_set(job->transaction, job_succeed)
               : JOB_DONE;
}

bool apply_redos(struct server *server, struct error *error) {
    for (struct entry *entry = server->catalog->entries; entry; entry = entry->hh.next) {
        if (!entry->contents.redo)
            continue;
        struct startup_job startup = {.key = &entry->key};
        if (!run_startup_job(server, &startup.job, entry->key.uid, NULL, finish_set)) {
            *error = startup.job.error;
            return false;
        }
        log_message(LOG_INFO, "finished a set of @%s/%s", entry->owner->name.text, entry->key.name);
    }
    return true;
}

static enum job_state open_collection(struct job *job) {
    struct buffer **staging = &startup_job_of(job)->staging;
    if (!staging_alloc(job->queue->account, SCHEMA_BYTES, staging, &job->error))
        return JOB_DONE;
    job->transaction->targets[0].source =
        (struct array){.buffer = *staging, .type.dtype = GPUOPS_U8};
    return open_restored_collection(job);
}

void open_collections(struct server *server) {
    /* The last daemon had their masks too, so no quota applies. */
    server->allocator.ignores_quotas = true;
    for (struct entry *entry = server->catalog->entries; entry; entry = entry->hh.next) {
        struct startup_job startup = {0};
        if (entry->contents.kind == GPUOPS_NAME_COLLECTION &&
            !run_startup_job(server, &startup.job, entry->key.uid, entry->key.name,
                             open_collection))
            log_message(LOG_ERR, "cannot open the collection @%s/%s: %s", entry->owner->name.text,
                        entry->key.name, startup.job.error.message);
        buffer_drop(startup.staging);
    }
    server->allocator.ignores_quotas = false;
}

static enum job_state load_next_piece(struct job *job) {
    struct startup_job *startup = startup_job_of(job);
    struct transaction *transaction = job->transaction;
    const struct update *update = transaction->updates;
    uint64_t offset = startup->loaded_bytes;
    uint64_t size = MIN(array_type_bytes(&update->next.type) - offset, MAX_INLINE_BYTES);
    if (!size) {
        transaction_commit(transaction);
        log_message(LOG_INFO, "loaded @%s/%s from %s", update->entry->owner->name.text,
                    update->entry->key.name, startup->preload->file);
        return JOB_DONE;
    }
    if (offset % REASSURE_BYTES == 0)
        sd_notify(false, "EXTEND_TIMEOUT_USEC=90000000");
    void *buffer = (void *)(uintptr_t)startup->staging->address;
    if (startup->bundle.header ? !bundle_file_read(&startup->bundle, buffer, size, &job->error)
                               : !npy_read(&startup->reader, buffer, size, &job->error))
        return JOB_DONE;
    struct array piece = {.buffer = startup->staging, .type.dtype = GPUOPS_U8};
    transaction_copy(transaction, &piece, update->next.version, offset, size);
    startup->loaded_bytes += size;
    return transaction_run(transaction, load_next_piece);
}

static bool open_array(struct startup_job *startup, struct target *target, struct error *error) {
    if (!(startup->file = fopen(startup->preload->file, "rbe")))
        return fail(error, GPUOPS_NOT_FOUND, "%s", strerror(errno));
    if (!npy_open(&startup->reader, startup->file, error))
        return false;
    target->source.type = startup->reader.type;
    return true;
}

static bool open_bundle(struct startup_job *startup, struct target *target, struct error *error) {
    struct bundle_file *file = &startup->bundle;
    struct bundle_header *header;
    if (!bundle_file_open(file, startup->preload->file, error) ||
        !bundle_file_lay_out(file, error) ||
        !bundle_header_parse(file->header, file->header_bytes, file->bytes, &header, error))
        return false;
    target->source.type = (struct array_type){GPUOPS_U8, 1, {(int64_t)file->bytes}};
    target->kind = bundle_header_kind(header);
    cached_drop(header);
    return true;
}

static enum job_state start_loading(struct job *job) {
    struct startup_job *startup = startup_job_of(job);
    struct transaction *transaction = job->transaction;
    const struct preload *preload = startup->preload;
    struct contents *next = &transaction->updates[0].next;
    if (!transaction_find(transaction, true) || next->version ||
        !audience_parse(preload->share[0] ? preload->share : "none", &next->audience, &job->error))
        return JOB_DONE;
    if (!(is_bundle_file(preload->file) ? open_bundle : open_array)(startup, transaction->targets,
                                                                    &job->error) ||
        !staging_alloc(job->queue->account, MAX_INLINE_BYTES, &startup->staging, &job->error))
        return JOB_DONE;
    /* No other job runs, so there was room. */
    transaction->targets[0].temporary = true;
    return transaction_put(transaction, 0, false) ? transaction_run(transaction, load_next_piece)
                                                  : JOB_DONE;
}

void load_listed_arrays(struct server *server) {
    const struct settings *settings = server->settings;
    for (const struct preload *preload = settings->preloads;
         preload < settings->preloads + settings->preload_count; preload++) {
        struct startup_job startup = {.preload = preload};
        if (!run_startup_job(server, &startup.job, preload->owner, preload->name, start_loading))
            log_message(LOG_ERR, "cannot load @%s from %s: %s", preload->name, preload->file,
                        startup.job.error.message);
        buffer_drop(startup.staging);
        npy_close(&startup.reader);
        bundle_file_close(&startup.bundle);
        if (startup.file)
            fclose(startup.file);
    }
}
