/* Users' names and numbers. */
#include "server/base/users.h"

#include "server/base/log.h"

#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void users_prepare(void) {
    getpwuid(0);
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
