/* Accounts and their quotas. */
#include "server/store/store.h"

#include "server/base/log.h"
#include "server/store/pool.h"
#include "server/store/region.h"
#include "server/store/staging.h"

#include <inttypes.h>

static const char *const resource_names[RESOURCE_COUNT] = {"device memory", "pinned memory",
                                                           "names", "connections"};

bool store_open(struct store *store, const struct settings *settings, struct backend *backend,
                struct event_base *events, struct error *error) {
    *store = (struct store){.settings = settings, .backend = backend};
    list_init(&store->dying_regions);
    return pool_open(store, events, error) && staging_open(store, error);
}

bool store_close(struct store *store) {
    if (!store->backend)
        return true;
    pool_close(store);
    while (!list_is_empty(&store->dying_regions))
        region_reclaim_piece(store);
    staging_close(store);

    bool clean = true;
    struct account *account = store->accounts;
    HASH_CLEAR(hh, store->accounts);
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

struct account *store_account(struct store *store, uid_t uid) {
    struct account *account;
    HASH_FIND(hh, store->accounts, &uid, sizeof uid, account);
    if (account || !(account = calloc(1, sizeof *account)))
        return account;
    account->store = store;
    account->uid = uid;
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        list_init(&account->pooled[purpose]);
    HASH_ADD(hh, store->accounts, uid, sizeof uid, account);
    if (account->hh.tbl)
        return account;
    free(account);
    return NULL;
}

static uint64_t quota_of(const struct account *account, enum resource resource) {
    const struct settings *settings = account->store->settings;
    const struct user_settings *user = settings_user(settings, account->uid);
    return user && user->has_quota[resource] ? user->quota[resource] : settings->quota[resource];
}

static bool fits(uint64_t used, uint64_t amount, uint64_t limit) {
    return amount <= limit && used <= limit - amount;
}

static bool refuse(const struct account *account, enum resource resource, uint64_t amount,
                   struct error *error) {
    uint64_t quota = quota_of(account, resource);
    if (resource == RESOURCE_DEVICE || resource == RESOURCE_PINNED)
        return fail(error, GPUOPS_LIMIT,
                    "over the quota on %s: uid %u asks for %s and uses %s of its %s",
                    resource_names[resource], account->uid, size_text(amount).text,
                    size_text(account->used[resource]).text, size_text(quota).text);
    return fail(error, GPUOPS_LIMIT,
                "over the quota on %s: uid %u has %" PRIu64 " and may have %" PRIu64,
                resource_names[resource], account->uid, account->used[resource], quota);
}

bool account_charge(struct account *account, enum resource resource, uint64_t amount,
                    struct error *error) {
    struct store *store = account->store;
    if (store->is_restoring) {
        account_force(account, resource, amount);
        return true;
    }
    bool on_device = resource == RESOURCE_DEVICE;
    uint64_t quota = quota_of(account, resource), cap = store->settings->pool_bytes;
    while (!fits(account->used[resource], amount, quota))
        if (!on_device || amount > quota || !pool_trim_one(store, account))
            return refuse(account, resource, amount, error);
    while (on_device && !fits(store->used[resource], amount, cap))
        if (amount > cap || !pool_trim_one(store, NULL))
            return fail(error, GPUOPS_NO_MEMORY,
                        "out of device memory: %s was asked for, and %s of the pool's %s is in use",
                        size_text(amount).text, size_text(store->used[resource]).text,
                        size_text(cap).text);
    account_force(account, resource, amount);
    return true;
}

void account_force(struct account *account, enum resource resource, uint64_t amount) {
    account->used[resource] += amount;
    account->store->used[resource] += amount;
}

void account_refund(struct account *account, enum resource resource, uint64_t amount) {
    account->used[resource] -= amount;
    account->store->used[resource] -= amount;
}
