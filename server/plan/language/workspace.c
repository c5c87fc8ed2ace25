/* Allocation that cannot fail, and messages that point into the text. */
#include "server/plan/language/workspace.h"

#include "proto/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
    FIRST_CAPACITY = 8,
    NEARLY_SPENT_BYTES = 64 << 10,
};

void workspace_fail(struct workspace *space, gpuops_status status, const char *format, ...) {
    char cause[sizeof space->error->message], line[24] = "";
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    if (space->at.line > 1)
        snprintf(line, sizeof line, "line %u, ", space->at.line);
    error_format(space->error, status, "%s%scolumn %u: %s%s%s",
                 space->at.in_function ? "in the function, " : "", line, space->at.column,
                 space->subject ? space->subject : "", space->subject ? ": " : "", cause);
    longjmp(space->escape, 1);
}

void *workspace_alloc(struct workspace *space, size_t size) {
    void *memory = arena_alloc(&space->arena, size);
    if (memory)
        return memset(memory, 0, size);
    if (space->arena.allowance < size + NEARLY_SPENT_BYTES)
        workspace_fail(space, GPUOPS_LIMIT, TOO_COMPLEX);
    (void)fail_no_memory(space->error);
    longjmp(space->escape, 1);
}

char *workspace_text(struct workspace *space, const char *text, size_t length) {
    return memcpy(workspace_alloc(space, length + 1), text, length);
}

void *workspace_grow(struct workspace *space, void *items, size_t count, size_t item_size) {
    if (!count)
        return workspace_alloc(space, FIRST_CAPACITY * item_size);
    if (count < FIRST_CAPACITY || !powerof2(count))
        return items;
    return memcpy(workspace_alloc(space, 2 * count * item_size), items, count * item_size);
}
