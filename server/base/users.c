/* Users' names and numbers. */
#include "server/base/users.h"

#include "server/base/log.h"
#include "server/base/workers.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    DEFAULT_OVERFLOW_ID = 65534,
    USER_RECORD_BYTES = 16 << 10,
    /* A group's record lists its members. */
    MAX_GROUP_RECORD_BYTES = 64 << 20,
};

/* Kept until the daemon ends, since asking may mean a network. */
struct known_user {
    struct known_user *next;
    struct task lookup;
    uid_t uid;
    struct user_name name;
};

static struct known_user *known_users;

static uint32_t ambiguous_uid = UINT32_MAX, ambiguous_gid = UINT32_MAX;

/* Adds up the last number of each line. */
static bool sum_last_column(const char *path, uint64_t *sum) {
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    *sum = 0;
    for (char line[64]; fgets(line, sizeof line, file);)
        *sum += strtoull(strrchr(line, ' ') ?: line, NULL, 10);
    fclose(file);
    return true;
}

/* UINT32_MAX where every id is mapped, as it is in a kernel with no user namespaces. */
static uint32_t find_ambiguous_id(const char *map, const char *overflow) {
    uint64_t mapped, id = DEFAULT_OVERFLOW_ID;
    if (sum_last_column(map, &mapped) ? mapped == UINT32_MAX : errno == ENOENT)
        return UINT32_MAX;
    sum_last_column(overflow, &id);
    return (uint32_t)id;
}

void users_prepare(void) {
    ambiguous_uid = find_ambiguous_id("/proc/self/uid_map", "/proc/sys/kernel/overflowuid");
    ambiguous_gid = find_ambiguous_id("/proc/self/gid_map", "/proc/sys/kernel/overflowgid");
    getpwuid(0);
}

bool uid_is_ambiguous(uid_t uid) {
    return uid == ambiguous_uid;
}

bool gid_is_ambiguous(gid_t gid) {
    return gid == ambiguous_gid;
}

static struct user_name ask_name(uid_t uid) {
    struct user_name name;
    struct passwd record, *user = NULL;
    char strings[USER_RECORD_BYTES];
    getpwuid_r(uid, &record, strings, sizeof strings, &user);
    if (user)
        snprintf(name.text, sizeof name.text, "%s", user->pw_name);
    else
        snprintf(name.text, sizeof name.text, "%u", uid);
    text_make_plain(name.text, "");
    return name;
}

static void look_up(struct task *task) {
    struct known_user *user = CONTAINER_OF(task, struct known_user, lookup);
    user->name = ask_name(user->uid);
}

static void free_user(struct task *task) {
    free(CONTAINER_OF(task, struct known_user, lookup));
}

static struct known_user *find_user(uid_t uid) {
    struct known_user *user = known_users;
    while (user && user->uid != uid)
        user = user->next;
    return user;
}

bool user_look_up(uid_t uid, struct wait_queue **pending) {
    struct known_user *user = find_user(uid);
    if (!user) {
        if (!(user = malloc(sizeof *user)))
            return false;
        *user =
            (struct known_user){known_users, {.run = look_up, .destroy = free_user}, .uid = uid};
        known_users = user;
        task_start(TASK_NAMES, &user->lookup);
    }
    *pending = user->lookup.is_pending ? &user->lookup.ended : NULL;
    return true;
}

void users_forget(void) {
    while (known_users) {
        struct known_user *user = known_users;
        known_users = user->next;
        task_release(&user->lookup);
    }
}

struct user_name user_name(uid_t uid) {
    const struct known_user *user = find_user(uid);
    return user && !user->lookup.is_pending ? user->name : ask_name(uid);
}

bool user_parse(const char *text, uid_t *uid) {
    if (*text && !text[strspn(text, "0123456789")]) {
        unsigned long long number = strtoull(text, NULL, 10);
        *uid = (uid_t)number;
        return number < (uid_t)-1;
    }
    struct passwd record, *user = NULL;
    char strings[USER_RECORD_BYTES];
    getpwnam_r(text, &record, strings, sizeof strings, &user);
    if (user)
        *uid = user->pw_uid;
    return user;
}

bool group_find(const char *name, gid_t *gid) {
    struct group record, *group = NULL;
    int failure = ERANGE;
    for (size_t size = USER_RECORD_BYTES; failure == ERANGE && size <= MAX_GROUP_RECORD_BYTES;
         size *= 4) {
        char *strings = malloc(size);
        failure = strings ? getgrnam_r(name, &record, strings, size, &group) : ENOMEM;
        free(strings);
    }
    if (group)
        *gid = group->gr_gid;
    return group;
}

bool user_groups(uid_t uid, gid_t *groups, size_t *count) {
    struct passwd record, *user = NULL;
    char strings[USER_RECORD_BYTES];
    getpwuid_r(uid, &record, strings, sizeof strings, &user);
    int found = user ? (int)*count : 0;
    if (user && getgrouplist(user->pw_name, user->pw_gid, groups, &found) < 0)
        return false;
    *count = (size_t)found;
    return true;
}
