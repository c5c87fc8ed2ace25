/* Describing, listing, sharing and removing named arrays. */
#include "server/requests/named.h"

#include "server/base/log.h"
#include "server/requests/named_change.h"

#include <string.h>

enum job_state handle_describe(struct job *job) {
    struct request *request = request_of(job);
    const struct entry *entry =
        catalog_find_readable(request->client->server->catalog, &request->client->who,
                              request->message->describe->named, &job->error);
    Gpuops__Value *value = entry ? request_reply_value(request, &entry->contents.type) : NULL;
    if (value) {
        value->revision = entry->contents.revision;
        value->generation = entry->contents.generation;
    }
    return JOB_DONE;
}

static enum job_state change_one_name(struct job *job, const char *name, bool anyones,
                                      job_stage *then) {
    struct change *change = change_new(request_of(job), 1);
    return change && change_name(change, 0, name, anyones) ? change_take_names(change, then)
                                                           : JOB_DONE;
}

static enum job_state share(struct job *job) {
    struct change *change = change_of(job);
    struct update *update = change->updates;
    if (!change_find_entries(change, false) ||
        !audience_parse(change->request->message->share->audience, &update->next.audience,
                        &job->error))
        return JOB_DONE;
    change_commit(change);
    return JOB_DONE;
}

enum job_state handle_share(struct job *job) {
    return change_one_name(job, request_of(job)->message->share->named, false, share);
}

static enum job_state remove_name(struct job *job) {
    struct change *change = change_of(job);
    if (!change_find_entries(change, false))
        return JOB_DONE;
    const struct identity *who = &change->request->client->who;
    const struct entry *entry = change->updates[0].entry;
    if (entry->key.uid != who->uid)
        log_client(LOG_INFO, who->uid, who->pid, "removed @%s/%s", entry->owner->name.text,
                   entry->key.name);
    change->updates[0].next = (struct contents){0};
    change_commit(change);
    return JOB_DONE;
}

enum job_state handle_remove(struct job *job) {
    const struct request *request = request_of(job);
    return change_one_name(job, request->message->remove->named, request->client->who.uid == 0,
                           remove_name);
}

static json_t *describe_entry(const struct entry *entry) {
    const struct contents *contents = &entry->contents;
    json_t *shape = json_array();
    for (uint32_t axis = 0; axis < contents->type.rank; axis++)
        if (json_array_append_new(shape, json_integer(contents->type.shape[axis]))) {
            json_decref(shape);
            return NULL;
        }
    return json_pack("{ss ss sI ss so sI ss sI}", "name", entry->key.name, "owner",
                     entry->owner->name.text, "uid", (json_int_t)entry->key.uid, "dtype",
                     dtype_name(contents->type.dtype), "shape", shape, "bytes",
                     (json_int_t)array_type_bytes(&contents->type), "sharing",
                     contents->audience.text, "generation", (json_int_t)contents->generation);
}

static int compare_entries(const struct entry *a, const struct entry *b) {
    int by_owner = strcmp(a->owner->name.text, b->owner->name.text);
    return by_owner ? by_owner : strcmp(a->key.name, b->key.name);
}

static bool is_listed(const struct entry *entry, const struct identity *who, bool all) {
    return entry->contents.version && (entry->key.uid == who->uid ||
                                       (all && (who->uid == 0 || entry_is_readable(entry, who))));
}

json_t *named_list(const struct client *client, bool all) {
    struct catalog *catalog = client->server->catalog;
    HASH_SORT(catalog->entries, compare_entries);
    json_t *list = json_array();
    for (const struct entry *entry = catalog->entries; list && entry; entry = entry->hh.next)
        if (is_listed(entry, &client->who, all) &&
            json_array_append_new(list, describe_entry(entry))) {
            json_decref(list);
            list = NULL;
        }
    return list;
}
