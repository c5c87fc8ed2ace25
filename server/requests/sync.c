/* Sync: waits until every earlier change is on disk. */
#include "server/catalog/saver.h"
#include "server/requests/request.h"

static enum job_state await_all_names(struct job *job) {
    struct catalog *catalog = request_of(job)->client->server->catalog;
    const struct disk_waiter *waiter = request_of(job)->state;
    return saver_await(catalog, *waiter, NULL, &job->error) == DISK_PENDING
               ? job_wait(job, &catalog->disk.progress, "the disk", await_all_names)
               : JOB_DONE;
}

enum job_state handle_sync(struct job *job) {
    struct request *request = request_of(job);
    const struct catalog *catalog = request->client->server->catalog;
    job->error = catalog->trouble;
    if (job->error.status)
        return JOB_DONE;
    if (!catalog->disk.is_enabled)
        return job_fail(job, GPUOPS_UNSUPPORTED,
                        "this daemon saves nothing: its state_folder is empty");
    struct disk_waiter *waiter = request->state = request_alloc(request, 1, sizeof *waiter);
    if (!waiter)
        return JOB_DONE;
    loans_note_writes(request->client->server, request->client->account);
    *waiter = saver_waiter(catalog);
    return await_all_names(job);
}
