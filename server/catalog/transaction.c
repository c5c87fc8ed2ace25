/* What every change to names goes through. */
#include "server/catalog/transaction.h"

#include "server/engine/engine.h"
#include "server/memory/pool.h"

#include <inttypes.h>
#include <string.h>

enum {
    /* A set's row numbers, its rows, and the check on their conversion. */
    STEPS_FOR_EACH_NAME = 3
};

bool transaction_begin(struct job *job, struct catalog *catalog, const struct identity *who,
                       struct event_base *events, size_t writes, size_t reads) {
    if (writes == 0 || writes > MAX_ARGUMENTS)
        return fail(&job->error, writes ? GPUOPS_LIMIT : GPUOPS_INVALID,
                    "a store changes 1 to %d names, not %zu", MAX_ARGUMENTS, writes);
    size_t steps = STEPS_FOR_EACH_NAME * writes;
    struct transaction *made;
    size_t zeroed = sizeof *made + writes * (sizeof *made->targets + sizeof *made->updates);
    if (!(made = malloc(zeroed + (writes + reads) * sizeof *made->locks +
                        steps * (sizeof *made->steps + 2 * sizeof *made->buffers))))
        return fail_no_memory(&job->error);
    memset(made, 0, zeroed);
    *made = (struct transaction){
        .job = job, .catalog = catalog, .who = who, .events = events, .barrier = -1};
    made->targets = (struct target *)(made + 1);
    made->updates = (struct update *)(made->targets + writes);
    made->locks = (struct lock_request *)(made->updates + writes);
    made->steps = (struct step *)(made->locks + writes + reads);
    made->buffers = (uint64_t *)(made->steps + steps);
    job->transaction = made;
    return true;
}

/* Locks */

static void stop_waiting_for_locks(struct job *job) {
    job->transaction->waits_for_locks = false;
    job_resume(job);
}

static void count_grant(void *context) {
    struct transaction *transaction = context;
    if (++transaction->locks_granted == transaction->lock_count && transaction->waits_for_locks)
        stop_waiting_for_locks(transaction->job);
}

/* False if the transaction has that name already. */
static bool add_name(struct transaction *transaction, const struct name_key *key, bool written) {
    for (size_t i = 0; i < transaction->lock_count; i++)
        if (!memcmp(&transaction->locks[i].key, key, sizeof *key))
            return false;
    transaction->locks[transaction->lock_count++] = (struct lock_request){
        .key = *key, .exclusive = written, .on_grant = count_grant, .context = transaction};
    if (written)
        transaction->targets[transaction->count++].key = *key;
    return true;
}

bool transaction_add_write(struct transaction *transaction, const char *name, bool anyones) {
    struct error *error = &transaction->job->error;
    struct name_key key;
    return catalog_own_key(transaction->catalog, transaction->who, name, anyones, &key, error) &&
           (add_name(transaction, &key, true) ||
            fail(error, GPUOPS_INVALID, "@%s is changed twice in one request", key.name));
}

/* A bad name is reported when the job binds it. */
static void add_if_own(struct transaction *transaction, const char *name, bool written) {
    struct name_key key;
    struct error unused;
    if (catalog_own_key(transaction->catalog, transaction->who, name, false, &key, &unused))
        add_name(transaction, &key, written);
}

void transaction_add_read(struct transaction *transaction, const char *name) {
    add_if_own(transaction, name, false);
}

void transaction_add_write_in_place(struct transaction *transaction, const char *name) {
    add_if_own(transaction, name, true);
}

enum job_state transaction_lock(struct transaction *transaction, job_stage *then) {
    struct job *job = transaction->job;
    for (size_t i = 0; i < transaction->lock_count; i++)
        if (!lock_acquire(transaction->catalog, &transaction->locks[i]))
            return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    transaction->waits_for_locks = transaction->locks_granted < transaction->lock_count;
    return transaction->waits_for_locks
               ? job_park(job, "another change", stop_waiting_for_locks, then)
               : then(job);
}

bool transaction_check_generations(struct transaction *transaction, const uint64_t *generations) {
    struct error *error = &transaction->job->error, absence;
    for (size_t i = 0; i < transaction->count; i++) {
        const struct name_key *key = &transaction->targets[i].key;
        const struct entry *entry = catalog_find(transaction->catalog, key, &absence);
        if (!entry && absence.status != GPUOPS_NOT_FOUND) {
            *error = absence;
            return false;
        }
        if (!entry && generations[i])
            return fail(error, GPUOPS_CHANGED, "@%s has changed: it no longer exists", key->name);
        if (entry && entry->contents.generation != generations[i])
            return fail(error, GPUOPS_CHANGED,
                        "@%s has changed: its generation is %" PRIu64 ", not %" PRIu64, key->name,
                        entry->contents.generation, generations[i]);
    }
    return true;
}

bool transaction_find(struct transaction *transaction, bool create) {
    struct error *error = &transaction->job->error;
    for (size_t i = 0; i < transaction->count; i++) {
        const struct name_key *key = &transaction->targets[i].key;
        struct entry *entry = create ? catalog_claim(transaction->catalog, key, error)
                                     : catalog_find(transaction->catalog, key, error);
        if (!entry)
            return false;
        if (entry->contents.kind == GPUOPS_NAME_COLLECTION && !transaction->takes_collections)
            return fail(error, GPUOPS_INVALID,
                        "@%s is a collection: upsert or delete its records, or remove it first",
                        key->name);
        transaction->updates[i] = (struct update){.entry = entry, .next = entry->contents};
    }
    return true;
}

bool transaction_remove(struct transaction *transaction) {
    for (size_t i = 0; i < transaction->count; i++) {
        const struct name_key *key = &transaction->targets[i].key;
        struct entry *entry = catalog_look_up(transaction->catalog, key);
        if (!(entry && entry->unavailable) &&
            !(entry = catalog_find(transaction->catalog, key, &transaction->job->error)))
            return false;
        transaction->updates[i] = (struct update){.entry = entry};
    }
    return true;
}

bool transaction_write_in_place(struct transaction *transaction) {
    if (!transaction_find(transaction, false))
        return false;
    transaction->written_in_place = transaction->count > 0;
    for (size_t i = 0; i < transaction->count; i++)
        transaction->updates[i].is_written_in_place = true;
    /* From here on the disk's copy is out of date, also for a daemon that follows a crash. */
    if (transaction->count)
        catalog_commit(transaction->catalog, transaction->updates, transaction->count);
    return true;
}

/* Steps */

struct operand transaction_operand(struct transaction *transaction, const struct array *array) {
    transaction->buffers[transaction->buffer_count] = array_address(array);
    return array_operand(array, transaction->buffer_count++);
}

struct step *transaction_step(struct transaction *transaction, enum step_kind kind) {
    struct step *step = &transaction->steps[transaction->step_count++];
    *step = (struct step){.kind = kind};
    return step;
}

void transaction_copy(struct transaction *transaction, const struct array *source,
                      const struct version *target, uint64_t offset, uint64_t size) {
    if (!size)
        return;
    struct copy_step *copy = &transaction_step(transaction, STEP_COPY)->copy;
    if (source)
        copy->source = transaction_operand(transaction, source);
    transaction->buffers[transaction->buffer_count] = target->buffer.address;
    copy->target = (struct operand){transaction->buffer_count++, GPUOPS_U8, (int64_t)offset, false};
    copy->size = size;
}

/* The descriptor store */

static bool is_in_store(const struct version *version) {
    return !version || version->slabs_in_store == version->buffer.span->slab_count;
}

static void note_in_store(struct version *version) {
    if (version)
        version->slabs_in_store = version->buffer.span->slab_count;
}

static void end_barrier(struct transaction *transaction) {
    if (transaction->barrier_event)
        event_free(transaction->barrier_event);
    transaction->barrier_event = NULL;
    close_fd(&transaction->barrier);
}

static enum job_state after_barrier(struct job *job) {
    struct transaction *transaction = job->transaction;
    end_barrier(transaction);
    for (size_t i = 0; i < transaction->count; i++) {
        note_in_store(transaction->updates[i].next.version);
        note_in_store(transaction->updates[i].next.redo);
    }
    transaction->step_count = transaction->buffer_count = 0;
    return transaction->then(job);
}

static void stop_waiting_for_barrier(struct job *job) {
    end_barrier(job->transaction);
    job_resume(job);
}

static void on_barrier(evutil_socket_t unused, short what, void *context) {
    (void)unused;
    struct job *job = context;
    if (!(what & EV_READ))
        descriptor_store_explain_silence(&job->error);
    stop_waiting_for_barrier(job);
}

static enum job_state await_barrier(struct job *job) {
    struct transaction *transaction = job->transaction;
    if (transaction->barrier < 0)
        return after_barrier(job);
    struct timeval timeout = {.tv_sec = BARRIER_SECONDS};
    transaction->barrier_event =
        event_new(transaction->events, transaction->barrier, EV_READ, on_barrier, job);
    if (!transaction->barrier_event || event_add(transaction->barrier_event, &timeout))
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    return job_park(job, "the descriptor store", stop_waiting_for_barrier, after_barrier);
}

/* The commit charges what the names then take. */
static bool reserve_disk(struct transaction *transaction) {
    for (size_t i = 0; transaction->catalog->disk.is_enabled && i < transaction->count; i++) {
        struct update *update = &transaction->updates[i];
        const struct replica *replica = update->entry->replica;
        uint64_t bytes = update->next.version && !update->next.temporary
                             ? array_type_bytes(&update->next.type)
                             : 0;
        uint64_t more = bytes - MIN(bytes, replica->charged_bytes + update->reserved_bytes);
        /* A head grows by the rows that are deleted, and a delete must work at the quota. */
        if (update->next.kind == GPUOPS_NAME_COLLECTION)
            account_force(replica->account, RESOURCE_DISK, more);
        else if (more &&
                 !account_charge(replica->account, RESOURCE_DISK, more, &transaction->job->error))
            return false;
        update->reserved_bytes += more;
    }
    return true;
}

static void refund_disk(struct update *update) {
    account_refund(update->entry->replica->account, RESOURCE_DISK, update->reserved_bytes);
    update->reserved_bytes = 0;
}

static enum job_state run_after_clearing(struct job *job) {
    return transaction_run(job->transaction, job->transaction->after_clearing);
}

enum job_state transaction_run(struct transaction *transaction, job_stage *then) {
    struct job *job = transaction->job;
    if (!reserve_disk(transaction))
        return JOB_DONE;
    if (!list_is_empty(&job->uncleared_spans)) {
        transaction->after_clearing = then;
        return job_run_steps(job, transaction->steps, 0, transaction->buffers, run_after_clearing);
    }
    bool needs_barrier = false;
    for (size_t i = 0; i < transaction->count; i++) {
        const struct update *update = &transaction->updates[i];
        if (!version_send(update->next.version, &job->error) ||
            !version_send(update->next.redo, &job->error))
            return JOB_DONE;
        /* A new name may have no slab, but the catalog itself must have reached the store. */
        needs_barrier |= (!update->entry->contents.version && !transaction->then) ||
                         !is_in_store(update->next.version) || !is_in_store(update->next.redo);
    }
    if (needs_barrier && !descriptor_store_barrier(&transaction->barrier, &job->error))
        return JOB_DONE;
    transaction->then = then;
    return transaction->step_count ? job_run_steps(job, transaction->steps, transaction->step_count,
                                                   transaction->buffers, await_barrier)
                                   : await_barrier(job);
}

/* The end */

void transaction_commit(struct transaction *transaction) {
    transaction->job->committed = true;
    for (size_t i = 0; i < transaction->count; i++)
        if (transaction->targets[i].adopted)
            pool_detach(transaction->targets[i].source.buffer);
    catalog_commit(transaction->catalog, transaction->updates, transaction->count);
    for (size_t i = 0; i < transaction->count; i++) {
        transaction->updates[i].next = transaction->updates[i].entry->contents;
        refund_disk(&transaction->updates[i]);
    }
}

/* A set that was committed and then failed leaves torn arrays. Only a restore mends them. */
static void hand_over_if_torn(struct transaction *transaction, const struct entry *entry) {
    if (!entry->contents.redo)
        return;
    struct error cause;
    error_format(&cause, GPUOPS_DEVICE_FAILED, "a set of @%s could not be applied",
                 entry->key.name);
    engine_fail(transaction->job->queue->engine, &cause);
}

void transaction_stop_watching(struct transaction *transaction) {
    if (transaction->watched)
        version_unwatch(transaction->watched);
    if (transaction->timer)
        event_free(transaction->timer);
    transaction->watched = NULL;
    transaction->timer = NULL;
}

static void release_all(struct transaction *transaction) {
    end_barrier(transaction);
    transaction_stop_watching(transaction);
    executable_free(transaction->executable);
    buffer_drop(transaction->mask);
    buffer_drop(transaction->scratch);
    buffer_drop(transaction->staging);
    if (transaction->task)
        task_release(transaction->task);
    if (transaction->written_in_place) {
        for (size_t i = 0; i < transaction->count; i++)
            transaction->updates[i].next.generation++;
        transaction_commit(transaction);
    }
    for (size_t i = 0; i < transaction->count && transaction->updates[i].entry; i++) {
        struct update *update = &transaction->updates[i];
        hand_over_if_torn(transaction, update->entry);
        refund_disk(update);
        if (update->next.version != update->entry->contents.version)
            version_discard(update->next.version);
        if (update->next.redo != update->entry->contents.redo)
            version_discard(update->next.redo);
        if (transaction->held_ns)
            wait_queue_wake(&transaction->catalog->set_ended);
        update->entry->held = false;
        catalog_release(transaction->catalog, update->entry);
    }
    for (size_t i = 0; i < transaction->lock_count; i++)
        lock_release(transaction->catalog, &transaction->locks[i]);
}

static enum job_state await_disk(struct job *job) {
    struct transaction *transaction = job->transaction;
    bool is_pending = false;
    for (size_t i = 0; i < transaction->count && !job->error.status; i++)
        is_pending |= saver_await(transaction->catalog, transaction->waiter,
                                  &transaction->targets[i].key, &job->error) == DISK_PENDING;
    if (job->error.status)
        return JOB_DONE;
    return is_pending ? job_wait(job, &transaction->catalog->disk.progress, "the disk", await_disk)
                      : transaction->then(job);
}

enum job_state transaction_await_disk(struct transaction *transaction, job_stage *then) {
    release_all(transaction);
    transaction->is_released = true;
    transaction->waiter = saver_waiter(transaction->catalog);
    transaction->then = then;
    return await_disk(transaction->job);
}

void transaction_end(struct job *job) {
    if (job->transaction && !job->transaction->is_released)
        release_all(job->transaction);
    free(job->transaction);
    job->transaction = NULL;
}
