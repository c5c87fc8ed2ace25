/* The start of a save, the moment that it takes under the locks, and its end. */
#include "server/catalog/save.h"

#include "server/base/counters.h"
#include "server/catalog/save_stages.h"
#include "server/memory/staging.h"

enum {
    /* A part takes a gather and a copy, which have five buffers between them. */
    PARTS_AT_ONCE = 16,
    STEPS_FOR_A_PART = 2,
    /* A data file is written anew once it is half as long again as its array, plus this. */
    SLACK_BYTES = 16 << 10,
    /* Up to this size, that is not worth doing in the background. */
    LARGEST_WRITTEN_ANEW_AT_ONCE = 1 << 20,
};

static void unlock(struct save *save) {
    for (size_t i = 0; i < save->count; i++)
        lock_release(save->catalog, &save->parts[i].lock);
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
               : selection_index_bytes(&part->selection, bytes) +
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
        if (bytes && !make_patch(part, staged + selection_index_bytes(&part->selection, bytes)))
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
        save_add_read(save, part, 0, bytes, part->set_aside ? part->set_aside : save->staging,
                      part->set_aside ? 0
                                      : save->done + selection_index_bytes(&part->selection, bytes),
                      save->done);
        save->done += staged_bytes(save, part);
        added++;
    }
    if (save->step_count)
        return save_run_steps(save, read_at_once);
    if (!save->is_large)
        return make_patches(save);
    save_drop_staging(save);
    if (!save->keeps_locks)
        unlock(save);
    save->current = 0;
    return save_stream_parts(job);
}

/* With no room for a copy, writers wait for the disk only if somebody waits for it already. */
static void guard_against_overwrite(struct save *save, struct part *part, bool is_wanted,
                                    uint64_t *staged) {
    uint64_t bytes = selection_bytes(&part->selection),
             numbers = selection_index_bytes(&part->selection, bytes);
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

static void discard_copy(struct replica *replica, struct file_copy *copy) {
    if (copy->length && copy->file != replica->stored_file)
        data_file_discard(&replica->catalog->disk, copy->file, false);
    copy->file = copy->length = 0;
    dirty_mark_tail(&copy->dirty, 0);
}

static void start_rewrite(struct save *parent, struct replica *replica);

/* Not at a stop, and not again and again on a disk that has no room for it. */
static bool may_rewrite(const struct disk *disk) {
    return !disk->is_flushing && (!disk->failed_ns || now_ns() - disk->failed_ns > 30 * SECOND);
}

static void choose_file(struct save *save, struct replica *replica, uint64_t bytes) {
    struct file_copy *copy = &replica->copy;
    if (replica->new_copy.file && !replica->rewrite) {
        discard_copy(replica, copy);
        struct file_copy spare = *copy;
        *copy = replica->new_copy;
        replica->new_copy = spare;
    }
    uint64_t dirty = dirty_bytes(&copy->dirty, bytes);
    bool is_too_long = copy->length + dirty > bytes + bytes / 2 + SLACK_BYTES;
    if (dirty == bytes ||
        (is_too_long && (bytes <= LARGEST_WRITTEN_ANEW_AT_ONCE || dirty > bytes / 4)))
        discard_copy(replica, copy);
    else if (is_too_long && !replica->rewrite && may_rewrite(&save->catalog->disk))
        start_rewrite(save, replica);
    if (!copy->file && replica_is_live(replica))
        copy->file = ++save->catalog->disk.last_file;
    if (!copy->length && replica->rewrite)
        job_stop(replica->rewrite, GPUOPS_CANCELLED);
}

static void take_part(struct save *save, struct part *part) {
    struct replica *replica = part->replica;
    struct file_copy *copy = save_copy_of(save, part);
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
    /* The next daemon knows of no loan, so the stamps must tell it to save the array again. */
    stored->stamp = contents->stamp - contents->version->is_lent;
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

static enum job_state cancel(struct job *job) {
    return job_fail(job, GPUOPS_CANCELLED, "the staging was full");
}

static enum job_state begin(struct job *job) {
    struct save *save = save_of(job);
    struct disk *disk = &save->catalog->disk;
    if (!has_whole_groups(save) || disk->needs_checkpoint)
        return JOB_DONE;
    bool is_wanted = disk->is_flushing;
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
            guard_against_overwrite(save, part, is_wanted, &staged);
        } else {
            part->replica->is_read_in_place = part->was_overwritten = false;
            staged += staged_bytes(save, part);
        }
    if (save->is_large && disk->starts_nothing_large)
        return cancel(job);
    if (!staging_alloc(job->queue->account, staged, &save->staging, &job->error))
        return JOB_DONE;
    if (save->staging)
        return read_at_once(job);
    unlock(save);
    return job_wait(job, staging_queue(save->catalog->allocator), "staging", cancel);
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
        struct file_copy *copy = save_copy_of(save, part);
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
        if (save_truncate_files(save))
            return;
    }
    close_fd(&save->fd);
    bool was_overwritten = false;
    for (struct part *part = save->parts; part < save->parts + save->count; part++) {
        save_copy_of(save, part)->length = part->change.stored.length;
        counters.disk_bytes_written += is_undone ? 0 : part->change.stored.length - part->start;
        was_overwritten |= part->was_overwritten;
        if (!save->is_rewrite)
            part->replica->large_save = NULL;
    }
    if (is_undone)
        save_put_back(save);
    save->on_end(save, is_undone ? SAVE_UNDONE : was_overwritten ? SAVE_OVERWRITTEN : SAVE_WRITTEN);
}

static void finish(struct job *job) {
    struct save *save = save_of(job);
    save->catalog->disk.job_count--;
    save->after_tasks = conclude;
    if (job->error.status && job->error.status != GPUOPS_CANCELLED && !save->failure.status)
        save->failure = job->error;
    unlock(save);
    save_drop_staging(save);
    for (struct part *part = save->parts; part < save->parts + save->count; part++)
        save_drop_memory(save, part);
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

/* A rewrite copies the array to a new file, while saves go on adding to the old one. It needs no
 * single moment, since whatever changes from here on is dirty for both files. */
static void start_rewrite(struct save *parent, struct replica *replica) {
    struct disk *disk = &parent->catalog->disk;
    struct save *save = save_new(parent->catalog, 1, parent->on_end);
    if (!save)
        return;
    save->is_rewrite = save->is_large = save->has_begun = save->parts[0].is_safe = true;
    disk->large_count++;
    save->parts[0].replica = replica;
    replica->rewrite = &save->job;
    replica->new_copy.file = ++disk->last_file;
    take_part(save, save->parts);
    submit(save, save_stream_parts);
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
