/* From the device to data files. */
#include "server/catalog/save.h"

#include "server/base/counters.h"
#include "server/memory/staging.h"

#include <fcntl.h>
#include <stdio.h>

enum {
    PIECE_BYTES = 2 << 20,
    WRITES_AT_ONCE = 3,
    /* A part takes a gather and a copy, which have five buffers between them. */
    PARTS_AT_ONCE = 16,
    STEPS_FOR_A_PART = 2,
    BUFFERS_FOR_A_STEP = 3,
    OPERAND_ALIGNMENT = 256,
    /* A data file is written anew once it is half as long again as its array, plus this. */
    SLACK_BYTES = 16 << 10,
    /* Up to this size, that is not worth doing in the background. */
    LARGEST_REWRITTEN_AT_ONCE = 1 << 20,
};

static struct save *save_of(struct job *job) {
    return CONTAINER_OF(job, struct save, job);
}

static struct file_copy *copy_of(const struct save *save, const struct part *part) {
    return save->is_compaction ? &part->replica->compacted : &part->replica->copy;
}

/* Files */

struct discarding {
    struct task task;
    int folder;
    uint64_t file;
    bool keep;
};

static void discard(struct task *task) {
    const struct discarding *discarding = CONTAINER_OF(task, struct discarding, task);
    struct file_name name = data_file_name(discarding->file);
    char kept[sizeof name + 8];
    snprintf(kept, sizeof kept, "%s.damaged", name.text);
    if (discarding->keep)
        renameat2(discarding->folder, name.text, discarding->folder, kept, RENAME_NOREPLACE);
    else
        unlinkat(discarding->folder, name.text, 0);
}

static void free_discarding(struct task *task) {
    free(CONTAINER_OF(task, struct discarding, task));
}

/* With no memory, it is left to the next start. */
void data_file_discard(struct disk *disk, uint64_t file, bool keep) {
    struct discarding *discarding = file ? malloc(sizeof *discarding) : NULL;
    if (!discarding)
        return;
    *discarding = (struct discarding){
        {.run = discard, .destroy = free_discarding}, disk->folder.fd, file, keep};
    task_start(TASK_DISK, &discarding->task);
    task_release(&discarding->task);
}

struct file_task {
    struct task task;
    struct save *save;
    const struct part *part;
    struct buffer *piece;
    uint64_t start, size, position;
    struct error error;
};

static struct file_task *file_task_of(struct task *task) {
    return CONTAINER_OF(task, struct file_task, task);
}

static void explain(struct file_task *task) {
    state_folder_fail(&task->save->catalog->disk.folder, "write",
                      data_file_name(task->part->change.stored.file).text, &task->error);
}

static int open_file(const struct save *save, const struct part *part, int flags) {
    return openat(save->catalog->disk.folder.fd, data_file_name(part->change.stored.file).text,
                  O_WRONLY | O_CLOEXEC | flags, 0600);
}

static void open_for_writing(struct task *base) {
    struct file_task *task = file_task_of(base);
    if ((task->save->fd = open_file(task->save, task->part, O_CREAT)) < 0)
        explain(task);
}

static void write_piece(struct task *base) {
    struct file_task *task = file_task_of(base);
    struct extent_writer writer = {task->part->change.stored.file, task->position, NULL,
                                   task->save->fd};
    if (!selection_write(&task->part->selection, task->start,
                         (uint8_t *)(uintptr_t)task->piece->address, task->size, &writer))
        explain(task);
    /* The disk starts now, so that no fsync, whoever's it is, finds gigabytes to write. The last
     * window is left, as a write to a page that is on its way may have to wait for it. */
    uint64_t first = task->position / WINDOW_BYTES, end = writer.position / WINDOW_BYTES;
    if (end > first && first >= WRITES_AT_ONCE)
        sync_file_range(writer.fd, (off_t)((first - WRITES_AT_ONCE) * WINDOW_BYTES),
                        (off_t)((end - first) * WINDOW_BYTES), SYNC_FILE_RANGE_WRITE);
}

static void sync_file(struct task *base) {
    struct file_task *task = file_task_of(base);
    if (fdatasync(task->save->fd) || fsync(task->save->catalog->disk.folder.fd))
        explain(task);
    close_fd(&task->save->fd);
}

/* Only to give the room back: what is past a file's length in the manifest never counts. */
static void cut_files_back(struct task *base) {
    struct save *save = file_task_of(base)->save;
    close_fd(&save->fd);
    for (const struct part *part = save->parts; part < save->parts + save->count; part++) {
        CLEANUP(close_fd) int fd = part->start ? open_file(save, part, 0) : -1;
        if (!part->start)
            unlinkat(save->catalog->disk.folder.fd, data_file_name(part->change.stored.file).text,
                     0);
        else if (fd >= 0 && ftruncate(fd, (off_t)part->start))
            continue;
    }
}

static void conclude(struct save *save);

static void end_file_task(struct task *base) {
    struct file_task *task = file_task_of(base);
    struct save *save = task->save;
    if (task->error.status && !save->failure.status)
        save->failure = task->error;
    buffer_drop(task->piece);
    free(task);
    wait_queue_wake(&save->task_ended);
    if (!--save->task_count && save->job_has_ended)
        conclude(save);
}

/* Takes the piece. */
static bool start_file_task(struct save *save, void (*run)(struct task *task),
                            struct file_task wanted) {
    struct file_task *task = malloc(sizeof *task);
    if (!task) {
        buffer_drop(wanted.piece);
        return fail_no_memory(&save->failure);
    }
    *task = wanted;
    task->task = (struct task){.run = run, .destroy = end_file_task};
    task->save = save;
    task->part = &save->parts[save->current];
    save->task_count++;
    task_start(TASK_DISK, &task->task);
    task_release(&task->task);
    return true;
}

/* Reading the device */

static struct operand add_operand(struct save *save, uint32_t place, const struct buffer *buffer,
                                  uint64_t offset, gpuops_dtype dtype) {
    uint32_t index = save->step_count * BUFFERS_FOR_A_STEP + place;
    save->buffers[index] = buffer->address;
    return (struct operand){index, dtype, (int64_t)offset, buffer->on_host};
}

static void add_copy(struct save *save, const struct buffer *source, uint64_t source_offset,
                     const struct buffer *target, uint64_t target_offset, uint64_t size) {
    if (!size)
        return;
    save->steps[save->step_count] =
        (struct step){.kind = STEP_COPY,
                      .copy = {add_operand(save, 0, source, source_offset, GPUOPS_U8),
                               add_operand(save, 1, target, target_offset, GPUOPS_U8), size}};
    save->step_count++;
}

static uint64_t index_bytes(const struct selection *selection, uint64_t size) {
    return round_up(MIN(selection->block_count, size >> selection->shift) * sizeof(int64_t),
                    OPERAND_ALIGNMENT);
}

/* Adds the steps that bring packed bytes to `target`. The blocks' numbers go to the staging. */
static void add_read(struct save *save, const struct part *part, uint64_t start, uint64_t size,
                     const struct buffer *target, uint64_t offset, uint64_t numbers_offset) {
    const struct selection *selection = &part->selection;
    const struct buffer array = {.address = part->span->address};
    uint64_t blocks_end = selection_block_bytes(selection),
             in_blocks = MIN(start + size, blocks_end) - MIN(start, blocks_end);
    uint64_t count = in_blocks >> selection->shift;
    if (count) {
        memcpy((char *)(uintptr_t)save->staging->address + numbers_offset,
               selection->blocks + (start >> selection->shift), count * sizeof(int64_t));
        save->steps[save->step_count] = (struct step){
            .kind = STEP_GATHER,
            .gather = {.table = add_operand(save, 0, &array, 0, GPUOPS_U64),
                       .indices = add_operand(save, 1, save->staging, numbers_offset, GPUOPS_I64),
                       .output = add_operand(save, 2, target, offset, GPUOPS_U64),
                       .outer = 1,
                       .length = (int64_t)(part->span->size >> selection->shift),
                       .inner = (int64_t)((1ULL << selection->shift) / sizeof(uint64_t)),
                       .count = (int64_t)count}};
        save->step_count++;
    }
    add_copy(save, &array, selection->tail + start + in_blocks - blocks_end, target,
             offset + in_blocks, size - in_blocks);
}

static enum job_state run_steps(struct save *save, job_stage *then) {
    uint32_t count = save->step_count;
    save->step_count = 0;
    return count ? job_run_steps(&save->job, save->steps, count, save->buffers, then)
                 : then(&save->job);
}

static void unlock(struct save *save) {
    for (size_t i = 0; i < save->count; i++)
        lock_release(save->catalog, &save->parts[i].lock);
}

static void drop_memory(struct save *save, struct part *part) {
    bool was_last = part->set_aside || (part->span && part->span->references == 1);
    span_drop(part->span);
    buffer_drop(part->set_aside);
    part->span = NULL;
    part->set_aside = NULL;
    if (was_last)
        wait_queue_wake(&save->catalog->allocator->memory_returned);
}

static void drop_staging(struct save *save) {
    buffer_drop(save->staging);
    save->staging = NULL;
}

/* A large save: each part in turn is read a piece at a time, while workers write the last ones. */

static enum job_state await_task(struct save *save, job_stage *then) {
    return job_wait(&save->job, &save->task_ended, "the disk", then);
}

static job_stage start_part, read_piece;

static enum job_state hand_piece_over(struct job *job) {
    struct save *save = save_of(job);
    struct part *part = &save->parts[save->current];
    struct file_task task = {
        .piece = save->staging,
        .start = save->done,
        .size = MIN(selection_bytes(&part->selection) - save->done, (uint64_t)PIECE_BYTES),
        .position = part->change.stored.length};
    struct extent_writer counter = {.position = task.position, .fd = -1};
    selection_write(&part->selection, task.start, (uint8_t *)(uintptr_t)task.piece->address,
                    task.size, &counter);
    part->change.stored.length = counter.position;
    save->staging = NULL;
    save->done += task.size;
    return start_file_task(save, write_piece, task) ? read_piece(job) : JOB_DONE;
}

static enum job_state end_part(struct job *job) {
    struct save *save = save_of(job);
    if (save->task_count)
        return await_task(save, end_part);
    if (save->failure.status || !start_file_task(save, sync_file, (struct file_task){0}))
        return JOB_DONE;
    save->current++;
    return start_part(job);
}

/* Once its bytes are read, nothing that happens to a name matters to the save. */
static void end_reading(struct save *save, struct part *part) {
    if (!save->is_compaction) {
        part->was_overwritten = part->replica->was_overwritten && !part->is_safe;
        part->replica->is_read_in_place = false;
    }
    drop_memory(save, part);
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
    if (!part->is_safe && part->replica->was_overwritten && !copy_of(save, part)->dirty.tail)
        return job_fail(job, GPUOPS_CANCELLED, "overwritten");
    if (save->task_count >= (save->done ? WRITES_AT_ONCE : 1))
        return await_task(save, read_piece);
    uint64_t numbers = round_up(size, OPERAND_ALIGNMENT);
    if (!staging_alloc(job->queue->account, numbers + index_bytes(&part->selection, size),
                       &save->staging, &job->error))
        return JOB_DONE;
    if (!save->staging)
        return job_wait(job, staging_queue(save->catalog->allocator), "staging", read_piece);
    if (part->set_aside)
        add_copy(save, part->set_aside, save->done, save->staging, 0, size);
    else
        add_read(save, part, save->done, size, save->staging, 0, numbers);
    return run_steps(save, hand_piece_over);
}

static enum job_state start_part(struct job *job) {
    struct save *save = save_of(job);
    if (save->task_count)
        return await_task(save, start_part);
    while (save->current < save->count && !selection_bytes(&save->parts[save->current].selection))
        end_reading(save, &save->parts[save->current++]);
    save->done = 0;
    return save->current < save->count && !save->failure.status &&
                   start_file_task(save, open_for_writing, (struct file_task){0})
               ? read_piece(job)
               : JOB_DONE;
}

/* Under the locks */

static bool is_read_at_once(const struct save *save, const struct part *part) {
    return part->span && (!save->is_large || part->set_aside);
}

/* In the staging, each such part has its blocks' numbers, and then its bytes if the save is small.
 */
static uint64_t staged_bytes(const struct save *save, const struct part *part) {
    uint64_t bytes = selection_bytes(&part->selection);
    return !is_read_at_once(save, part)
               ? 0
               : index_bytes(&part->selection, bytes) +
                     (save->is_large ? 0 : round_up(bytes, OPERAND_ALIGNMENT));
}

static bool make_patch(struct part *part, const uint8_t *bytes) {
    uint64_t size = selection_bytes(&part->selection);
    struct extent_writer writer = {part->change.stored.file, part->start, NULL, -1};
    selection_write(&part->selection, 0, bytes, size, &writer);
    uint64_t patch_bytes = writer.position - part->start;
    struct patch *patch = part->change.patch = malloc(sizeof *patch + patch_bytes);
    if (!patch)
        return false;
    *patch = (struct patch){.position = part->start, .size = patch_bytes};
    writer.position = part->start;
    writer.memory = patch->bytes;
    selection_write(&part->selection, 0, bytes, size, &writer);
    part->change.stored.length = writer.position;
    return true;
}

static enum job_state make_patches(struct save *save) {
    unlock(save);
    const uint8_t *staged = (uint8_t *)(uintptr_t)save->staging->address;
    for (struct part *part = save->parts; part < save->parts + save->count; part++) {
        uint64_t bytes = selection_bytes(&part->selection);
        if (bytes && !make_patch(part, staged + index_bytes(&part->selection, bytes)))
            return job_fail(&save->job, GPUOPS_NO_MEMORY, "out of host memory");
        staged += staged_bytes(save, part);
    }
    return JOB_DONE;
}

static enum job_state read_at_once(struct job *job) {
    struct save *save = save_of(job);
    for (size_t added = 0; save->current < save->count && added < PARTS_AT_ONCE; save->current++) {
        const struct part *part = &save->parts[save->current];
        uint64_t bytes = selection_bytes(&part->selection);
        if (!is_read_at_once(save, part))
            continue;
        add_read(save, part, 0, bytes, part->set_aside ? part->set_aside : save->staging,
                 part->set_aside ? 0 : save->done + index_bytes(&part->selection, bytes),
                 save->done);
        save->done += staged_bytes(save, part);
        added++;
    }
    if (save->step_count)
        return run_steps(save, read_at_once);
    if (!save->is_large)
        return make_patches(save);
    drop_staging(save);
    if (!save->keeps_locks)
        unlock(save);
    save->current = 0;
    return start_part(job);
}

/* With no room for a copy, writers wait for the disk only if somebody waits for it already. */
static void protect(struct save *save, struct part *part, bool is_wanted, uint64_t *staged) {
    uint64_t bytes = selection_bytes(&part->selection),
             numbers = index_bytes(&part->selection, bytes);
    if (part->was_overwritten && !part->replica->was_reclaimed && bytes &&
        *staged + numbers <= 2 * MAX_INLINE_BYTES &&
        job_alloc(&save->job, PURPOSE_SCRATCH, bytes, &part->set_aside))
        *staged += numbers;
    save->job.error.status = GPUOPS_OK;
    part->is_safe = part->set_aside || !bytes;
    save->keeps_locks |=
        is_wanted && !part->is_safe && (part->was_overwritten || part->replica->was_reclaimed);
    part->was_overwritten = false;
}

static void abandon_copy(struct replica *replica, struct file_copy *copy) {
    if (copy->length && copy->file != replica->stored_file)
        data_file_discard(&replica->catalog->disk, copy->file, false);
    copy->file = copy->length = 0;
    dirty_mark_tail(&copy->dirty, 0);
}

static void start_compaction(struct save *parent, struct replica *replica);

/* Not at a stop, and not again and again on a disk that has no room for it. */
static bool may_compact(const struct disk *disk) {
    return !disk->hurries && (!disk->failed_ns || now_ns() - disk->failed_ns > 30 * SECOND);
}

static void choose_file(struct save *save, struct replica *replica, uint64_t bytes) {
    struct file_copy *copy = &replica->copy;
    if (replica->compacted.file && !replica->compaction) {
        abandon_copy(replica, copy);
        struct file_copy spare = *copy;
        *copy = replica->compacted;
        replica->compacted = spare;
    }
    uint64_t dirty = dirty_bytes(&copy->dirty, bytes);
    bool is_too_long = copy->length + dirty > bytes + bytes / 2 + SLACK_BYTES;
    if (dirty == bytes ||
        (is_too_long && (bytes <= LARGEST_REWRITTEN_AT_ONCE || dirty > bytes / 4)))
        abandon_copy(replica, copy);
    else if (is_too_long && !replica->compaction && may_compact(&save->catalog->disk))
        start_compaction(save, replica);
    if (!copy->file && replica_is_live(replica))
        copy->file = ++save->catalog->disk.last_file;
    if (!copy->length && replica->compaction)
        job_stop(replica->compaction, GPUOPS_CANCELLED);
}

static void take_part(struct save *save, struct part *part) {
    struct replica *replica = part->replica;
    struct file_copy *copy = copy_of(save, part);
    struct stored *stored = &part->change.stored;
    *stored = (struct stored){.key = replica->key, .file = copy->file, .length = copy->length};
    part->start = copy->length;
    part->selection = dirty_take(&copy->dirty, replica_array_bytes(replica));
    save->bytes += selection_bytes(&part->selection);
    if (!copy->file)
        return;
    const struct contents *contents = &replica->entry->contents;
    stored->audience = contents->audience;
    replica->may_be_shared |= contents->audience.kind != AUDIENCE_NONE;
    stored->stamp = contents->stamp;
    stored->kind = contents->kind;
    stored->dtype = contents->type.dtype;
    stored->rank = contents->type.rank;
    memcpy(stored->shape, contents->type.shape, stored->rank * sizeof stored->shape[0]);
    if (selection_bytes(&part->selection))
        part->span = span_hold(contents->version->buffer.span);
}

/* A transaction that had the locks first may have added names. One that failed halfway through a
 * set has left the array torn, and the daemon is about to hand over. */
static bool has_whole_groups(const struct save *save) {
    const struct replica *checked = NULL;
    for (const struct part *part = save->parts; part < save->parts + save->count; part++) {
        if (part->replica->entry && part->replica->entry->contents.redo)
            return false;
        if (checked == part->replica->leader)
            continue;
        checked = part->replica->leader;
        for (const struct replica *member = checked; member; member = replica_next_in_group(member))
            if (member->save != save)
                return false;
    }
    return true;
}

static enum job_state give_up(struct job *job) {
    return job_fail(job, GPUOPS_CANCELLED, "the staging was full");
}

static enum job_state begin(struct job *job) {
    struct save *save = save_of(job);
    struct disk *disk = &save->catalog->disk;
    if (!has_whole_groups(save) || disk->needs_checkpoint)
        return JOB_DONE;
    bool is_wanted = disk->hurries;
    /* From the last, since a group that loses its leader has to find another. */
    for (struct part *part = save->parts + save->count; part-- > save->parts;) {
        struct replica *replica = part->replica;
        is_wanted |= replica->wanted >= replica->first_unsaved;
        part->was_overwritten = replica->was_overwritten;
        replica_begin(replica);
        choose_file(save, replica, replica_array_bytes(replica));
        take_part(save, part);
        replica->bytes_in_save = selection_bytes(&part->selection);
    }
    save->has_begun = true;
    save->is_large = save->bytes > SMALL_SAVE_BYTES;
    disk->large_count += save->is_large;
    uint64_t staged = 0;
    for (struct part *part = save->parts; part < save->parts + save->count; part++)
        if (save->is_large) {
            part->replica->large_save = job;
            protect(save, part, is_wanted, &staged);
        } else {
            part->replica->is_read_in_place = part->was_overwritten = false;
            staged += staged_bytes(save, part);
        }
    if (save->is_large && disk->starts_nothing_large)
        return give_up(job);
    if (!staging_alloc(job->queue->account, staged, &save->staging, &job->error))
        return JOB_DONE;
    if (save->staging)
        return read_at_once(job);
    unlock(save);
    return job_wait(job, staging_queue(save->catalog->allocator), "staging", give_up);
}

static void stop_waiting_for_locks(struct job *job) {
    save_of(job)->waits_for_locks = false;
    job_resume(job);
}

static void count_grant(void *context) {
    struct save *save = context;
    if (++save->locks_granted == save->count && save->waits_for_locks)
        stop_waiting_for_locks(&save->job);
}

static enum job_state lock_names(struct job *job) {
    struct save *save = save_of(job);
    for (struct part *part = save->parts; part < save->parts + save->count; part++) {
        part->lock = (struct lock_request){
            .key = part->replica->key, .on_grant = count_grant, .context = save};
        /* A collection's lock covers its columns, which are NAME:0 and so on. */
        char *name = part->lock.key.name;
        size_t length = strcspn(name, ":");
        memset(name + length, 0, sizeof part->lock.key.name - length);
        if (!lock_acquire(save->catalog, &part->lock))
            return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    }
    save->waits_for_locks = save->locks_granted < save->count;
    return save->waits_for_locks ? job_park(job, "a change", stop_waiting_for_locks, begin)
                                 : begin(job);
}

/* The end */

void save_put_back(struct save *save) {
    for (struct part *part = save->parts; part < save->parts + save->count; part++) {
        struct file_copy *copy = copy_of(save, part);
        dirty_put_back(&copy->dirty, &part->selection);
        copy->length = part->start;
    }
}

static void conclude(struct save *save) {
    if (!save->has_begun) {
        save->on_end(save, SAVE_NOT_BEGUN);
        return;
    }
    bool is_undone = save->failure.status || save->job.error.status || save->job.stop;
    /* `current` then says that this is done. */
    if (is_undone && save->is_large && save->current <= save->count) {
        save->current = save->count + 1;
        struct file_task *task = malloc(sizeof *task);
        if (task) {
            *task =
                (struct file_task){{.run = cut_files_back, .destroy = end_file_task}, .save = save};
            save->task_count++;
            task_start(TASK_DISK, &task->task);
            task_release(&task->task);
            return;
        }
    }
    close_fd(&save->fd);
    bool was_outrun = false;
    for (struct part *part = save->parts; part < save->parts + save->count; part++) {
        copy_of(save, part)->length = part->change.stored.length;
        counters.disk_bytes_written += is_undone ? 0 : part->change.stored.length - part->start;
        was_outrun |= part->was_overwritten;
        if (!save->is_compaction)
            part->replica->large_save = NULL;
    }
    if (is_undone)
        save_put_back(save);
    save->on_end(save, is_undone ? SAVE_UNDONE : was_outrun ? SAVE_OUTRUN : SAVE_WRITTEN);
}

static void finish(struct job *job) {
    struct save *save = save_of(job);
    save->catalog->disk.job_count--;
    save->job_has_ended = true;
    if (job->error.status && job->error.status != GPUOPS_CANCELLED && !save->failure.status)
        save->failure = job->error;
    unlock(save);
    drop_staging(save);
    for (struct part *part = save->parts; part < save->parts + save->count; part++)
        drop_memory(save, part);
    if (!save->task_count)
        conclude(save);
}

bool save_reclaim(struct save *save, const struct account *owner) {
    bool holds = false;
    for (struct part *part = save->parts; part < save->parts + save->count; part++)
        if ((part->set_aside && !owner) ||
            (part->span && part->span->references == 1 && (!owner || part->span->owner == owner)))
            holds = part->replica->was_reclaimed = true;
    if (holds)
        job_stop(&save->job, GPUOPS_CANCELLED);
    return holds;
}

void save_free(struct save *save) {
    save->catalog->disk.large_count -= save->is_large;
    list_remove(&save->link);
    for (struct part *part = save->parts; part < save->parts + save->count; part++) {
        free(part->selection.blocks);
        free(part->change.patch);
    }
    free(save->steps);
    free(save->buffers);
    free(save);
}

/* The start */

static struct save *save_new(struct catalog *catalog, size_t count,
                             void (*on_end)(struct save *save, enum save_outcome outcome)) {
    struct disk *disk = &catalog->disk;
    struct save *save = calloc(1, sizeof *save + count * sizeof *save->parts);
    if (!save)
        return NULL;
    save->catalog = catalog;
    save->on_end = on_end;
    save->fd = -1;
    save->count = count;
    list_append(&disk->saves, &save->link);
    size_t steps = MIN(count, (size_t)PARTS_AT_ONCE) * STEPS_FOR_A_PART;
    save->steps = malloc(steps * sizeof *save->steps);
    save->buffers = calloc(steps * BUFFERS_FOR_A_STEP, sizeof *save->buffers);
    if (save->steps && save->buffers && job_queue_init(&save->queue, disk->engine, &disk->account))
        return save;
    save_free(save);
    return NULL;
}

static void submit(struct save *save, job_stage *first) {
    save->catalog->disk.job_count++;
    job_submit(&save->queue, &save->job, 0, first, finish);
}

/* A compaction copies the array to a new file, while saves go on adding to the old one. It needs no
 * single moment, since whatever changes from here on is dirty for both files. */
static void start_compaction(struct save *parent, struct replica *replica) {
    struct disk *disk = &parent->catalog->disk;
    struct save *save = save_new(parent->catalog, 1, parent->on_end);
    if (!save)
        return;
    save->is_compaction = save->is_large = save->has_begun = save->parts[0].is_safe = true;
    disk->large_count++;
    save->parts[0].replica = replica;
    replica->compaction = &save->job;
    replica->compacted.file = ++disk->last_file;
    take_part(save, save->parts);
    submit(save, start_part);
}

bool save_start(struct replica *leader,
                void (*on_end)(struct save *save, enum save_outcome outcome)) {
    size_t count = 1;
    for (const struct replica *member = leader; (member = replica_next_in_group(member));)
        count++;
    struct save *save = save_new(leader->catalog, count, on_end);
    if (!save)
        return false;
    struct part *part = save->parts;
    for (struct replica *member = leader; member; member = replica_next_in_group(member)) {
        member->save = save;
        part++->replica = member;
    }
    submit(save, lock_names);
    return true;
}
