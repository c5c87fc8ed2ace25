/* Taking snapshots of named arrays. */
#include "server/catalog/collection.h"
#include "server/catalog/snapshot.h"
#include "server/requests/named.h"

#include <stdio.h>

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

/* "NAME:2" is a collection's column as it is stored, and "NAME:dead" says which of its rows do not
 * count. Those hold deleted records, so only the owner gets them. */
static const struct entry *find_entry(struct request *request, const char *name) {
    struct error *error = &request->job.error;
    const char *colon = strchr(name, ':');
    if (!colon)
        return request_readable_entry(request, name);
    char head_name[LOGIN_NAME_MAX + MAX_NAME_LENGTH + 2], *end;
    snprintf(head_name, MIN(sizeof head_name, (size_t)(colon - name) + 1), "%s", name);
    const struct entry *head = request_readable_name(request, head_name);
    const struct collection *collection = head ? entry_collection(head, error) : NULL;
    if (!collection)
        return NULL;
    unsigned long column = strtoul(colon + 1, &end, 10);
    if (head->key.uid != request->client->who.uid)
        error_format(error, GPUOPS_DENIED, "only its owner may take a snapshot of @%s", head_name);
    else if (!strcmp(colon + 1, "dead"))
        return head;
    else if (end > colon + 1 && !*end && column < collection->schema.column_count)
        return collection->columns[column];
    else
        error_format(error, GPUOPS_NOT_FOUND, "@%s has no part '%.20s'", head_name, colon + 1);
    return NULL;
}

enum job_state handle_snapshot(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__Snapshot *wanted = request->message->snapshot;
    for (size_t i = 0; i < wanted->n_names; i++) {
        const struct entry *entry = find_entry(request, wanted->names[i]);
        if (entry && add_snapshot(request, entry))
            continue;
        while (i--)
            handle_release(request->client, request->reply.values[i]->snapshot);
        return request_restart_or_fail(request);
    }
    return JOB_DONE;
}
