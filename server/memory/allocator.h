/* All memory, and whose it is. Every allocation is charged to the account of a uid. */
#pragma once

#include "kernels/backend.h"
#include "proto/list.h"
#include "server/base/settings.h"
#include "server/base/wait_queue.h"

#include <event2/event.h>
#include <uthash.h>

struct span;

/* Who a client is, by SO_PEERCRED and SO_PEERGROUPS, or by the config for a tenant's socket. */
struct identity {
    uid_t uid;
    gid_t gid;
    pid_t pid;
    gid_t *groups;
    size_t group_count;
};

/* Sandboxes map arrays, and never scratch, from which built-in kernels take addresses. */
enum purpose {
    PURPOSE_ARRAY,
    PURPOSE_SCRATCH,
    PURPOSE_COUNT,
};

/* Lives as long as the allocator. */
struct account {
    struct allocator *allocator;
    uid_t uid;
    uint64_t used[RESOURCE_COUNT];
    uint64_t staged_bytes, staged_reserve_bytes;
    uint64_t buffered_bytes;       /* of its connections' messages */
    uint64_t saved_variable_bytes; /* of its kernels' variables, in the daemon's memory */
    uint64_t gpu_ns;
    uint32_t region_count;
    uint32_t returning;    /* spans that nothing uses any more, but that are still charged */
    uint32_t old_versions; /* of others' arrays, which it pays for while it reads them */
    uint32_t old_versions_of_jobs; /* those that go without its clients doing anything */
    struct link pooled[PURPOSE_COUNT];
    UT_hash_handle hh;
};

struct allocator {
    const struct settings *settings;
    struct backend *backend;
    struct account *accounts;
    struct account own; /* the daemon's, for scratch that holds many uids' data; it has no quota */
    uint64_t used[RESOURCE_COUNT];
    /* For all accounts together. The catalog sets the last two. */
    uint64_t max_descriptors, max_pinned_bytes, max_names, max_stored_slabs;
    uint64_t last_span_id;
    /* For what the last daemon had granted, and for what a collection needs in order to shrink. */
    bool ignores_quotas;

    uint64_t idle_bytes;    /* in the pool's slabs that hold nothing */
    struct link idle_slabs; /* oldest first */
    struct event *trim_timer;
    uint64_t next_trim_ns; /* 0 while the timer is not set */
    struct link dying_regions;
    struct staging *staging;
    uint64_t freeing_bytes;  /* refunded, but a worker has yet to give them to the driver */
    uint64_t promised_bytes; /* of slabs that a worker has yet to make */
    bool device_was_full;    /* that refused the last allocation, though those bytes would do */
    bool has_freed_large;    /* and the driver may still be clearing that slab */
    struct wait_queue memory_returned;
    /* While set, a worker may be left to clear a new span, which joins this list: see
     * span_start_clearing. */
    struct link *uncleared_spans;

    /* Set by whoever borrows spans: asks for span_return, now or later, once for each loan. */
    void (*recall)(void *context, struct span *span);
    void *recall_context;
    /* Set by whoever holds memory that it can do without, of `owner` or else of anyone. True if
     * some is now on its way back. */
    bool (*reclaim)(void *context, const struct account *owner);
    void *reclaim_context;
};

bool allocator_open(struct allocator *allocator, const struct settings *settings,
                    struct backend *backend, struct event_base *events, struct error *error);
/* With the device drained and every buffer dropped. False if anything is still charged. */
bool allocator_close(struct allocator *allocator);

/* For a zeroed account that is no uid's, and that the allocator does not list. */
void account_init(struct account *account, struct allocator *allocator, uid_t uid);
/* Null if memory ran out. */
struct account *allocator_account(struct allocator *allocator, uid_t uid);
/* Checks the quota, and that some of what all uids share stays free for the others. For device
 * memory it trims the pool before it refuses. */
bool account_charge(struct account *account, enum resource resource, uint64_t amount,
                    struct error *error);
/* For what a uid needs to work at all, such as scratch: less has to stay free, so that a uid which
 * holds much is not locked out when another fills the rest. */
bool account_charge_essential(struct account *account, enum resource resource, uint64_t amount,
                              struct error *error);
/* The device memory that is free or idle, as far as the account's quota lets it have that. */
uint64_t account_device_room(const struct account *account);
/* For what exists already, such as restored arrays: may leave the account over its quota. */
void account_force(struct account *account, enum resource resource, uint64_t amount);
void account_refund(struct account *account, enum resource resource, uint64_t amount);
