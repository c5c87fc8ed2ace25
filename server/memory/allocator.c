/* Accounts and their quotas. */
#include "server/memory/allocator.h"

#include "server/base/log.h"
#include "server/memory/pool.h"
#include "server/memory/region.h"
#include "server/memory/staging.h"

#include <inttypes.h>
#include <sys/resource.h>

enum {
    /* For the driver, the event loop, sandboxes, compilers, and connections being refused. */
    OWN_DESCRIPTORS = 160,
    /* A uid leaves free this fraction of what it holds, up to MOST_LEFT_FREE. */
    LEFT_FREE_DIVISOR = 8,
    MOST_LEFT_FREE = 1 << 30,
    ESSENTIAL_DIVISOR = 8,
};

static const char *const resource_names[RESOURCE_COUNT] = {
    "device memory",           "pinned memory",         "names", "connections", "disk space",
    "descriptors (ulimit -n)", "slabs for named arrays"};

void account_init(struct account *account, struct allocator *allocator, uid_t uid) {
    account->allocator = allocator;
    account->uid = uid;
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        list_init(&account->pooled[purpose]);
}

bool allocator_open(struct allocator *allocator, const struct settings *settings,
                    struct backend *backend, struct event_base *events, struct error *error) {
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    *allocator = (struct allocator){
        .settings = settings,
        .backend = backend,
        .max_descriptors = files.rlim_cur - MIN(files.rlim_cur / 2, (rlim_t)OWN_DESCRIPTORS),
        /* Pinned pages cannot be swapped, and the machine needs some for itself. */
        .max_pinned_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) / 4 * 3 * (uint64_t)getpagesize(),
    };
    list_init(&allocator->dying_regions);
    account_init(&allocator->own, allocator, (uid_t)-1);
    return pool_open(allocator, events, error) && staging_open(allocator, error);
}

bool allocator_close(struct allocator *allocator) {
    if (!allocator->backend)
        return true;
    pool_close(allocator);
    while (!list_is_empty(&allocator->dying_regions))
        region_reclaim_piece(allocator);
    staging_close(allocator);

    bool clean = true;
    struct account *account = allocator->accounts;
    HASH_CLEAR(hh, allocator->accounts);
    while (account) {
        struct account *next = account->hh.next;
        for (int resource = 0; resource < RESOURCE_COUNT; resource++)
            if (account->used[resource]) {
                log_message(LOG_ERR, "leak: uid %u is still charged %" PRIu64 " for %s",
                            account->uid, account->used[resource], resource_names[resource]);
                clean = false;
            }
        free(account);
        account = next;
    }
    return clean;
}

struct account *allocator_account(struct allocator *allocator, uid_t uid) {
    struct account *account;
    HASH_FIND(hh, allocator->accounts, &uid, sizeof uid, account);
    if (account || !(account = calloc(1, sizeof *account)))
        return account;
    account_init(account, allocator, uid);
    HASH_ADD(hh, allocator->accounts, uid, sizeof uid, account);
    if (account->hh.tbl)
        return account;
    free(account);
    return NULL;
}

static uint64_t quota_of(const struct account *account, enum resource resource) {
    if (resource >= QUOTA_COUNT || account == &account->allocator->own)
        return UNLIMITED;
    const struct settings *settings = account->allocator->settings;
    const struct user_settings *user = settings_user(settings, account->uid);
    return user && user->has_quota[resource] ? user->quota[resource] : settings->quota[resource];
}

static bool fits(uint64_t used, uint64_t amount, uint64_t limit) {
    return amount <= limit && used <= limit - amount;
}

static bool refuse(const struct account *account, enum resource resource, uint64_t amount,
                   struct error *error) {
    uint64_t quota = quota_of(account, resource);
    if (resource == RESOURCE_DEVICE || resource == RESOURCE_PINNED || resource == RESOURCE_DISK)
        return fail(error, GPUOPS_LIMIT,
                    "over the quota on %s: uid %u asks for %s and uses %s of its %s",
                    resource_names[resource], account->uid, size_text(amount).text,
                    size_text(account->used[resource]).text, size_text(quota).text);
    return fail(error, GPUOPS_LIMIT,
                "over the quota on %s: uid %u has %" PRIu64 " and may have %" PRIu64,
                resource_names[resource], account->uid, account->used[resource], quota);
}

/* What all uids together may hold, and how much of that is free. */
struct supply {
    uint64_t total, free;
    const char *whose;
};

static struct supply supply_of(const struct allocator *allocator, enum resource resource) {
    const uint64_t totals[RESOURCE_COUNT] = {
        [RESOURCE_DEVICE] = allocator->settings->pool_bytes,
        [RESOURCE_PINNED] = allocator->max_pinned_bytes,
        [RESOURCE_NAMES] = allocator->max_names,
        [RESOURCE_CONNECTIONS] = allocator->settings->max_connections,
        [RESOURCE_DISK] = UNLIMITED,
        [RESOURCE_DESCRIPTORS] = allocator->max_descriptors,
        [RESOURCE_STORED_SLABS] = allocator->max_stored_slabs,
    };
    uint64_t total = totals[resource], unused = total - MIN(total, allocator->used[resource]);
    if (resource != RESOURCE_DEVICE)
        return (struct supply){total, unused, "daemon"};
    uint64_t on_device =
        allocator->backend->ops->free_bytes(allocator->backend) + allocator->freeing_bytes;
    on_device -= MIN(on_device, allocator->promised_bytes);
    return on_device < unused
               ? (struct supply){allocator->backend->device.memory_bytes, on_device, "device"}
               : (struct supply){total, unused, "pool"};
}

static bool refuse_supply(enum resource resource, uint64_t amount, struct supply supply,
                          struct error *error) {
    const char *why = amount <= supply.free ? ", but the last of it is kept for other users" : "";
    if (resource == RESOURCE_DEVICE || resource == RESOURCE_PINNED)
        return fail(error, GPUOPS_NO_MEMORY,
                    "out of %s: %s was asked for, and %s of the %s's %s is free%s",
                    resource_names[resource], size_text(amount).text, size_text(supply.free).text,
                    supply.whose, size_text(supply.total).text, why);
    return fail(error, GPUOPS_LIMIT,
                "out of %s: %" PRIu64 " of the daemon's %" PRIu64 " are free%s",
                resource_names[resource], supply.free, supply.total,
                *why ? ", but those are kept for other users" : "");
}

/* The more a uid holds, the more it must leave free. So no uid can take all, however many there
 * are, and nothing has to be set aside for uids that never come. */
static bool charge(struct account *account, enum resource resource, uint64_t amount,
                   uint64_t leniency, struct error *error) {
    struct allocator *allocator = account->allocator;
    if (allocator->ignores_quotas) {
        account_force(account, resource, amount);
        return true;
    }
    bool on_device = resource == RESOURCE_DEVICE;
    uint64_t quota = quota_of(account, resource);
    while (!fits(account->used[resource], amount, quota))
        if (!on_device || amount > quota || !pool_trim_one(allocator, account))
            return refuse(account, resource, amount, error);
    for (;;) {
        struct supply supply = supply_of(allocator, resource);
        uint64_t held = account->used[resource] + amount;
        if (fits(MIN(held / LEFT_FREE_DIVISOR, (uint64_t)MOST_LEFT_FREE) / leniency, amount,
                 supply.free))
            break;
        /* An idle slab holds descriptors too. */
        bool may_trim = on_device || resource == RESOURCE_DESCRIPTORS;
        if (!may_trim || amount > supply.total || !pool_trim_one(allocator, NULL))
            return refuse_supply(resource, amount, supply, error);
    }
    account_force(account, resource, amount);
    return true;
}

bool account_charge(struct account *account, enum resource resource, uint64_t amount,
                    struct error *error) {
    return charge(account, resource, amount, 1, error);
}

bool account_charge_essential(struct account *account, enum resource resource, uint64_t amount,
                              struct error *error) {
    return charge(account, resource, amount, ESSENTIAL_DIVISOR, error);
}

uint64_t account_device_room(const struct account *account) {
    struct allocator *allocator = account->allocator;
    uint64_t quota = quota_of(account, RESOURCE_DEVICE);
    uint64_t held = account->used[RESOURCE_DEVICE] - pool_idle_bytes(account);
    return MIN(quota - MIN(quota, held),
               supply_of(allocator, RESOURCE_DEVICE).free + allocator->idle_bytes);
}

void account_force(struct account *account, enum resource resource, uint64_t amount) {
    account->used[resource] += amount;
    account->allocator->used[resource] += amount;
}

void account_refund(struct account *account, enum resource resource, uint64_t amount) {
    account->used[resource] -= amount;
    account->allocator->used[resource] -= amount;
}
