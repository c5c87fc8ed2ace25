/* A large save: each part in turn is read a piece at a time, while workers write the last ones. */
#include "server/catalog/save_stages.h"
#include "server/memory/staging.h"

enum {
    PIECE_BYTES = 2 << 20
};

static enum job_state await_task(struct save *save, job_stage *then) {
    return job_wait(&save->job, &save->task_ended, "the disk", then);
}

static job_stage read_piece;

static enum job_state write_staged_piece(struct job *job) {
    struct save *save = save_of(job);
    struct part *part = &save->parts[save->current];
    uint64_t start = save->done, position = part->change.stored.length;
    uint64_t size = MIN(selection_bytes(&part->selection) - start, (uint64_t)PIECE_BYTES);
    struct extent_writer counter = {.position = position, .fd = -1};
    selection_write(&part->selection, start, (uint8_t *)(uintptr_t)save->staging->address, size,
                    &counter);
    part->change.stored.length = counter.position;
    save->done += size;
    return save_write_piece(save, start, size, position) ? read_piece(job) : JOB_DONE;
}

static enum job_state end_part(struct job *job) {
    struct save *save = save_of(job);
    if (save->task_count)
        return await_task(save, end_part);
    if (save->failure.status || !save_sync_file(save))
        return JOB_DONE;
    save->current++;
    return save_stream_parts(job);
}

/* Once its bytes are read, nothing that happens to a name matters to the save. */
static void end_reading(struct save *save, struct part *part) {
    if (!save->is_rewrite) {
        part->was_overwritten = part->replica->was_overwritten && !part->is_safe;
        part->replica->is_read_in_place = false;
    }
    save_drop_memory(save, part);
    lock_release(save->catalog, &part->lock);
}

static enum job_state read_piece(struct job *job) {
    struct save *save = save_of(job);
    struct part *part = &save->parts[save->current];
    uint64_t size = MIN(selection_bytes(&part->selection) - save->done, (uint64_t)PIECE_BYTES);
    if (save->failure.status)
        return JOB_DONE;
    if (!size) {
        end_reading(save, part);
        return end_part(job);
    }
    /* All that is written from here on would be of no use. */
    if (!part->is_safe && part->replica->was_overwritten && !save_copy_of(save, part)->dirty.tail)
        return job_fail(job, GPUOPS_CANCELLED, "overwritten");
    if (save->task_count >= (save->done ? WRITES_AT_ONCE : 1))
        return await_task(save, read_piece);
    uint64_t numbers = round_up(size, OPERAND_ALIGNMENT);
    if (!staging_alloc(job->queue->account, numbers + selection_index_bytes(&part->selection, size),
                       &save->staging, &job->error))
        return JOB_DONE;
    if (!save->staging)
        return job_wait(job, staging_queue(save->catalog->allocator), "staging", read_piece);
    if (part->set_aside)
        save_add_copy(save, part->set_aside, save->done, save->staging, 0, size);
    else
        save_add_read(save, part, save->done, size, save->staging, 0, numbers);
    return save_run_steps(save, write_staged_piece);
}

enum job_state save_stream_parts(struct job *job) {
    struct save *save = save_of(job);
    if (save->task_count)
        return await_task(save, save_stream_parts);
    while (save->current < save->count && !selection_bytes(&save->parts[save->current].selection))
        end_reading(save, &save->parts[save->current++]);
    save->done = 0;
    return save->current < save->count && !save->failure.status && save_open_file(save)
               ? read_piece(job)
               : JOB_DONE;
}
