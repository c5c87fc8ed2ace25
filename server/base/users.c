/* Users' names and numbers. */
#include "server/base/users.h"

#include "server/base/log.h"

#include <errno.h>
#include <pwd.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    DEFAULT_OVERFLOW_ID = 65534
};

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

struct user_name user_name(uid_t uid) {
    struct user_name name;
    const struct passwd *user = getpwuid(uid);
    if (user)
        snprintf(name.text, sizeof name.text, "%s", user->pw_name);
    else
        snprintf(name.text, sizeof name.text, "%u", uid);
    text_make_plain(name.text, "");
    return name;
}

bool user_parse(const char *text, uid_t *uid) {
    if (*text && !text[strspn(text, "0123456789")]) {
        unsigned long long number = strtoull(text, NULL, 10);
        *uid = (uid_t)number;
        return number < (uid_t)-1;
    }
    const struct passwd *user = getpwnam(text);
    if (user)
        *uid = user->pw_uid;
    return user;
}
