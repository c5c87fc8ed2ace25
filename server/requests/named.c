/* Locking, sharing and removing names. */
#include "server/requests/named.h"

#include "server/base/log.h"
#include "server/catalog/records.h"

#include <string.h>

bool named_knows_user(struct request *request, uid_t uid) {
    struct wait_queue *pending;
    if (!user_look_up(uid, &pending))
        return fail_no_memory(&request->job.error);
    return !pending || request_block(request, pending, "the name service");
}

static void end_transaction(void *job) {
    transaction_end(job);
}

bool named_begin(struct request *request, size_t writes, size_t reads) {
    const struct client *client = request->client;
    return named_knows_user(request, client->who.uid) &&
           transaction_begin(&request->job, client->server->catalog, &client->who,
                             client->server->events, writes, reads) &&
           request_add_cleanup(request, end_transaction, &request->job);
}

void named_add_reads(struct request *request, Gpuops__Value *const *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (values[i]->place_case == GPUOPS__VALUE__PLACE_NAMED)
            transaction_add_read(request->job.transaction, values[i]->named);
}

enum job_state named_lock(struct job *job, const char *name, bool anyones, job_stage *then) {
    return named_begin(request_of(job), COLLECTION_TARGETS, 0) &&
                   transaction_add_write(job->transaction, name, anyones)
               ? transaction_lock(job->transaction, then)
               : request_restart_or_fail(request_of(job));
}

struct audience_lookup {
    struct task task;
    struct audience audience;
    struct error error;
    char text[];
};

static void look_up_audience(struct task *task) {
    struct audience_lookup *lookup = CONTAINER_OF(task, struct audience_lookup, task);
    audience_parse(lookup->text, &lookup->audience, &lookup->error);
}

static void free_lookup(struct task *task) {
    free(CONTAINER_OF(task, struct audience_lookup, task));
}

static enum job_state share(struct job *job) {
    struct transaction *transaction = job->transaction;
    const struct audience_lookup *lookup = request_of(job)->state;
    if (!transaction_find_columns(transaction, 0, false))
        return JOB_DONE;
    job->error = lookup->error;
    if (job->error.status)
        return JOB_DONE;
    transaction->updates[0].next.audience = lookup->audience;
    const struct replica *replica = transaction->updates[0].entry->replica;
    bool withdraws = lookup->audience.kind != AUDIENCE_ALL && replica->may_be_shared;
    transaction_commit(transaction);
    return withdraws ? transaction_await_disk(transaction, job_succeed) : JOB_DONE;
}

static enum job_state lock_and_share(struct job *job) {
    return named_lock(job, request_of(job)->message->share->named, false, share);
}

enum job_state handle_share(struct job *job) {
    struct request *request = request_of(job);
    const char *text = request->message->share->audience;
    size_t size = strlen(text) + 1;
    struct audience_lookup *lookup = request->state = calloc(1, sizeof *lookup + size);
    if (!lookup)
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    lookup->task = (struct task){.run = look_up_audience, .destroy = free_lookup};
    memcpy(lookup->text, text, size);
    return request_start_task(request, TASK_NAMES, &lookup->task)
               ? job_await_task(job, &lookup->task, "the name service", lock_and_share)
               : JOB_DONE;
}

static enum job_state remove_name(struct job *job) {
    struct transaction *transaction = job->transaction;
    transaction_add_all_columns(transaction);
    if (!transaction_remove(transaction))
        return JOB_DONE;
    const struct identity *who = &request_of(job)->client->who;
    const struct entry *entry = transaction->updates[0].entry;
    if (entry->key.uid != who->uid)
        log_client(LOG_INFO, who->uid, who->pid, "removed @%s/%s", entry->owner->name.text,
                   entry->key.name);
    transaction_commit(transaction);
    return transaction_await_disk(transaction, job_succeed);
}

enum job_state handle_remove(struct job *job) {
    const struct request *request = request_of(job);
    return named_lock(job, request->message->remove->named, request->client->who.uid == 0,
                      remove_name);
}
