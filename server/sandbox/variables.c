/* Tracks changes to an image's variables, their saved values, and losses. */
#include "server/sandbox/variables.h"

#include <string.h>

enum {
    /* For one uid. Freeing this much takes a few milliseconds of the event loop. */
    MAX_SAVED_BYTES = 64 << 20,
};

static const char *const loss_texts[LOSS_COUNT] = {
    [LOSS_SANDBOX_ENDED] = "when the sandbox ended",
    [LOSS_NOT_SAVED] = "because it could not be saved (it holds addresses, or is over the limit "
                       "for saved variables)",
    [LOSS_EARLIER_IMAGE] =
        "in a crash or stop of the daemon, a fork, or when its kernels were freed",
    [LOSS_OTHER_COPY] = "to another copy of the file's variables (kernels of a template share one "
                        "only if the source "
                        "instantiates them)",
};

static struct variables *next_copy(const struct variables *variables) {
    return CONTAINER_OF(variables->copies.next, struct variables, copies);
}

static void lose(struct variable *variable, uint64_t bytes, enum loss loss) {
    if (bytes <= variable->lost_bytes)
        return;
    variable->lost_bytes = bytes;
    variable->loss = loss;
}

static struct variable *find(const struct variables *variables, const char *spelling) {
    for (size_t i = 0; i < variables_count(variables); i++)
        if (!strcmp(variables->signature->variables[i]->spelling, spelling))
            return &variables->each[i];
    return NULL;
}

static void mark_stale(struct variables *copy, const struct variables *changed, size_t index,
                       uint64_t bytes) {
    struct variable *stale = find(copy, changed->signature->variables[index]->spelling);
    if (stale)
        lose(stale, bytes, LOSS_OTHER_COPY);
}

bool variables_init(struct variables *variables, const Gpuops__Signature *signature,
                    struct account *account, struct variables *copy, struct error *error) {
    struct variable *each = calloc(signature->n_variables + 1, sizeof *each);
    if (!each)
        return fail_no_memory(error);
    *variables = (struct variables){.signature = signature, .account = account, .each = each};
    list_init(&variables->copies);
    if (copy)
        list_append(&copy->copies, &variables->copies);
    for (copy = next_copy(variables); copy != variables; copy = next_copy(copy))
        for (size_t i = 0; i < variables_count(copy); i++)
            mark_stale(variables, copy, i, copy->each[i].changed_bytes);
    return true;
}

void variables_free(struct variables *variables) {
    for (size_t i = 0; i < variables_count(variables); i++)
        variable_free_saved(variables, &variables->each[i]);
    if (variables->each)
        list_remove(&variables->copies);
    free(variables->each);
}

bool variables_have_changed(const struct variables *variables) {
    for (size_t i = 0; i < variables_count(variables); i++)
        if (variables->each[i].changed_bytes)
            return true;
    return false;
}

static uint64_t bytes_copied(const struct arguments *arguments, size_t index, bool is_read) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < arguments->binding_count; i++) {
        const struct binding *binding = &arguments->bindings[i];
        if (binding->is_setting && binding->is_read == is_read && binding->target == index)
            bytes = MAX(bytes, binding->size);
    }
    return bytes;
}

static uint64_t bytes_changed(const struct variables *variables, const struct arguments *arguments,
                              size_t index) {
    const Gpuops__Slot *slot = variables->signature->variables[index];
    return slot->writable && !arguments->settings_only ? slot->size
                                                       : bytes_copied(arguments, index, false);
}

void variables_begin_check(struct variables *variables) {
    for (size_t i = 0; i < variables_count(variables); i++) {
        variables->each[i].coming_lost_bytes = variables->each[i].lost_bytes;
        variables->each[i].coming_loss = variables->each[i].loss;
    }
}

static bool check_variable(struct variables *variables, const struct arguments *arguments,
                           size_t index, struct error *error) {
    struct variable *variable = &variables->each[index];
    const Gpuops__Slot *slot = variables->signature->variables[index];
    uint64_t given = bytes_copied(arguments, index, false);
    /* With no kernel, only the variables that are set or read matter. */
    bool is_read = bytes_copied(arguments, index, true);
    if (arguments->settings_only && !given && !is_read)
        return true;
    if (!is_read && given >= MIN(variable->coming_lost_bytes, slot->size)) {
        variable->coming_lost_bytes = 0;
        return true;
    }
    variables->has_refused = true;
    return fail(error, GPUOPS_GONE, "the symbol '%.120s' lost its value %s: set %s again%s",
                slot->spelling, loss_texts[variable->coming_loss], given ? "all of it" : "it",
                slot->writable ? ", or load the kernel again (or its module, if it came from one) "
                                 "to go on without the values of its __device__ variables"
                               : "");
}

bool variables_check_launch(struct variables *variables, const struct arguments *arguments,
                            struct error *error) {
    for (size_t i = 0; i < variables_count(variables); i++) {
        if (variables->each[i].coming_lost_bytes && !check_variable(variables, arguments, i, error))
            return false;
        for (struct variables *copy = next_copy(variables); copy != variables;
             copy = next_copy(copy)) {
            uint64_t bytes = bytes_changed(variables, arguments, i);
            struct variable *stale =
                bytes ? find(copy, variables->signature->variables[i]->spelling) : NULL;
            if (stale && bytes > stale->coming_lost_bytes) {
                stale->coming_lost_bytes = bytes;
                stale->coming_loss = LOSS_OTHER_COPY;
            }
        }
    }
    return true;
}

void variables_note_launch(struct variables *variables, const struct arguments *arguments) {
    variables->has_refused = false;
    for (size_t i = 0; i < variables_count(variables); i++) {
        struct variable *variable = &variables->each[i];
        uint64_t bytes = bytes_changed(variables, arguments, i);
        variable_free_saved(variables, variable);
        if (bytes || !arguments->settings_only)
            variable->lost_bytes = 0;
        variable->changed_bytes = MAX(variable->changed_bytes, bytes);
        for (struct variables *copy = next_copy(variables); bytes && copy != variables;
             copy = next_copy(copy))
            mark_stale(copy, variables, i, bytes);
    }
}

void variables_note_unload(struct variables *variables, enum loss loss) {
    variables_end_saving(variables);
    for (size_t i = 0; i < variables_count(variables); i++) {
        struct variable *variable = &variables->each[i];
        variable->saved.written_bytes = 0;
        if (!variable->saved.size)
            lose(variable, variable->changed_bytes, loss);
    }
}

void variables_lose_earlier(struct variables *variables, const char *spelling) {
    struct variable *variable = find(variables, spelling);
    if (!variable)
        return;
    variable->changed_bytes = MAX(variable->changed_bytes, 1);
    lose(variable, 1, LOSS_EARLIER_IMAGE);
}

void variables_accept_loss(struct variables *variables) {
    for (size_t i = 0; variables->has_refused && i < variables_count(variables); i++) {
        struct variable *variable = &variables->each[i];
        if (variable->lost_bytes && variables->signature->variables[i]->writable)
            variable->lost_bytes = variable->changed_bytes = 0;
    }
    variables->has_refused = false;
}

bool variable_allocate_saved(struct variables *variables, struct variable *variable,
                             uint64_t size) {
    struct account *account = variables->account;
    struct error unused;
    if (size > MAX_SAVED_BYTES - account->saved_variable_bytes ||
        !account_charge(account, RESOURCE_PINNED, size, &unused))
        return false;
    account->saved_variable_bytes += size;
    variable->saved = (struct saved_value){.bytes = malloc(size), .size = size};
    if (!variable->saved.bytes)
        variable_free_saved(variables, variable);
    return variable->saved.bytes;
}

void variable_free_saved(struct variables *variables, struct variable *variable) {
    if (!variable->saved.size)
        return;
    variables->account->saved_variable_bytes -= variable->saved.size;
    account_refund(variables->account, RESOURCE_PINNED, variable->saved.size);
    free(variable->saved.bytes);
    variable->saved = (struct saved_value){0};
}

bool variables_begin_saving(struct variables *variables) {
    bool has_all = true;
    for (size_t i = 0; i < variables_count(variables); i++) {
        struct variable *variable = &variables->each[i];
        if (variable->changed_bytes && !variable->saved.size)
            has_all &= !variables->signature->variables[i]->has_addresses &&
                       variable_allocate_saved(variables, variable, variable->changed_bytes);
    }
    return has_all;
}

void variables_end_saving(struct variables *variables) {
    for (size_t i = 0; i < variables_count(variables); i++)
        if (variables->each[i].saved.read_bytes < variables->each[i].saved.size)
            variable_free_saved(variables, &variables->each[i]);
}

struct variable *variables_next_to_read(const struct variables *variables) {
    for (size_t i = 0; i < variables_count(variables); i++)
        if (variables->each[i].saved.read_bytes < variables->each[i].saved.size)
            return &variables->each[i];
    return NULL;
}

struct variable *variables_next_to_write(const struct variables *variables) {
    for (size_t i = 0; i < variables_count(variables); i++)
        if (variables->each[i].saved.written_bytes < variables->each[i].saved.size)
            return &variables->each[i];
    return NULL;
}
