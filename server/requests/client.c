/* A client's life, and its table of handles. */
#include "server/requests/client.h"

#include "server/memory/span.h"
#include "server/requests/kernel.h"

#include <inttypes.h>

enum {
    /* Its socket and its lane. */
    CONNECTION_DESCRIPTORS = 2,
    /* So that a uid which holds much can always come and free some. */
    ESSENTIAL_CONNECTIONS = 4,
};

static const struct {
    const char *name;
    uint32_t limit;
    gpuops_status if_unknown;
} kinds[HANDLE_KIND_COUNT] = {
    [HANDLE_ARRAY] = {"device array", MAX_HANDLES, GPUOPS_NOT_FOUND},
    [HANDLE_REGION] = {"region", MAX_REGIONS, GPUOPS_NOT_FOUND},
    [HANDLE_EXPRESSION] = {"prepared expression", MAX_PROGRAMS, GPUOPS_UNKNOWN_PROGRAM},
    [HANDLE_KERNEL] = {"loaded kernel", MAX_PROGRAMS, GPUOPS_UNKNOWN_PROGRAM},
    [HANDLE_SNAPSHOT] = {"snapshot", MAX_SNAPSHOTS, GPUOPS_NOT_FOUND},
};

static bool charge_connection(struct account *account, struct error *error) {
    bool is_essential = account->used[RESOURCE_CONNECTIONS] < ESSENTIAL_CONNECTIONS;
    if (!account_charge(account, RESOURCE_CONNECTIONS, 1, error))
        return false;
    if ((is_essential ? account_charge_essential : account_charge)(account, RESOURCE_DESCRIPTORS,
                                                                   CONNECTION_DESCRIPTORS, error))
        return true;
    account_refund(account, RESOURCE_CONNECTIONS, 1);
    return false;
}

static void refund_connection(struct account *account) {
    account_refund(account, RESOURCE_CONNECTIONS, 1);
    account_refund(account, RESOURCE_DESCRIPTORS, CONNECTION_DESCRIPTORS);
}

bool client_open(struct server *server, const struct identity *who, struct transport *transport,
                 struct client **client, struct error *error) {
    struct account *account = allocator_account(&server->allocator, who->uid);
    if (!account)
        return fail_no_memory(error);
    if (!charge_connection(account, error))
        return false;
    struct client *made = calloc(1, sizeof *made);
    if (!made || !job_queue_init(&made->queue, &server->engine, account)) {
        refund_connection(account);
        free(made);
        return fail_no_memory(error);
    }
    made->server = server;
    made->transport = transport;
    made->id = ++server->last_client_id;
    made->who = *who;
    made->account = account;
    list_append(&server->clients, &made->link);
    *client = made;
    return true;
}

void client_stop_jobs(struct client *client) {
    LIST_FOR_EACH (struct job, job, &client->queue.jobs, in_queue)
        job_stop(job, GPUOPS_CANCELLED);
}

void client_close(struct client *client) {
    client->transport = NULL;
    client->closing = true;
    job_queue_discard(&client->queue);
    client->closing = false;
    client_settle(client);
}

void client_settle(struct client *client) {
    if (client->transport || client->closing || client->queue.count)
        return;
    handles_release_all(client);
    kernel_free_unused_owners(client, 0);
    refund_connection(client->account);
    list_remove(&client->link);
    free(client->who.groups);
    free(client);
}

static unsigned hash_of(uint64_t id) {
    return (unsigned)hash_word(0, id);
}

static struct handle *look_up(const struct client *client, uint64_t id) {
    struct handle *handle;
    HASH_FIND_BYHASHVALUE(hh, client->handles, &id, sizeof id, hash_of(id), handle);
    return handle;
}

/* `sign` is 1 or -1. */
static void tally(struct client *client, const struct handle *handle, int sign) {
    client->handle_counts[handle->kind] += sign;
    if (handle->kind == HANDLE_ARRAY)
        client->device_bytes += sign * ((struct array *)handle->object)->buffer->size;
    if (handle->kind == HANDLE_REGION)
        client->pinned_bytes += sign * ((struct buffer *)handle->object)->size;
}

bool handle_add(struct client *client, enum handle_kind kind, void *object,
                void (*drop)(void *object), uint64_t *id, struct error *error) {
    if (client->handle_counts[kind] == kinds[kind].limit)
        return fail(error, GPUOPS_LIMIT, "a connection may hold %u %ss: free some first",
                    kinds[kind].limit, kinds[kind].name);
    struct handle *handle = malloc(sizeof *handle);
    if (!handle)
        return fail_no_memory(error);
    *handle = (struct handle){++client->last_handle, kind, object, drop, {0}};
    HASH_ADD_BYHASHVALUE(hh, client->handles, id, sizeof handle->id, hash_of(handle->id), handle);
    if (!handle->hh.tbl) {
        free(handle);
        return fail_no_memory(error);
    }
    tally(client, handle, 1);
    *id = handle->id;
    return true;
}

static void drop_array(void *object) {
    struct array *array = object;
    buffer_drop(array->buffer);
    free(array);
}

bool handle_add_array(struct client *client, const struct array *array, uint64_t *id,
                      struct error *error) {
    struct array *copy = malloc(sizeof *copy);
    if (!copy)
        return fail_no_memory(error);
    *copy = *array;
    if (!handle_add(client, HANDLE_ARRAY, copy, drop_array, id, error)) {
        free(copy);
        return false;
    }
    buffer_hold(array->buffer);
    return true;
}

static void drop_region(void *region) {
    buffer_drop(region);
}

bool handle_add_region_buffer(struct client *client, struct buffer *region, uint64_t *id,
                              struct error *error) {
    for (const struct handle *other = client->handles; other; other = other->hh.next)
        client->has_twin_regions |=
            other->kind == HANDLE_REGION &&
            ((struct buffer *)other->object)->span->inode == region->span->inode;
    return handle_add(client, HANDLE_REGION, region, drop_region, id, error) && buffer_hold(region);
}

static OUT_OF_LINE void *find_in_table(struct client *client, enum handle_kind kind, uint64_t id,
                                       struct error *error) {
    struct handle *handle = look_up(client, id);
    if (handle && handle->kind == kind) {
        client->recent_handles[id % RECENT_HANDLES] = handle;
        return handle->object;
    }
    error_format(error, kinds[kind].if_unknown, "handle %" PRIu64 " is no %s of this connection",
                 id, kinds[kind].name);
    return NULL;
}

INLINE void *handle_find(struct client *client, enum handle_kind kind, uint64_t id,
                         struct error *error) {
    const struct handle *recent = client->recent_handles[id % RECENT_HANDLES];
    return recent && recent->id == id && recent->kind == kind
               ? recent->object
               : find_in_table(client, kind, id, error);
}

static void free_handle(struct client *client, struct handle *handle) {
    client->recent_handles[handle->id % RECENT_HANDLES] = NULL;
    tally(client, handle, -1);
    handle->drop(handle->object);
    free(handle);
}

bool handle_release(struct client *client, uint64_t id) {
    struct handle *handle = look_up(client, id);
    if (!handle)
        return false;
    HASH_DEL(client->handles, handle);
    free_handle(client, handle);
    return true;
}

void handles_release_all(struct client *client) {
    struct handle *handle = client->handles;
    HASH_CLEAR(hh, client->handles);
    while (handle) {
        struct handle *next = handle->hh.next;
        free_handle(client, handle);
        handle = next;
    }
}
