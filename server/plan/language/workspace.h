/* The memory of one parse or one planning, and how either fails.
 *
 * All that either makes lives in one arena, so a mistake found at any depth has nothing to undo: it
 * fills in the error and jumps to `escape`. Nothing in this folder returns a failure otherwise. */
#pragma once

#include "proto/arena.h"
#include "proto/error.h"
#include "proto/util.h"

#include <setjmp.h>

struct position {
    uint32_t line, column; /* from 1 */
    bool in_function;      /* of a named function's text, not the caller's */
};

struct workspace {
    struct arena arena;
    struct error *error;
    struct position at;  /* what a message points to */
    const char *subject; /* the function that it is about, if any */
    jmp_buf escape;
};

_Noreturn void workspace_fail(struct workspace *space, gpuops_status status, const char *format,
                              ...) __attribute__((format(printf, 3, 4), cold));

/* For anything that has a workspace called `space`. */
#define refuse(owner, ...) workspace_fail(&(owner)->space, GPUOPS_INVALID, __VA_ARGS__)
#define refuse_past_limit(owner, ...) workspace_fail(&(owner)->space, GPUOPS_LIMIT, __VA_ARGS__)

#define TOO_COMPLEX "the expression is too complex; split it in several"

/* Zeroed. */
void *workspace_alloc(struct workspace *space, size_t size) __attribute__((returns_nonnull));
char *workspace_text(struct workspace *space, const char *text, size_t length);
/* Gives `items`, or a copy of them, with room for one more. Start from null and grow by ones. */
void *workspace_grow(struct workspace *space, void *items, size_t count, size_t item_size)
    __attribute__((returns_nonnull));
