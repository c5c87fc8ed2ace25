/* The names of changed variables, by a hash of their source. A collision can only cause an error.
 */
#include "client/lib/variables.h"

#include "proto/limits.h"

#include <string.h>

struct changed_variables {
    struct changed_variables *next;
    uint64_t source_hash;
    char *names[MAX_VARIABLES]; /* as a LoadKernel takes them */
    size_t count;
};

/* FNV-1a. False if memory ran out. */
static bool hash_source(const Gpuops__Source *source, uint64_t *hash) {
    uint8_t *bytes = malloc(gpuops__source__get_packed_size(source) + 1);
    if (!bytes)
        return false;
    *hash = 0xcbf29ce484222325;
    for (size_t i = 0, size = gpuops__source__pack(source, bytes); i < size; i++)
        *hash = (*hash ^ bytes[i]) * 0x100000001b3;
    free(bytes);
    return true;
}

static struct changed_variables *find(const gpuops_connection *connection, uint64_t hash) {
    struct changed_variables *changed = connection->changed_variables;
    while (changed && changed->source_hash != hash)
        changed = changed->next;
    return changed;
}

bool variables_recall(gpuops_connection *connection, Gpuops__LoadKernel *load) {
    uint64_t hash = 0;
    if (connection->changed_variables && !hash_source(load->source, &hash))
        return false;
    struct changed_variables *changed = find(connection, hash);
    load->changed_variables = changed ? changed->names : NULL;
    load->n_changed_variables = changed ? changed->count : 0;
    return true;
}

static bool add_name(struct changed_variables *changed, const char *name) {
    for (size_t i = 0; i < changed->count; i++)
        if (!strcmp(changed->names[i], name))
            return true;
    if (changed->count == MAX_VARIABLES || !(changed->names[changed->count] = strdup(name)))
        return false;
    changed->count++;
    return true;
}

bool variables_note(gpuops_connection *connection, const Gpuops__LoadKernel *load,
                    char *const *names, size_t count) {
    uint64_t hash;
    if (!hash_source(load->source, &hash))
        return false;
    struct changed_variables *changed = find(connection, hash);
    if (!changed) {
        if (!(changed = malloc(sizeof *changed)))
            return false;
        *changed =
            (struct changed_variables){.next = connection->changed_variables, .source_hash = hash};
        connection->changed_variables = changed;
    }
    for (size_t i = 0; i < count; i++)
        if (!add_name(changed, names[i]))
            return false;
    return true;
}

void variables_forget_all(gpuops_connection *connection) {
    for (struct changed_variables *changed; (changed = connection->changed_variables);) {
        connection->changed_variables = changed->next;
        for (size_t i = 0; i < changed->count; i++)
            free(changed->names[i]);
        free(changed);
    }
}
