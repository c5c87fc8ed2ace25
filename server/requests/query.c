/* Query: what the daemon is doing, as JSON. */
#include "proto/json_text.h"
#include "server/base/counters.h"
#include "server/base/log.h"
#include "server/base/users.h"
#include "server/catalog/saver.h"
#include "server/plan/language/expr.h"
#include "server/requests/bundles.h"
#include "server/requests/kernels.h"
#include "server/requests/named.h"

#include <string.h>

#define INTEGER(value) ((json_int_t)(value))

static double seconds(uint64_t ns) {
    return (double)ns / SECOND;
}

/* These two take `item`, and once anything has failed they free all and give null. */
static json_t *appended(json_t *list, json_t *item) {
    if (!json_array_append_new(list, item))
        return list;
    json_decref(list);
    return NULL;
}

static json_t *with(json_t *object, const char *key, json_t *item) {
    if (!json_object_set_new(object, key, item))
        return object;
    json_decref(object);
    return NULL;
}

static json_t *describe_disk(const struct server *server, const struct disk_summary *summary) {
    char folder[sizeof server->catalog->disk.folder.path];
    memcpy(folder, server->catalog->disk.folder.path, sizeof folder);
    text_make_plain(folder, "");
    return json_pack("{ss sI sI sI sI}", "folder", folder, "used",
                     INTEGER(server->allocator.used[RESOURCE_DISK]), "unsaved_names",
                     INTEGER(summary->unsaved_names), "unsaved_bytes",
                     INTEGER(summary->unsaved_bytes), "unloaded_names",
                     INTEGER(summary->unavailable_names));
}

static json_t *status(const struct client *client) {
    const struct server *server = client->server;
    const struct allocator *allocator = &server->allocator;
    struct backend *backend = server->backend;
    char health[sizeof(struct error)];
    bool healthy = engine_health(&server->engine, health, sizeof health);
    const struct parked *parked = &server->parked;
    const struct error *troubles[] = {&server->catalog->trouble, &parked->wake_failure,
                                      &server->socket_trouble};
    for (size_t i = 0; healthy && i < COUNT_OF(troubles); i++)
        if (troubles[i]->status) {
            healthy = false;
            snprintf(health, sizeof health, "%s", troubles[i]->message);
        }
    struct disk_summary disk = saver_summary(server->catalog);
    if (healthy && disk.trouble[0]) {
        healthy = false;
        snprintf(health, sizeof health, "%s", disk.trouble);
    }
    text_make_plain(health, "");
    uint64_t pool = allocator->used[RESOURCE_DEVICE];
    json_t *topic = json_pack(
        "{ss ss ss ss ss ss sI sf sb ss sI sI sI s{sI sI sI sI sI}}", "release", GPUOPS_RELEASE,
        "socket", server->socket, "backend", backend->ops->name, "backend_reason",
        server->backend_reason, "device", backend->device.name, "uuid", backend->device.uuid, "pid",
        INTEGER(getpid()), "uptime_seconds",
        seconds(now_ns() - server->started_ns + parked->earlier_uptime_ns), "healthy", healthy,
        "health", health, "clients", INTEGER(allocator->used[RESOURCE_CONNECTIONS]), "named_arrays",
        INTEGER(allocator->used[RESOURCE_NAMES]), "sandboxes",
        INTEGER(kernels_sandbox_count(server)), "memory", "total",
        INTEGER(backend->device.memory_bytes), "free", INTEGER(backend->ops->free_bytes(backend)),
        "pool", INTEGER(pool), "used", INTEGER(pool - allocator->idle_bytes), "pinned",
        INTEGER(allocator->used[RESOURCE_PINNED]));
    topic = with(topic, "parked", json_boolean(parked->is_parked));
    topic = with(topic, "parking_obstacle", json_string(parked->obstacle ? parked->obstacle : ""));
    return with(topic, "disk", describe_disk(server, &disk));
}

static json_t *operations(const struct client *client) {
    (void)client;
    json_t *list = json_array();
    struct function_help help;
    for (size_t i = 0; expression_function(i, &help); i++)
        list = appended(list, json_pack("{ss ss ss}", "name", help.name, "signature",
                                        help.signature, "summary", help.summary));
    return list;
}

static json_t *own_arrays(const struct client *client) {
    return named_list(client, false);
}

static json_t *all_arrays(const struct client *client) {
    return named_list(client, true);
}

static json_t *describe_user(const struct account *account) {
    return json_pack("{sI ss sI sI sI sI sf sI}", "uid", INTEGER(account->uid), "user",
                     user_name(account->uid).text, "connections",
                     INTEGER(account->used[RESOURCE_CONNECTIONS]), "device_bytes",
                     INTEGER(account->used[RESOURCE_DEVICE]), "pinned_bytes",
                     INTEGER(account->used[RESOURCE_PINNED]), "names",
                     INTEGER(account->used[RESOURCE_NAMES]), "gpu_seconds",
                     seconds(account->gpu_ns), "disk_bytes", INTEGER(account->used[RESOURCE_DISK]));
}

static json_t *describe_client(const struct client *client) {
    const struct job_queue *queue = &client->queue;
    return json_pack(
        "{sI sI sI ss sb sI ss sI sf sf sI sI sI sI}", "id", INTEGER(client->id), "uid",
        INTEGER(client->who.uid), "pid", INTEGER(client->who.pid), "label", client->label, "lane",
        client->transport && client->transport->reply_slots, "jobs", INTEGER(queue->count),
        "waiting_for",
        queue->count ? LIST_FIRST(&queue->jobs, struct job, in_queue)->waiting_for : "", "requests",
        INTEGER(client->requests), "request_seconds", seconds(client->request_ns), "gpu_seconds",
        seconds(queue->gpu_ns), "device_bytes", INTEGER(client->device_bytes), "pinned_bytes",
        INTEGER(client->pinned_bytes), "batched_jobs", INTEGER(queue->batched_jobs),
        "batch_size_sum", INTEGER(queue->batch_size_sum));
}

static json_t *totals(const struct allocator *allocator) {
    uint64_t gpu_ns = 0;
    for (const struct account *account = allocator->accounts; account; account = account->hh.next)
        gpu_ns += account->gpu_ns;
    return json_pack("{sI sI sI sI sf sI}", "connections",
                     INTEGER(allocator->used[RESOURCE_CONNECTIONS]), "device_bytes",
                     INTEGER(allocator->used[RESOURCE_DEVICE]), "pinned_bytes",
                     INTEGER(allocator->used[RESOURCE_PINNED]), "names",
                     INTEGER(allocator->used[RESOURCE_NAMES]), "gpu_seconds", seconds(gpu_ns),
                     "requests", INTEGER(counters.requests));
}

static bool sees_all_users(const struct client *client) {
    return client->who.uid == 0 || client->who.uid == geteuid();
}

static json_t *clients(const struct client *asking) {
    struct server *server = asking->server;
    bool sees_all = sees_all_users(asking);
    json_t *users = json_array(), *list = json_array();
    for (const struct account *account = server->allocator.accounts; account;
         account = account->hh.next)
        if (sees_all || account == asking->account)
            users = appended(users, describe_user(account));
    LIST_FOR_EACH (struct client, client, &server->clients, link)
        if (sees_all || client->account == asking->account)
            list = appended(list, describe_client(client));
    json_t *topic = with(with(json_object(), "users", users), "clients", list);
    return with(topic, "totals", totals(&server->allocator));
}

static json_t *metric(json_t *group, const char *name, const char *help, uint64_t value) {
    return with(group, name, json_pack("{ss sI}", "help", help, "value", INTEGER(value)));
}

static json_t *describe_histogram(const struct histogram *histogram, double scale,
                                  const char *help) {
    json_t *bounds = json_array(), *counts = json_array();
    for (int i = 0; i < HISTOGRAM_BUCKETS; i++) {
        if (i < HISTOGRAM_BUCKETS - 1)
            bounds = appended(bounds, json_real((double)(histogram->first_bound << i) * scale));
        counts = appended(counts, json_integer(INTEGER(histogram->buckets[i])));
    }
    json_t *object = json_pack("{ss sf}", "help", help, "sum", (double)histogram->sum * scale);
    return with(with(object, "bounds", bounds), "counts", counts);
}

static json_t *gauges(const struct server *server) {
    const struct allocator *allocator = &server->allocator;
    struct disk_summary disk = saver_summary(server->catalog);
    const struct {
        const char *name, *help;
        uint64_t value;
    } rows[] = {
        {"clients", "Open connections", allocator->used[RESOURCE_CONNECTIONS]},
        {"queue_depth", "Requests that are not answered yet", server->engine.job_count},
        {"pool_bytes", "Device memory held from the driver", allocator->used[RESOURCE_DEVICE]},
        {"pool_idle_bytes", "Of that, in slabs that hold nothing", allocator->idle_bytes},
        {"pinned_bytes", "Clients' registered host memory", allocator->used[RESOURCE_PINNED]},
        {"named_arrays", "Names in the catalog", allocator->used[RESOURCE_NAMES]},
        {"disk_bytes", "Size of the named arrays that are saved or to be saved",
         allocator->used[RESOURCE_DISK]},
        {"unsaved_bytes", "Of that, what is not on disk yet", disk.unsaved_bytes},
        {"unsaved_names", "Names with a change that is not on disk yet", disk.unsaved_names},
        {"unloaded_names", "Names that are on disk, but are damaged or do not fit",
         disk.unavailable_names},
        {"fused_kernels_pending", "Fused kernels that are being compiled or loaded",
         engine_pending_kernels(&server->engine)},
        {"sandboxes", "Running sandboxes", kernels_sandbox_count(server)},
        {"parked", "1 while the daemon has given up the device", server->parked.is_parked},
    };
    json_t *group = json_object();
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        group = metric(group, rows[i].name, rows[i].help, rows[i].value);
    return group;
}

static json_t *metrics(const struct client *client) {
    json_t *counted = json_object(), *histograms = json_object();
#define ADD_COUNTER(name, help) counted = metric(counted, #name, help, counters.name);
#define ADD_HISTOGRAM(name, first_bound, scale, help) \
    histograms = with(histograms, #name, describe_histogram(&counters.name, scale, help));
    COUNTERS(ADD_COUNTER)
    HISTOGRAMS(ADD_HISTOGRAM)
    json_t *all = with(json_object(), "device", json_string(client->server->backend->device.uuid));
    all = with(all, "counters", counted);
    return with(with(all, "gauges", gauges(client->server)), "histograms", histograms);
}

static const struct {
    const char *name;
    json_t *(*describe)(const struct client *client);
} topics[] = {
    {"status", status},         {"ops", operations},  {"arrays", own_arrays},
    {"all-arrays", all_arrays}, {"clients", clients}, {"metrics", metrics},
};

static bool knows_every_user(struct request *request) {
    bool known = true;
    for (const struct account *account = request->client->server->allocator.accounts; account;
         account = account->hh.next)
        if (sees_all_users(request->client) || account == request->client->account)
            known = named_knows_user(request, account->uid) && known;
    return known;
}

enum job_state handle_query(struct job *job) {
    struct request *request = request_of(job);
    const char *topic = request->message->query->topic;
    if (!strncmp(topic, "function ", strlen("function ")))
        return function_describe(request, topic + strlen("function "));
    for (size_t i = 0; i < COUNT_OF(topics); i++) {
        if (strcmp(topic, topics[i].name) != 0)
            continue;
        if (topics[i].describe == clients && !knows_every_user(request))
            return request_restart_or_fail(request);
        json_t *answer = topics[i].describe(request->client);
        char *text = json_text(answer);
        json_decref(answer);
        if (!text)
            return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
        if (request_add_cleanup(request, free, text))
            request->reply.text = text;
        return JOB_DONE;
    }
    return job_fail(job, GPUOPS_NOT_FOUND,
                    "no topic '%.64s': there are status, ops, arrays, all-arrays, clients, metrics "
                    "and function NAME",
                    topic);
}
