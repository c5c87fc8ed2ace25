/* Users' names and numbers. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* For start-up: reads the user namespace's maps, and makes the process's first look-up, in which
 * glibc crashes if an allocation fails. */
void users_prepare(void);

/* Whether the kernel also reports this id for those that the daemon's user namespace lacks. */
bool uid_is_ambiguous(uid_t uid);
bool gid_is_ambiguous(gid_t gid);

/* The login name, or else the number. Returned by value: user_name(uid).text */
struct user_name {
    char text[64];
};
struct user_name user_name(uid_t uid);
/* Takes a login name or a number. */
bool user_parse(const char *text, uid_t *uid);
