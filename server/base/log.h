/* The daemon's log: standard error, or structured entries where that is the journal. */
#pragma once

#include <sys/types.h>
#include <syslog.h>

/* Levels are syslog's: LOG_ERR, LOG_WARNING, LOG_INFO, LOG_DEBUG. */
void log_set_level(int level);

/* Control characters and broken UTF-8 are replaced, so a client's text cannot forge a line. */
void log_message(int level, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Likewise, with the client's uid and pid as fields. */
void log_client(int level, uid_t uid, pid_t pid, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* In place: each byte that is not part of valid UTF-8 becomes '?', and so does each control
 * character that is not in `allowed`. */
void text_make_plain(char *text, const char *allowed);
