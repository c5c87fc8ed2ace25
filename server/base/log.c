/* The daemon's log. */
#include "server/base/log.h"

#include <locale.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

#define SD_JOURNAL_SUPPRESS_LOCATION
#include <systemd/sd-journal.h>

static int threshold = LOG_INFO;

void log_set_level(int level) {
    threshold = level;
}

void text_make_plain(char *text, const char *allowed) {
    static locale_t utf8;
    if (!utf8)
        utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    locale_t before = uselocale(utf8);
    for (char *end = text + strlen(text); text < end;) {
        wchar_t character;
        size_t length = mbrtowc(&character, text, (size_t)(end - text), &(mbstate_t){0});
        if (length > 4 || character > 0x10ffff ||
            (iswcntrl((wint_t)character) && !strchr(allowed, *text)))
            *text++ = '?';
        else
            text += length;
    }
    uselocale(before);
}

static bool stderr_is_journal(void) {
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    if (!stream || fstat(STDERR_FILENO, &status))
        return false;
    char ours[48];
    snprintf(ours, sizeof ours, "%lu:%lu", (unsigned long)status.st_dev,
             (unsigned long)status.st_ino);
    return !strcmp(stream, ours);
}

__attribute__((format(printf, 4, 0))) static void write_entry(int level, uid_t uid, pid_t pid,
                                                              const char *format, va_list args) {
    if (level > threshold)
        return;
    char text[1024];
    vsnprintf(text, sizeof text, format, args);
    text_make_plain(text, "");
    bool about_client = uid != (uid_t)-1;
    if (stderr_is_journal())
        sd_journal_send("MESSAGE=%s", text, "PRIORITY=%d", level,
                        about_client ? "GPUOPS_UID=%u" : NULL, uid, "GPUOPS_PID=%d", pid, NULL);
    else if (about_client)
        fprintf(stderr, "gpuopsd: uid %u, pid %d: %s\n", uid, pid, text);
    else
        fprintf(stderr, "gpuopsd: %s\n", text);
}

void log_message(int level, const char *format, ...) {
    va_list args;
    va_start(args, format);
    write_entry(level, (uid_t)-1, 0, format, args);
    va_end(args);
}

void log_client(int level, uid_t uid, pid_t pid, const char *format, ...) {
    va_list args;
    va_start(args, format);
    write_entry(level, uid, pid, format, args);
    va_end(args);
}
