/* From a data file to the device. */
#include "server/catalog/load.h"

#include "server/memory/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <systemd/sd-daemon.h>

enum {
    COPIES_AT_ONCE = 64,
    /* How often the service manager is asked for more time. */
    WINDOWS_PER_NOTICE = 64,
};

static struct load *load_of(struct job *job) {
    return CONTAINER_OF(job, struct load, job);
}

static void read_window(struct task *task) {
    struct window *window = CONTAINER_OF(task, struct window, task);
    const struct load *load = window->load;
    const struct stored *stored = &load->name->stored;
    struct array_type type = stored_type(stored);
    uint8_t *bytes = (uint8_t *)(uintptr_t)window->staging->address;
    if (stored_read(load->name, load->fd, bytes, window->size, window->position))
        window_parse(stored->file, window->position, bytes, window->size, array_type_bytes(&type),
                     window->ranges, &window->range_count, &window->error);
    else
        state_folder_fail(load->folder, "read", data_file_name(stored->file).text, &window->error);
}

static bool start_window(struct load *load) {
    struct window *window = &load->windows[load->started % WINDOWS_AT_ONCE];
    window->load = load;
    window->position = load->started++ * WINDOW_BYTES;
    window->size = MIN(load->name->stored.length - window->position, (uint64_t)WINDOW_BYTES);
    window->copied = 0;
    if (!window->staging) {
        if (!staging_alloc(load->job.queue->account, window->size, &window->staging,
                           &load->job.error))
            return false;
        window->ranges = malloc((window->size / EXTENT_ALIGNMENT / 2 + 1) * sizeof *window->ranges);
        if (!window->staging || !window->ranges)
            return fail_no_memory(&load->job.error);
    }
    window->task = (struct task){.run = read_window};
    task_start(TASK_DISK, &window->task);
    return true;
}

static job_stage next_window;

static enum job_state copy_window(struct job *job) {
    struct load *load = load_of(job);
    struct window *window = &load->windows[load->ended % WINDOWS_AT_ONCE];
    if (window->error.status) {
        job->error = window->error;
        return JOB_DONE;
    }
    size_t count = MIN(window->range_count - window->copied, (size_t)COPIES_AT_ONCE);
    if (!count) {
        load->ended++;
        return next_window(job);
    }
    load->buffers[0] = window->staging->address;
    load->buffers[1] = job->transaction->updates[0].next.version->buffer.address;
    for (size_t i = 0; i < count; i++) {
        const struct window_range *range = &window->ranges[window->copied++];
        load->steps[i] = (struct step){.kind = STEP_COPY,
                                       .copy = {{0, GPUOPS_U8, range->start, true},
                                                {1, GPUOPS_U8, (int64_t)range->offset, false},
                                                range->size}};
    }
    return job_run_steps(job, load->steps, count, load->buffers, copy_window);
}

static enum job_state next_window(struct job *job) {
    struct load *load = load_of(job);
    uint64_t count = divide_up(load->name->stored.length, WINDOW_BYTES);
    if (load->ended == count) {
        transaction_commit(job->transaction);
        return JOB_DONE;
    }
    if (load->ended % WINDOWS_PER_NOTICE == WINDOWS_PER_NOTICE - 1)
        sd_notify(false, "EXTEND_TIMEOUT_USEC=90000000\nWATCHDOG=1");
    while (load->started < MIN(count, load->ended + WINDOWS_AT_ONCE))
        if (!start_window(load))
            return JOB_DONE;
    return job_await_task(job, &load->windows[load->ended % WINDOWS_AT_ONCE].task, "the disk",
                          copy_window);
}

/* It gets a new generation, since the last daemon may have given out those that follow its old one.
 */
enum job_state load_start(struct job *job) {
    struct load *load = load_of(job);
    struct transaction *transaction = job->transaction;
    const struct stored *stored = &load->name->stored;
    struct target *target = &transaction->targets[transaction->count++];
    target->key = stored->key;
    target->source.type = stored_type(stored);
    target->kind = (gpuops_name_kind)stored->kind;
    uint64_t needed = round_up(array_type_bytes(&target->source.type), SLAB_GRAIN),
             room = account_device_room(job->queue->account);
    if (needed > room)
        return job_fail(job, GPUOPS_NO_MEMORY,
                        "it needs %s of device memory, and its owner can get %s",
                        size_text(needed).text, size_text(room).text);
    load->folder = &transaction->catalog->disk.folder;
    struct file_name file = data_file_name(stored->file);
    /* A file that is all patches need not exist. */
    load->fd = openat(load->folder->fd, file.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    const struct patch *patches = load->name->patches;
    if (load->fd < 0 && (errno != ENOENT || (patches ? patches->position : stored->length)))
        return state_folder_fail(load->folder, "read", file.text, &job->error), JOB_DONE;
    if (!(load->steps = malloc(COPIES_AT_ONCE * sizeof *load->steps)))
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    if (!transaction_find(transaction, true) || !transaction_put(transaction, 0, false))
        return JOB_DONE;
    transaction->updates[0].next.audience = stored->audience;
    return transaction_run(transaction, next_window);
}

void load_end(struct load *load) {
    for (struct window *window = load->windows; window < load->windows + WINDOWS_AT_ONCE;
         window++) {
        while (window->task.is_pending)
            if (!workers_collect())
                usleep(100);
        buffer_drop(window->staging);
        free(window->ranges);
    }
    free(load->steps);
    close_fd(&load->fd);
}
