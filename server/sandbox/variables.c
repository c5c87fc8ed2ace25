/* Tracks changes to an image's variables, and losses of them. */
#include "server/sandbox/variables.h"

#include "server/sandbox/sandboxes.h"

#include <string.h>

static const char SANDBOX_ENDED[] = "when the sandbox ended";
static const char UNLOADED[] = "in a restart, a fork, or when its kernels were freed";
static const char OTHER_COPY[] =
    "to another copy of the file's variables (kernels of a template share one only if the source "
    "instantiates them)";

static size_t count_of(const struct variables *variables) {
    return variables->signature ? variables->signature->n_variables : 0;
}

static struct variables *next_copy(const struct variables *variables) {
    return CONTAINER_OF(variables->copies.next, struct variables, copies);
}

static void lose(struct variable *variable, uint64_t bytes, const char *how) {
    if (bytes <= variable->lost_bytes)
        return;
    variable->lost_bytes = bytes;
    variable->lost_how = how;
}

static struct variable *find(const struct variables *variables, const char *spelling) {
    for (size_t i = 0; i < count_of(variables); i++)
        if (!strcmp(variables->signature->variables[i]->spelling, spelling))
            return &variables->each[i];
    return NULL;
}

static void outdate(struct variables *copy, const struct variables *changed, size_t index,
                    uint64_t bytes) {
    struct variable *stale = find(copy, changed->signature->variables[index]->spelling);
    if (stale)
        lose(stale, bytes, OTHER_COPY);
}

bool variables_init(struct variables *variables, const Gpuops__Signature *signature,
                    struct variables *copy, struct error *error) {
    struct variable *each = calloc(signature->n_variables + 1, sizeof *each);
    if (!each)
        return fail_no_memory(error);
    *variables = (struct variables){.signature = signature, .each = each};
    list_init(&variables->copies);
    if (copy)
        list_append(&copy->copies, &variables->copies);
    for (copy = next_copy(variables); copy != variables; copy = next_copy(copy))
        for (size_t i = 0; i < count_of(copy); i++)
            outdate(variables, copy, i, copy->each[i].changed_bytes);
    return true;
}

void variables_free(struct variables *variables) {
    if (variables->each)
        list_remove(&variables->copies);
    free(variables->each);
}

bool variables_have_changed(const struct variables *variables) {
    for (size_t i = 0; i < count_of(variables); i++)
        if (variables->each[i].changed_bytes)
            return true;
    return false;
}

uint64_t variables_changed_bytes(const struct variables *variables, const char *spelling) {
    const struct variable *variable = find(variables, spelling);
    return variable ? MAX(variable->changed_bytes, variable->lost_bytes) : 0;
}

static uint64_t bytes_given(const struct arguments *arguments, size_t index) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < arguments->binding_count; i++)
        if (arguments->bindings[i].is_setting && arguments->bindings[i].target == index)
            bytes = MAX(bytes, arguments->bindings[i].size);
    return bytes;
}

bool variables_note_launch(struct variables *variables, const struct arguments *arguments,
                           struct error *error) {
    for (size_t i = 0; i < count_of(variables); i++) {
        const struct variable *variable = &variables->each[i];
        const Gpuops__Slot *slot = variables->signature->variables[i];
        if (!variable->lost_bytes ||
            bytes_given(arguments, i) >= MIN(variable->lost_bytes, slot->size))
            continue;
        variables->has_refused = true;
        return fail(error, GPUOPS_GONE, "the symbol '%.200s' lost its value %s: set %s again%s",
                    slot->spelling, variable->lost_how,
                    bytes_given(arguments, i) ? "all of it" : "it",
                    slot->writable ? ", or load the kernel again to go on without the values of "
                                     "its __device__ variables"
                                   : "");
    }
    variables->has_refused = false;
    for (size_t i = 0; i < count_of(variables); i++) {
        struct variable *variable = &variables->each[i];
        const Gpuops__Slot *slot = variables->signature->variables[i];
        uint64_t bytes = slot->writable ? slot->size : bytes_given(arguments, i);
        variable->lost_bytes = 0;
        variable->changed_bytes = MAX(variable->changed_bytes, bytes);
        for (struct variables *copy = next_copy(variables); bytes && copy != variables;
             copy = next_copy(copy))
            outdate(copy, variables, i, bytes);
    }
    return true;
}

void variables_lose_all(struct variables *variables) {
    for (size_t i = 0; i < count_of(variables); i++)
        lose(&variables->each[i], variables->each[i].changed_bytes, SANDBOX_ENDED);
}

void variables_lose_earlier(struct variables *variables, const char *spelling, uint64_t bytes) {
    struct variable *variable = find(variables, spelling);
    if (!variable)
        return;
    variable->changed_bytes = MAX(variable->changed_bytes, bytes);
    lose(variable, bytes, UNLOADED);
}

void variables_accept_loss(struct variables *variables) {
    for (size_t i = 0; variables->has_refused && i < count_of(variables); i++)
        if (variables->signature->variables[i]->writable)
            variables->each[i].lost_bytes = variables->each[i].changed_bytes = 0;
    variables->has_refused = false;
}
