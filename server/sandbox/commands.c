/* Chooses and posts a sandbox's next command. */
#include "server/sandbox/commands.h"

#include "server/process/io.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

void command_await_answer(struct sandbox *sandbox) {
    sandbox->is_busy = true;
    sandbox->posted_ns = now_ns();
    list_append(&sandbox->sandboxes->polled, &sandbox->in_polled);
    *sandbox->sandboxes->wants_turns = true;
}

static void post(struct sandbox *sandbox, struct sandbox_launch *launch, struct command command,
                 int descriptor) {
    command.spin = sandbox->sandboxes->allocator->settings->spin;
    child_post(&sandbox->child, &command, descriptor);
    sandbox->command = command;
    sandbox->served = launch;
    command_await_answer(sandbox);
}

/* A context grows with the largest stack that it has launched, and never shrinks. */
bool command_charge_context(struct sandbox *sandbox, uint32_t stack_bytes, struct error *error) {
    struct backend *backend = sandbox->sandboxes->allocator->backend;
    uint64_t bytes = backend->ops->user_kernel->context_bytes(backend, stack_bytes);
    if (bytes <= sandbox->context_bytes)
        return true;
    struct error refusal;
    if (!account_charge(sandbox->account, RESOURCE_DEVICE, bytes - sandbox->context_bytes,
                        &refusal))
        return fail(error, refusal.status, "a sandbox takes %s of device memory: %.400s",
                    size_text(bytes).text, refusal.message);
    sandbox->context_bytes = bytes;
    return true;
}

static bool post_load(struct sandbox *sandbox, struct sandbox_launch *launch,
                      struct sandbox_kernel *kernel) {
    uint64_t owner = kernel->owner == kernel ? 0 : kernel->owner->loaded->id;
    CLEANUP(close_fd) int fd = memfd_create("gpuops-module", MFD_CLOEXEC);
    if (fd < 0 || !message_write(fd, &kernel->module.outcome->base))
        return fail(&launch->error, GPUOPS_NO_MEMORY, "cannot pass the kernel to the sandbox: %s",
                    strerror(errno));
    uint64_t id = ++sandbox->sandboxes->last_module_id;
    if (!command_charge_context(sandbox, module_signature(&kernel->module)->stack_bytes,
                                &launch->error) ||
        !loaded_add(&sandbox->loaded, kernel, id, &launch->error))
        return false;
    post(sandbox, launch, (struct command){.kind = COMMAND_LOAD, .id = id, .owner = owner}, fd);
    return true;
}

static void post_copy(struct sandbox *sandbox, struct sandbox_launch *launch,
                      enum command_kind kind, const struct loaded_kernel *loaded,
                      const struct variable *variable) {
    const struct saved_value *saved = &variable->saved;
    uint64_t offset = kind == COMMAND_READ ? saved->read_bytes : saved->written_bytes;
    struct copy_command copy = {(uint32_t)(variable - loaded->kernel->variables.each), offset,
                                MIN(saved->size - offset, (uint64_t)MAX_COPY_BYTES)};
    if (kind == COMMAND_WRITE)
        memcpy(sandbox->child.channel->copied, saved->bytes + offset, copy.size);
    post(sandbox, launch, (struct command){.kind = kind, .id = loaded->id, .copy = copy}, -1);
}

static bool post_map(struct sandbox *sandbox, struct sandbox_launch *launch,
                     const struct binding *binding, struct loan *loan) {
    struct span *span = binding->buffer->span;
    bool is_own = span->owner == sandbox->account;
    if (!loan &&
        !(loan = loans_add(&sandbox->loans, span, sandbox->account, is_own ? NULL : binding->name)))
        return fail_no_memory(&launch->error);
    int fd;
    if (!span_export(span, loan->slab_count, &fd, &launch->error))
        return false;
    struct map_command map = {span->reserved, span->slabs[loan->slab_count++].size, span->on_host,
                              is_own};
    post(sandbox, launch, (struct command){.kind = COMMAND_MAP, .id = span->id, .map = map}, fd);
    return true;
}

/* Gives where the next record goes. */
static uint8_t *write_record(uint8_t *at, const struct kernel_call *call) {
    const struct arguments *arguments = &call->arguments;
    struct launch_record *record = (struct launch_record *)at;
    *record = (struct launch_record){call->kernel->loaded->id, arguments->geometry,
                                     arguments->binding_count};
    struct reference *references = (struct reference *)(record + 1);
    for (uint32_t i = 0; i < arguments->binding_count; i++) {
        const struct binding *binding = &arguments->bindings[i];
        const struct buffer *buffer = binding->buffer;
        references[i] = (struct reference){
            buffer->span->id,    buffer->address - buffer->span->address + binding->offset,
            binding->size,       binding->target,
            binding->is_setting, binding->is_read};
    }
    uint32_t parameter_bytes = call->kernel->module.parameter_bytes;
    memcpy(references + arguments->binding_count, arguments->parameters, parameter_bytes);
    return at + launch_record_bytes(arguments->binding_count, parameter_bytes);
}

static bool post_run(struct sandbox *sandbox, struct sandbox_launch *launch) {
    if (!calls_check_variables(launch->calls, launch->call_count, &launch->error))
        return false;
    uint8_t *at = sandbox->child.channel->payload;
    for (uint32_t i = 0; i < launch->call_count; i++) {
        const struct kernel_call *call = &launch->calls[i];
        variables_note_launch(&call->kernel->owner->variables, &call->arguments);
        at = write_record(at, call);
    }
    post(sandbox, launch, (struct command){.kind = COMMAND_RUN, .launch_count = launch->call_count},
         -1);
    return true;
}

static bool uses_span(const struct sandbox_launch *launch, const struct span *span) {
    for (uint32_t i = 0; i < launch->call_count; i++) {
        const struct arguments *arguments = &launch->calls[i].arguments;
        for (uint32_t j = 0; j < arguments->binding_count; j++)
            if (arguments->bindings[j].buffer->span == span)
                return true;
    }
    return false;
}

static void withdraw_unshared(struct sandbox *sandbox, struct sandbox_launch *launch) {
    LIST_FOR_EACH (struct loan, loan, &sandbox->loans.foreign, link)
        if (!uses_span(launch, loan->span) && !launch->may_read(launch, loan->name, loan->span))
            loans_withdraw(&sandbox->loans, loan->id);
}

bool command_post_removal(struct sandbox *sandbox) {
    struct command command;
    if (!list_is_empty(&sandbox->loans.withdrawn))
        command =
            (struct command){.kind = COMMAND_UNMAP,
                             .id = LIST_FIRST(&sandbox->loans.withdrawn, struct loan, link)->id};
    // NOLINTBEGIN(clang-analyzer-unix.Malloc): it does not see list_remove change the list's head
    else if (!list_is_empty(&sandbox->loaded.to_unload))
        command = (struct command){
            .kind = COMMAND_UNLOAD,
            .id = LIST_FIRST(&sandbox->loaded.to_unload, struct loaded_kernel, link)->id};
    // NOLINTEND(clang-analyzer-unix.Malloc)
    else
        return false;
    post(sandbox, NULL, command, -1);
    return true;
}

bool command_post_for_launch(struct sandbox *sandbox, struct sandbox_launch *launch) {
    withdraw_unshared(sandbox, launch);
    if (command_post_removal(sandbox))
        return true;
    for (uint32_t i = 0; i < launch->call_count; i++) {
        struct sandbox_kernel *kernel = launch->calls[i].kernel;
        const struct arguments *arguments = &launch->calls[i].arguments;
        if (!kernel->owner->loaded)
            return post_load(sandbox, launch, kernel->owner);
        if (!kernel->loaded)
            return post_load(sandbox, launch, kernel);
        const struct variable *unwritten = variables_next_to_write(&kernel->owner->variables);
        if (unwritten) {
            post_copy(sandbox, launch, COMMAND_WRITE, kernel->owner->loaded, unwritten);
            return true;
        }
        for (uint32_t j = 0; j < arguments->binding_count; j++) {
            const struct binding *binding = &arguments->bindings[j];
            struct loan *loan = loans_find(&sandbox->loans, binding->buffer->span->id);
            if (!loan || loan->slab_count < loan->span->slab_count)
                return post_map(sandbox, launch, binding, loan);
        }
    }
    return post_run(sandbox, launch);
}

bool command_post_read(struct sandbox *sandbox) {
    LIST_FOR_EACH (struct loaded_kernel, loaded, &sandbox->loaded.in_use, link) {
        const struct variable *variable = variables_next_to_read(&loaded->kernel->variables);
        if (variable) {
            post_copy(sandbox, NULL, COMMAND_READ, loaded, variable);
            return true;
        }
        loaded_retire(loaded, LOSS_NOT_SAVED);
    }
    return false;
}

void command_finish_copy(struct sandbox *sandbox, bool succeeded) {
    const struct command *command = &sandbox->command;
    /* Its client may have freed it meanwhile. */
    const struct loaded_kernel *loaded = loaded_find(&sandbox->loaded, command->id);
    if (!loaded)
        return;
    struct variables *variables = &loaded->kernel->variables;
    struct variable *variable = &variables->each[command->copy.variable];
    if (command->kind == COMMAND_WRITE) {
        variable->saved.written_bytes += succeeded ? command->copy.size : 0;
    } else if (succeeded) {
        memcpy(variable->saved.bytes + command->copy.offset, sandbox->child.channel->copied,
               command->copy.size);
        variable->saved.read_bytes += command->copy.size;
    } else {
        variable_free_saved(variables, variable);
    }
}
