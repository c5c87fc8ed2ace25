/* Users' names and numbers. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* For start-up: glibc crashes if an allocation fails in a process's first look-up. */
void users_prepare(void);

/* The login name, or else the number. Returned by value: user_name(uid).text */
struct user_name {
    char text[64];
};
struct user_name user_name(uid_t uid);
/* Takes a login name or a number. */
bool user_parse(const char *text, uid_t *uid);
