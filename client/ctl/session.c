/* The state of one run of gpuopsctl. */
#include "client/ctl/session.h"

#include "client/ctl/arguments.h"
#include "proto/json_text.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

struct kept {
    void *memory;
    struct kept *next;
};

static struct kept *kept;
static gpuops_connection *current;
static void (*pending_undo)(void);

void before_dying(void (*undo)(void)) {
    pending_undo = undo;
}

void die(int exit_status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    char *message;
    bool has_message = vasprintf(&message, format, args) >= 0;
    va_end(args);
    if (pending_undo)
        pending_undo();
    fflush(stdout);
    fprintf(stderr, "gpuopsctl: %s\n",
            has_message ? make_printable(message, "\n\t") : "out of memory");
    _exit(exit_status);
}

void *keep(void *allocated) {
    struct kept *entry = allocated ? malloc(sizeof *entry) : NULL;
    if (!entry)
        die(EXIT_FAILURE, "out of memory");
    *entry = (struct kept){allocated, kept};
    kept = entry;
    return allocated;
}

void *allocate(size_t count, size_t size) {
    return keep(calloc(MAX(count, 1), size));
}

char *text_of(const char *format, ...) {
    va_list args;
    va_start(args, format);
    char *text;
    int length = vasprintf(&text, format, args);
    va_end(args);
    return keep(length < 0 ? NULL : text);
}

char *make_printable(char *text, const char *spared) {
    for (unsigned char *at = (unsigned char *)text; *at; at++) {
        if (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0) /* the C1 controls, in UTF-8 */
            at[0] = at[1] = '?';
        else if ((*at < ' ' || *at == 0x7f) && !strchr(spared, *at))
            *at = '?';
    }
    return text;
}

gpuops_connection *connection(void) {
    if (current)
        return current;
    gpuops_connect_options options = {
        .size = sizeof options,
        .socket = option_text(OPTION_SOCKET),
        .device = option_text(OPTION_DEVICE),
        .timeout_ms = option_milliseconds(OPTION_TIMEOUT),
        .no_spin = option_text(OPTION_NO_SPIN),
    };
    check(gpuops_connect(&options, &current));
    return current;
}

void disconnect(void) {
    if (current)
        gpuops_close(current);
    current = NULL;
}

void check(gpuops_status status) {
    int exit_status = status == GPUOPS_NO_DAEMON ? EXIT_NO_DAEMON
                      : status == GPUOPS_CHANGED ? EXIT_CHANGED
                                                 : EXIT_FAILURE;
    if (status != GPUOPS_OK)
        die(exit_status, "%s", current ? gpuops_error_message(current) : "out of memory");
}

gpuops_job_options job_options(void) {
    return (gpuops_job_options){
        .size = sizeof(gpuops_job_options),
        .priority = option_choice(OPTION_PRIORITY) == 1 ? GPUOPS_BATCH : GPUOPS_INTERACTIVE,
        .deadline_ms = option_milliseconds(OPTION_DEADLINE),
    };
}

json_t *query(const char *topic) {
    const char *text = NULL;
    check(gpuops_query(connection(), topic, &text));
    struct error error;
    json_t *json = json_parse(text, strlen(text), "it", &error);
    if (!json)
        die(EXIT_FAILURE, "cannot read the daemon's %s: %s", topic, error.message);
    return json;
}

void print_json(const json_t *json) {
    if (json_dumpf(json, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12)) < 0)
        die(EXIT_FAILURE, "cannot print JSON: %s", strerror(errno));
    putchar('\n');
}

void flush_output(void) {
    if (fflush(stdout) != 0 || ferror(stdout))
        die(EXIT_FAILURE, "cannot write to standard output: %s", strerror(errno));
}

void session_end(void) {
    flush_output();
    disconnect();
    for (struct kept *next; kept; kept = next) {
        next = kept->next;
        free(kept->memory);
        free(kept);
    }
}
