/* Set. The new rows go to a redo slab; new readers are held off until the present ones have ended;
 * the redo is committed and applied. A daemon that restores a redo applies it again.
 *
 * Where a reader takes long, the set goes to a copy of the array instead, and commits like a put.
 */
#include "kernels/scalar.h"
#include "server/base/timer.h"
#include "server/catalog/snapshot.h"
#include "server/catalog/transaction.h"

#include <inttypes.h>
#include <string.h>

enum {
    COPY_AFTER_MS = 50,
    GIVE_UP_AFTER_MS = 5000,
};

static int64_t *row_numbers(const struct transaction *transaction) {
    return (int64_t *)(uintptr_t)array_address(&transaction->row_numbers);
}

static void add_redo_step(struct transaction *transaction, const struct version *array,
                          const struct contents *contents) {
    struct step *step = transaction_step(transaction, STEP_SCATTER);
    *step = redo_step(&contents->type, contents->redo_rows);
    step->scatter.table.buffer = transaction->buffer_count;
    step->scatter.source.buffer = step->scatter.indices.buffer = transaction->buffer_count + 1;
    transaction->buffers[transaction->buffer_count++] = array->buffer.address;
    transaction->buffers[transaction->buffer_count++] = contents->redo->buffer.address;
}

static void hold_readers(struct transaction *transaction, bool held) {
    for (size_t i = 0; i < transaction->count; i++)
        transaction->updates[i].entry->held = held;
    if (!held)
        wait_queue_wake(&transaction->catalog->set_ended);
}

static enum job_state commit_without_redo(struct job *job) {
    struct transaction *transaction = job->transaction;
    for (size_t i = 0; i < transaction->count; i++) {
        struct update *update = &transaction->updates[i];
        if (update->next.redo != update->entry->contents.redo)
            version_discard(update->next.redo);
        update->next.redo = NULL;
    }
    transaction_commit(transaction);
    return transaction->after_set(job);
}

/* The steps are prepared first, because once the redo is committed there is no way back. */
static enum job_state apply_in_place(struct transaction *transaction) {
    struct job *job = transaction->job;
    for (size_t i = 0; i < transaction->count; i++)
        if (transaction->updates[i].next.redo)
            add_redo_step(transaction, transaction->updates[i].next.version,
                          &transaction->updates[i].next);
    if (!transaction->step_count)
        return commit_without_redo(job);
    if (!executable_new(transaction->catalog->allocator->backend, transaction->steps,
                        transaction->step_count, &transaction->executable, &job->error))
        return JOB_DONE;
    executable_try_express(transaction->executable, NO_TEMPORARIES);
    transaction_commit(transaction);
    return job_run(job, transaction->executable, transaction->buffers, commit_without_redo);
}

/* A new version, such as the head that a compaction puts beside its set, has no readers. */
static bool needs_copy(const struct update *update) {
    return update->next.version == update->entry->contents.version;
}

/* All or none, and a failure is no error: the readers may yet end. */
static bool make_copies(struct transaction *transaction) {
    struct version *copies[MAX_ARGUMENTS] = {0};
    struct error unused;
    bool made = true;
    job_begin_allocating(transaction->job);
    for (size_t i = 0; made && i < transaction->count; i++)
        made =
            !needs_copy(&transaction->updates[i]) ||
            version_new(transaction->catalog, transaction->job->queue->account,
                        array_type_bytes(&transaction->updates[i].next.type), &copies[i], &unused);
    job_end_allocating(transaction->job);
    for (size_t i = 0; i < transaction->count; i++) {
        struct contents *next = &transaction->updates[i].next;
        if (!made || !copies[i]) {
            version_discard(copies[i]);
            continue;
        }
        struct array old = {.buffer = &next->version->buffer, .type = next->type};
        transaction_fill(transaction, &old, copies[i], array_type_bytes(&old.type));
        if (next->redo)
            add_redo_step(transaction, copies[i], next);
        next->version = copies[i];
    }
    return made;
}

static void on_timer(evutil_socket_t unused, short what, void *readers_gone) {
    (void)unused, (void)what;
    wait_queue_wake(readers_gone);
}

static enum job_state await_readers(struct job *job) {
    struct transaction *transaction = job->transaction;
    transaction_stop_watching(transaction);
    size_t busy = 0;
    while (busy < transaction->count &&
           !version_has_readers(transaction->updates[busy].next.version))
        busy++;
    if (busy == transaction->count)
        return apply_in_place(transaction);
    uint64_t waited_ms = (now_ns() - transaction->held_ns) / MILLISECOND;
    if (waited_ms >= COPY_AFTER_MS && transaction->may_copy) {
        transaction->may_copy = false;
        if (make_copies(transaction)) {
            hold_readers(transaction, false);
            return transaction_run(transaction, commit_without_redo);
        }
        /* A job ends by itself, but a client may keep a snapshot for ever. */
        for (size_t i = 0; i < transaction->count; i++)
            snapshots_revoke(transaction->catalog, transaction->updates[i].entry);
        return await_readers(job);
    }
    if (waited_ms >= GIVE_UP_AFTER_MS && transaction->if_readers_stay)
        return transaction->if_readers_stay(job);
    if (waited_ms >= GIVE_UP_AFTER_MS)
        return job_fail(
            job, GPUOPS_LIMIT,
            "a job has been reading @%s for %d s, and there is no room to set the rows in "
            "a copy: nothing was changed",
            transaction->targets[busy].key.name, GIVE_UP_AFTER_MS / 1000);
    transaction->timer = evtimer_new(transaction->events, on_timer, &transaction->readers_gone);
    if (!transaction->timer)
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    uint64_t due_ms = transaction->may_copy ? COPY_AFTER_MS : GIVE_UP_AFTER_MS;
    timer_set(transaction->timer, (due_ms - waited_ms) * MILLISECOND);
    transaction->watched = transaction->updates[busy].next.version;
    version_watch(transaction->watched, &transaction->readers_gone);
    return job_wait(job, &transaction->readers_gone, "readers", await_readers);
}

enum job_state transaction_apply_set(struct transaction *transaction, job_stage *then) {
    hold_readers(transaction, true);
    transaction->held_ns = now_ns();
    transaction->may_copy = true;
    transaction->after_set = then;
    return await_readers(transaction->job);
}

void transaction_end_set(struct transaction *transaction) {
    hold_readers(transaction, false);
    executable_free(transaction->executable);
    transaction->executable = NULL;
    transaction->step_count = transaction->buffer_count = 0;
}

/* In place, so from the end. A negative number counts from the last row. */
static bool widen_row_numbers(struct transaction *transaction, int64_t length,
                              struct error *error) {
    gpuops_dtype dtype = transaction->row_numbers.type.dtype;
    int64_t *rows = row_numbers(transaction);
    for (int64_t i = transaction->row_numbers.type.shape[0] - 1; i >= 0; i--) {
        union scalar given = scalar_load(dtype, rows, i);
        bool from_end = dtype_is_signed(dtype) && given.i < 0;
        if (from_end ? given.i < -length : given.u >= (uint64_t)length)
            return fail(error, GPUOPS_INVALID,
                        "row %s%" PRIu64 " is out of range: @%s has %" PRId64 " rows",
                        from_end ? "-" : "", from_end ? 0 - given.u : given.u,
                        transaction->targets[0].key.name, length);
        int64_t row = from_end ? given.i + length : given.i;
        memcpy(&rows[i], &row, sizeof row);
    }
    transaction->row_numbers.type.dtype = GPUOPS_I64;
    return true;
}

/* The last mention of a row wins, as in NumPy. Earlier ones become `length`, which scatter skips.
 */
static bool skip_repeats(int64_t *rows, int64_t count, int64_t length, struct error *error) {
    int bits = 65 - __builtin_clzll((uint64_t)count);
    int64_t *seen = calloc((size_t)1 << bits, sizeof *seen);
    if (!seen)
        return fail_no_memory(error);
    /* A multiplier that the client cannot know, so that it cannot choose rows that collide. */
    uint64_t multiplier = now_ns() * 0x9e3779b97f4a7c15 | 1, mask = ((uint64_t)1 << bits) - 1;
    for (int64_t i = count - 1; i >= 0; i--) {
        uint64_t mixed = (uint64_t)rows[i] * multiplier;
        uint64_t place = (mixed ^ mixed >> 32) * multiplier >> (64 - bits);
        while (seen[place] && seen[place] != rows[i] + 1)
            place = (place + 1) & mask;
        if (seen[place])
            rows[i] = length;
        else
            seen[place] = rows[i] + 1;
    }
    free(seen);
    return true;
}

bool transaction_begin_redo(struct transaction *transaction, size_t index) {
    struct error *error = &transaction->job->error;
    struct contents *next = &transaction->updates[index].next;
    uint64_t count = (uint64_t)transaction->row_numbers.type.shape[0],
             offset = redo_data_offset(count), bytes;
    next->revision = 0;
    next->generation++;
    transaction->updates[index].rows = row_numbers(transaction);
    transaction->updates[index].row_count = count;
    if (!count || !bytes_per_row(&next->type))
        return true;
    if (__builtin_mul_overflow(count, bytes_per_row(&next->type), &bytes) ||
        bytes > MAX_ARRAY_BYTES)
        return fail(error, GPUOPS_LIMIT, "the rows of one set may take %s",
                    size_text(MAX_ARRAY_BYTES).text);
    job_begin_allocating(transaction->job);
    bool made = version_new(transaction->catalog, transaction->job->queue->account, offset + bytes,
                            &next->redo, error);
    job_end_allocating(transaction->job);
    if (!made)
        return false;
    next->redo_rows = count;
    transaction_copy(transaction, &transaction->row_numbers, next->redo, 0,
                     count * sizeof(int64_t));
    return true;
}

bool transaction_check_row_numbers(struct transaction *transaction) {
    struct error *error = &transaction->job->error;
    int64_t length = transaction->updates[0].next.type.shape[0];
    return widen_row_numbers(transaction, length, error) &&
           skip_repeats(row_numbers(transaction), transaction->row_numbers.type.shape[0], length,
                        error);
}

bool transaction_stage_set(struct transaction *transaction) {
    for (size_t i = 0; i < transaction->count; i++) {
        const struct contents *next = &transaction->updates[i].next;
        if (!transaction_begin_redo(transaction, i))
            return false;
        if (next->redo)
            transaction_write_rows(transaction, i, (int64_t)next->redo_rows, next->redo,
                                   redo_data_offset(next->redo_rows));
    }
    return true;
}
