/* What every verb uses: the connection, memory, and a way out. Any failure ends the program. */
#pragma once

#include "proto/util.h"

#include <gpuops.h>
#include <jansson.h>

enum {
    EXIT_USAGE = 2,
    EXIT_NO_DAEMON = 3,
    EXIT_CHANGED = 4,
};

_Noreturn void die(int exit_status, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Runs once before a failure ends the program, to take back what is half done. Null for none. */
void before_dying(void (*undo)(void));

/* Zeroed memory and text that last until the program ends. */
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull));
char *text_of(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));
void *keep(void *allocated) __attribute__((returns_nonnull));

/* Replaces what a terminal would act on, except the characters in `spared`. */
char *make_printable(char *text, const char *spared);

/* Connects on first use, so that wrong usage is found without a daemon. */
gpuops_connection *connection(void);
void disconnect(void);
void check(gpuops_status status);
gpuops_job_options job_options(void);
/* The caller releases it. */
json_t *query(const char *topic);
void print_json(const json_t *json);
/* Reports a failure to write standard output. */
void flush_output(void);
/* Disconnects, frees the memory, and flushes the output. */
void session_end(void);
