/* Jansson ignores a failure to grow the buffer of the token that it reads, or of a key that it
 * writes. So a read keeps a block in reserve, and a write goes to a buffer that need not grow. */
#include "proto/json_text.h"

#include "proto/util.h"

enum {
    /* "{}," takes eighty times its size once it is parsed, so a text is allowed only so much. */
    ALLOWED_BYTES = 64 << 20,
    ALLOWED_FOR_EACH_BYTE = 8,
};

struct reading {
    const char *next, *end;
    void *reserve; /* null once an allocation has failed */
    size_t reserve_size;
    int64_t allowance;
};

static _Thread_local struct reading *current;

static void *allocate(size_t size) {
    void *block = malloc(size);
    if (current)
        current->allowance -= (int64_t)size;
    if (block || !current)
        return block;
    if (size <= current->reserve_size)
        block = current->reserve;
    else
        free(current->reserve);
    current->reserve = NULL;
    return block;
}

__attribute__((constructor)) static void set_allocator(void) {
    json_set_alloc_funcs(allocate, free);
}

/* A byte at a time, so that the text ends at a failure, before the token's buffer is full again. */
static size_t read_byte(void *buffer, size_t room, void *context) {
    (void)room;
    struct reading *reading = context;
    if (reading->next == reading->end || !reading->reserve || reading->allowance < 0)
        return 0;
    *(char *)buffer = *reading->next++;
    return 1;
}

json_t *json_parse(const char *text, size_t size, const char *what, struct error *error) {
    /* The token's buffer starts small, and doubles. */
    size_t reserve_size = 2 * size + 64;
    struct reading reading = {text, text + size, malloc(reserve_size), reserve_size,
                              ALLOWED_BYTES + ALLOWED_FOR_EACH_BYTE * (int64_t)size};
    json_error_t mistake;
    current = &reading;
    json_t *json = json_load_callback(read_byte, &reading, JSON_REJECT_DUPLICATES, &mistake);
    current = NULL;
    if (!reading.reserve) {
        json_decref(json);
        (void)fail_no_memory(error);
        return NULL;
    }
    free(reading.reserve);
    if (!json && reading.allowance < 0)
        error_format(error, GPUOPS_LIMIT, "%s has too many parts", what);
    else if (!json)
        error_format(error, GPUOPS_INVALID, "%s is not JSON: line %d: %s", what, mistake.line,
                     mistake.text);
    return json;
}

char *json_text(const json_t *json) {
    size_t flags = JSON_COMPACT | JSON_REAL_PRECISION(12), size = json_dumpb(json, NULL, 0, flags);
    char *text = size ? malloc(size + 1) : NULL;
    if (!text || json_dumpb(json, text, size, flags) != size) {
        free(text);
        return NULL;
    }
    text[size] = '\0';
    return text;
}
