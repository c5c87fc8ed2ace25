/* Taking snapshots of named arrays. */
#include "server/catalog/snapshot.h"
#include "server/requests/named.h"

static bool add_snapshot(struct request *request, const struct entry *entry) {
    struct client *client = request->client;
    struct error *error = &request->job.error;
    Gpuops__Value *value = request_reply_value(request, &entry->contents.type);
    if (!value)
        return false;
    struct snapshot *snapshot = snapshot_take(client->server->catalog, entry, client->account);
    if (!snapshot)
        return fail_no_memory(error);
    if (!handle_add(client, HANDLE_SNAPSHOT, snapshot, snapshot_free, &value->snapshot, error)) {
        snapshot_free(snapshot);
        return false;
    }
    value->place_case = GPUOPS__VALUE__PLACE_SNAPSHOT;
    value->generation = entry->contents.generation;
    value->name_kind = (Gpuops__NameKind)entry->contents.kind;
    return true;
}

enum job_state handle_snapshot(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__Snapshot *wanted = request->message->snapshot;
    for (size_t i = 0; i < wanted->n_names; i++) {
        const struct entry *entry = request_readable_entry(request, wanted->names[i]);
        if (entry && add_snapshot(request, entry))
            continue;
        while (i--)
            handle_release(request->client, request->reply.values[i]->snapshot);
        return request_restart_or_fail(request);
    }
    return JOB_DONE;
}
