/* Set. The new rows go to a redo slab; new readers are held off until the present ones have ended;
 * the redo is committed and applied. A daemon that restores a redo applies it again.
 *
 * Where a reader takes long, the set goes to a copy of the array instead, and commits like a put.
 */
#include "kernels/scalar.h"
#include "server/requests/named_change.h"

#include <inttypes.h>
#include <string.h>

enum {
    MAX_SET_ROWS = MAX_INLINE_BYTES / sizeof(int64_t),
    COPY_AFTER_MS = 50,
    GIVE_UP_AFTER_MS = 5000,
};

static int64_t *row_numbers(const struct change *change) {
    return (int64_t *)(uintptr_t)array_address(&change->rows);
}

static void add_redo_step(struct change *change, const struct version *array,
                          const struct contents *contents) {
    struct step *step = change_step(change, STEP_SCATTER);
    *step = redo_step(&contents->type, contents->redo_rows);
    step->scatter.table.buffer = change->buffer_count;
    step->scatter.source.buffer = step->scatter.indices.buffer = change->buffer_count + 1;
    change->buffers[change->buffer_count++] = array->buffer.address;
    change->buffers[change->buffer_count++] = contents->redo->buffer.address;
}

static void hold_readers(struct change *change, bool held) {
    for (size_t i = 0; i < change->count; i++)
        change->updates[i].entry->held = held;
}

static enum job_state commit_without_redo(struct job *job) {
    struct change *change = change_of(job);
    for (size_t i = 0; i < change->count; i++) {
        struct update *update = &change->updates[i];
        if (update->next.redo != update->entry->contents.redo)
            version_discard(update->next.redo);
        update->next.redo = NULL;
    }
    change_commit(change);
    return finish_store(change);
}

/* The steps are prepared first, because once the redo is committed there is no way back. */
static enum job_state apply_in_place(struct change *change) {
    struct job *job = &change->request->job;
    for (size_t i = 0; i < change->count; i++)
        if (change->updates[i].next.redo)
            add_redo_step(change, change->updates[i].next.version, &change->updates[i].next);
    if (!change->step_count)
        return commit_without_redo(job);
    if (!routine_new(change->request->client->server->backend, change->steps, change->step_count,
                     &change->routine, &job->error))
        return JOB_DONE;
    change_commit(change);
    return job_run(job, change->routine, change->buffers, commit_without_redo);
}

/* All or none, and a failure is no error: the readers may yet end. */
static bool make_copies(struct change *change) {
    struct version *copies[MAX_ARGUMENTS] = {0};
    struct error unused;
    bool made = true;
    for (size_t i = 0; made && i < change->count; i++)
        made = version_new(change->catalog, change->request->client->account,
                           array_type_bytes(&change->updates[i].next.type), &copies[i], &unused);
    for (size_t i = 0; i < change->count; i++) {
        struct contents *next = &change->updates[i].next;
        if (!made) {
            version_discard(copies[i]);
            continue;
        }
        struct array old = {.buffer = &next->version->buffer, .type = next->type};
        change_copy(change, &old, copies[i], 0, array_type_bytes(&old.type));
        if (next->redo)
            add_redo_step(change, copies[i], next);
        next->version = copies[i];
    }
    return made;
}

static enum job_state await_readers(struct job *job) {
    struct change *change = change_of(job);
    size_t busy = 0;
    while (busy < change->count && !version_has_readers(change->updates[busy].next.version))
        busy++;
    if (busy == change->count)
        return apply_in_place(change);
    uint64_t waited_ms = (now_ns() - change->held_ns) / MILLISECOND;
    if (waited_ms >= COPY_AFTER_MS && change->may_copy) {
        change->may_copy = false;
        if (make_copies(change)) {
            hold_readers(change, false);
            return change_run(change, commit_without_redo);
        }
    }
    if (waited_ms >= GIVE_UP_AFTER_MS)
        return job_fail(
            job, GPUOPS_LIMIT,
            "a job has been reading @%s for %d s, and there is no room to set the rows in "
            "a copy: nothing was changed",
            change->targets[busy].key.name, GIVE_UP_AFTER_MS / 1000);
    return job_retry(job, "readers", await_readers);
}

static enum job_state after_staging(struct job *job) {
    struct change *change = change_of(job);
    if (!rows_fitted(change))
        return JOB_DONE;
    /* The rows may have come from these very arrays. */
    request_let_go(change->request);
    hold_readers(change, true);
    change->held_ns = now_ns();
    change->may_copy = true;
    return await_readers(job);
}

/* In place, so from the end. A negative number counts from the last row. */
static bool widen_row_numbers(struct change *change, int64_t length, struct error *error) {
    gpuops_dtype dtype = change->rows.type.dtype;
    int64_t *rows = row_numbers(change);
    for (int64_t i = change->rows.type.shape[0] - 1; i >= 0; i--) {
        union scalar given = scalar_load(dtype, rows, i);
        bool from_end = dtype_is_signed(dtype) && given.i < 0;
        if (from_end ? given.i < -length : given.u >= (uint64_t)length)
            return fail(error, GPUOPS_INVALID,
                        "row %s%" PRIu64 " is out of range: @%s has %" PRId64 " rows",
                        from_end ? "-" : "", from_end ? 0 - given.u : given.u,
                        change->targets[0].key.name, length);
        int64_t row = from_end ? given.i + length : given.i;
        memcpy(&rows[i], &row, sizeof row);
    }
    change->rows.type.dtype = GPUOPS_I64;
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

static bool stage_redo(struct change *change, size_t index, struct error *error) {
    struct contents *next = &change->updates[index].next;
    uint64_t count = (uint64_t)change->rows.type.shape[0], offset = redo_data_offset(count), bytes;
    next->revision = 0;
    next->generation++;
    if (!bytes_per_row(&next->type))
        return true;
    if (__builtin_mul_overflow(count, bytes_per_row(&next->type), &bytes) ||
        bytes > MAX_ARRAY_BYTES)
        return fail(error, GPUOPS_LIMIT, "the rows of one set may take %s",
                    size_text(MAX_ARRAY_BYTES).text);
    if (!version_new_redo(change->catalog, change->request->client->account, offset + bytes,
                          &next->redo, error)) {
        change->request->over_quota = true;
        return false;
    }
    next->redo_rows = count;
    change_copy(change, &change->rows, next->redo, 0, count * sizeof(int64_t));
    write_rows(change, index, (int64_t)count, next->redo, offset);
    return true;
}

static enum job_state stage_rows(struct job *job) {
    struct change *change = change_of(job);
    int64_t length = change->updates[0].next.type.shape[0];
    if (!widen_row_numbers(change, length, &job->error) ||
        !skip_repeats(row_numbers(change), change->rows.type.shape[0], length, &job->error))
        return JOB_DONE;
    for (size_t i = 0; i < change->count; i++)
        if (!stage_redo(change, i, &job->error))
            return request_failed(change->request);
    return change_run(change, after_staging);
}

static bool bind_row_numbers(struct change *change, struct array *given) {
    struct request *request = change->request;
    struct error *error = &request->job.error;
    if (!bind_value(request, request->message->store->rows, given))
        return false;
    uint64_t count = array_type_count(&given->type);
    if (given->type.rank > 1 || (count && !dtype_is_integer(given->type.dtype)))
        return fail(
            error, GPUOPS_INVALID, "row numbers are a vector of integers, not %s of shape %s",
            dtype_name(given->type.dtype), shape_text(given->type.rank, given->type.shape).text);
    if (count > MAX_SET_ROWS)
        return fail(error, GPUOPS_LIMIT, "one set may overwrite %d rows, not %" PRIu64,
                    MAX_SET_ROWS, count);
    struct array_type wide = {GPUOPS_I64, 1, {(int64_t)count}};
    if (!request_staged_array(request, &wide, &change->rows))
        return false;
    change->rows.type.dtype = given->type.dtype;
    return true;
}

enum job_state start_set(struct job *job) {
    struct change *change = change_of(job);
    struct array numbers;
    int64_t given = 0;
    if (!change_find_entries(change, false) || !bind_row_numbers(change, &numbers) ||
        !bind_rows(change, change->rows.type.shape[0], &given))
        return request_failed(change->request);
    int64_t count = change->rows.type.shape[0];
    if (given != count)
        return job_fail(job, GPUOPS_INVALID,
                        "%" PRId64 " rows are given for %" PRId64 " row numbers", given, count);
    if (count == 0)
        return finish_store(change);
    struct copy_step *copy = &change_step(change, STEP_COPY)->copy;
    copy->source = change_operand(change, &numbers);
    copy->target = change_operand(change, &change->rows);
    copy->size = array_type_bytes(&numbers.type);
    return change_run(change, stage_rows);
}
