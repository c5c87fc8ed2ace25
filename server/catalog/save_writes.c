/* What workers do to data files. */
#include "server/catalog/save_stages.h"

#include <fcntl.h>
#include <stdio.h>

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

static void truncate_files(struct task *base) {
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

static void end_file_task(struct task *base) {
    struct file_task *task = file_task_of(base);
    struct save *save = task->save;
    if (task->error.status && !save->failure.status)
        save->failure = task->error;
    buffer_drop(task->piece);
    free(task);
    wait_queue_wake(&save->task_ended);
    if (!--save->task_count && save->after_tasks)
        save->after_tasks(save);
}

/* Takes the piece. */
static bool start_file_task(struct save *save, void (*run)(struct task *task),
                            struct file_task wanted) {
    struct file_task *task = malloc(sizeof *task);
    if (!task) {
        buffer_drop(wanted.piece);
        return false;
    }
    *task = wanted;
    task->task = (struct task){.run = run, .destroy = end_file_task};
    task->save = save;
    save->task_count++;
    task_start(TASK_DISK, &task->task);
    task_release(&task->task);
    return true;
}

static bool start_part_task(struct save *save, void (*run)(struct task *task),
                            struct file_task wanted) {
    wanted.part = &save->parts[save->current];
    return start_file_task(save, run, wanted) || fail_no_memory(&save->failure);
}

bool save_open_file(struct save *save) {
    return start_part_task(save, open_for_writing, (struct file_task){0});
}

bool save_write_piece(struct save *save, uint64_t start, uint64_t size, uint64_t position) {
    struct file_task task = {
        .piece = save->staging, .start = start, .size = size, .position = position};
    save->staging = NULL;
    return start_part_task(save, write_piece, task);
}

bool save_sync_file(struct save *save) {
    return start_part_task(save, sync_file, (struct file_task){0});
}

bool save_truncate_files(struct save *save) {
    return start_file_task(save, truncate_files, (struct file_task){0});
}
