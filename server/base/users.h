/* Users' names and numbers. */
#pragma once

#include "server/base/wait_queue.h"

#include <stdbool.h>
#include <sys/types.h>

/* For start-up: reads the user namespace's maps, and makes the process's first look-up, in which
 * glibc crashes if an allocation fails. */
void users_prepare(void);

/* Whether the kernel also reports this id for those that the daemon's user namespace lacks. */
bool uid_is_ambiguous(uid_t uid);
bool gid_is_ambiguous(gid_t gid);

/* Has a worker look the uid's name up, if that was not done before. Sets *pending to the queue in
 * which to wait for it, or to null once it is known. False if memory ran out. */
bool user_look_up(uid_t uid, struct wait_queue **pending);
void users_forget(void);

/* The login name, or else the number. Returned by value: user_name(uid).text
 * Without user_look_up it waits for the name service, which only start-up may do. */
struct user_name {
    char text[64];
};
struct user_name user_name(uid_t uid);

/* These wait for the name service, on any thread. */

/* Takes a login name or a number. */
bool user_parse(const char *text, uid_t *uid);
bool group_find(const char *name, gid_t *gid);
/* The primary group and the others; none for a uid with no name. False if they are over *count. */
bool user_groups(uid_t uid, gid_t *groups, size_t *count);
