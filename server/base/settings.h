/* What the operator has chosen. service/config.c fills it in, and again on a reload. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/types.h>

enum resource {
    RESOURCE_DEVICE, /* bytes */
    RESOURCE_PINNED, /* bytes */
    RESOURCE_NAMES,
    RESOURCE_CONNECTIONS,
    RESOURCE_DISK, /* bytes of named arrays that are not temporary */
    RESOURCE_DESCRIPTORS,
    RESOURCE_STORED_SLABS, /* of named arrays */
    RESOURCE_COUNT,
    QUOTA_COUNT = RESOURCE_DESCRIPTORS, /* those before it have a quota in the config */
};

#define UNLIMITED UINT64_MAX

enum tier {
    TIER_AUTO,
    TIER_INTERPRETER,
    TIER_FUSED, /* jobs wait for their fused kernel */
};

enum {
    MAX_CONFIG_SECTIONS = 256,
    MAX_TENANT_GROUPS = 8192, /* of all tenants together */
};

/* A [user NAME] section. */
struct user_settings {
    uid_t uid;
    uint64_t quota[QUOTA_COUNT];
    bool has_quota[QUOTA_COUNT];
    bool trusted; /* may launch trusted kernels */
};

/* An [array NAME] section: a .npy file to load at start. */
struct preload {
    char name[65];
    char file[1024];
    uid_t owner;
    char share[80];
};

/* A [socket PATH] section: whoever connects there is this user. */
struct tenant {
    char socket[108];
    uid_t uid;
    uint64_t socket_mode;
    size_t first_group, group_count; /* in tenant_groups */
};

struct settings {
    /* Read at start only. */
    char socket[108];
    char backend[8];
    char device[48];
    uint64_t socket_mode;
    char state_folder[1024]; /* empty: nothing is saved; or "auto" */
    char cache_folder[1024]; /* empty: no disk cache */
    uint64_t cache_bytes;
    uint64_t compile_seconds;
    uint64_t compile_bytes;
    struct preload preloads[MAX_CONFIG_SECTIONS];
    size_t preload_count;

    int log_level;
    int tier;
    bool spin;
    uint64_t pool_bytes;
    uint64_t idle_slab_seconds;
    uint64_t max_connections;
    uint64_t drain_seconds;
    uint64_t stuck_seconds;
    uint64_t park_seconds; /* 0: never */
    uint64_t quota[QUOTA_COUNT];
    struct user_settings users[MAX_CONFIG_SECTIONS];
    size_t user_count;
    struct tenant tenants[MAX_CONFIG_SECTIONS];
    size_t tenant_count;
    gid_t tenant_groups[MAX_TENANT_GROUPS];

    bool user_kernels;
    uint64_t max_sandboxes;
    uint64_t sandbox_idle_seconds;
    uint64_t kernel_deadline_ms; /* where a launch gives none */
    uint64_t max_kernel_deadline_ms;
    char trusted_folder[1024]; /* empty: none */
};

/* Null for a user without a section. */
static inline const struct user_settings *settings_user(const struct settings *settings,
                                                        uid_t uid) {
    for (size_t i = 0; i < settings->user_count; i++)
        if (settings->users[i].uid == uid)
            return &settings->users[i];
    return NULL;
}

/* Null for a socket without a section. */
static inline const struct tenant *settings_tenant(const struct settings *settings,
                                                   const char *socket) {
    for (size_t i = 0; i < settings->tenant_count; i++)
        if (!strcmp(settings->tenants[i].socket, socket))
            return &settings->tenants[i];
    return NULL;
}
