/* One uid's sandbox: takes each launch through unmapping, loading, mapping and running. */
#include "server/sandbox/sandbox.h"

#include "server/base/counters.h"
#include "server/base/log.h"
#include "server/base/timer.h"
#include "server/process/process.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

static const uint64_t SPIN_NS = 3 * MILLISECOND;
/* A kernel that is told to stop may be about to end, which is far cheaper than a new context. */
static const uint64_t GRACE_NS = 10 * MILLISECOND;

static struct sandbox_launch *first_launch(struct sandbox *sandbox) {
    return list_is_empty(&sandbox->launches)
               ? NULL
               : LIST_FIRST(&sandbox->launches, struct sandbox_launch, link);
}

static void finish(struct sandbox_launch *launch) {
    struct sandbox *sandbox = launch->sandbox;
    if (sandbox->served == launch)
        sandbox->served = NULL;
    list_remove(&launch->link);
    launch->done(launch);
}

static void fail_launches(struct sandbox *sandbox, const struct error *error) {
    LIST_FOR_EACH (struct sandbox_launch, launch, &sandbox->launches, link) {
        launch->error = *error;
        finish(launch);
    }
}

static void await_answer(struct sandbox *sandbox) {
    sandbox->is_busy = true;
    sandbox->posted_ns = now_ns();
    list_append(&sandbox->sandboxes->watched, &sandbox->in_watched);
    *sandbox->sandboxes->wants_turns = true;
}

static void post(struct sandbox *sandbox, struct sandbox_launch *launch, struct command command,
                 int descriptor) {
    command.spin = sandbox->sandboxes->allocator->settings->spin;
    child_post(&sandbox->child, &command, descriptor);
    sandbox->command = command;
    sandbox->served = launch;
    await_answer(sandbox);
}

static void forget_loaded(struct loaded_kernel *loaded) {
    struct sandbox_kernel *kernel = loaded->kernel;
    if (kernel) {
        kernel->loaded = NULL;
        variables_lose_all(&kernel->variables);
    }
    account_refund(loaded->sandbox->account, RESOURCE_DEVICE, loaded->charged_bytes);
    list_remove(&loaded->link);
    free(loaded);
}

void sandbox_kernel_free(struct sandbox_kernel *kernel) {
    struct loaded_kernel *loaded = kernel->loaded;
    if (loaded) {
        loaded->kernel = NULL;
        list_remove(&loaded->link);
        list_append(&loaded->sandbox->to_unload, &loaded->link);
        sandboxes_review_soon(loaded->sandbox->sandboxes);
    }
    variables_free(&kernel->variables);
    module_free(&kernel->module);
}

/* A context grows with the largest stack that it has launched, and never shrinks. */
static bool charge_context(struct sandbox *sandbox, uint32_t stack_bytes, struct error *error) {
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
    uint64_t bytes = owner ? 0 : module_device_bytes(&kernel->module);
    if (!charge_context(sandbox, module_signature(&kernel->module)->stack_bytes, &launch->error) ||
        !account_charge(sandbox->account, RESOURCE_DEVICE, bytes, &launch->error))
        return false;
    struct loaded_kernel *loaded = kernel->loaded = malloc(sizeof *loaded);
    if (!loaded) {
        account_refund(sandbox->account, RESOURCE_DEVICE, bytes);
        return fail_no_memory(&launch->error);
    }
    *loaded = (struct loaded_kernel){.sandbox = sandbox,
                                     .kernel = kernel,
                                     .id = ++sandbox->sandboxes->last_module_id,
                                     .charged_bytes = bytes};
    list_append(&sandbox->loaded, &loaded->link);
    post(sandbox, launch, (struct command){.kind = COMMAND_LOAD, .id = loaded->id, .owner = owner},
         fd);
    return true;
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

static bool post_run(struct sandbox *sandbox, struct sandbox_launch *launch) {
    if (!variables_note_launch(&launch->kernel->owner->variables, launch->arguments,
                               &launch->error))
        return false;
    const struct arguments *arguments = launch->arguments;
    struct reference *references = (struct reference *)sandbox->child.channel->payload;
    for (uint32_t i = 0; i < arguments->binding_count; i++) {
        const struct binding *binding = &arguments->bindings[i];
        const struct buffer *buffer = binding->buffer;
        references[i] = (struct reference){
            buffer->span->id, buffer->address - buffer->span->address + binding->offset,
            binding->size, binding->target, binding->is_setting};
    }
    memcpy(references + arguments->binding_count, arguments->parameters,
           launch->kernel->module.parameter_bytes);
    post(sandbox, launch,
         (struct command){.kind = COMMAND_RUN,
                          .id = launch->kernel->loaded->id,
                          .run = {arguments->geometry, arguments->binding_count}},
         -1);
    return true;
}

static bool uses_span(const struct arguments *arguments, const struct span *span) {
    for (uint32_t i = 0; i < arguments->binding_count; i++)
        if (arguments->bindings[i].buffer->span == span)
            return true;
    return false;
}

static void withdraw_unshared(struct sandbox *sandbox, struct sandbox_launch *launch) {
    LIST_FOR_EACH (struct loan, loan, &sandbox->loans.foreign, link)
        if (!uses_span(launch->arguments, loan->span) &&
            !launch->may_read(launch, loan->name, loan->span))
            loans_withdraw(&sandbox->loans, loan->id);
}

static bool post_removal(struct sandbox *sandbox) {
    struct command command;
    if (!list_is_empty(&sandbox->loans.withdrawn))
        command =
            (struct command){.kind = COMMAND_UNMAP,
                             .id = LIST_FIRST(&sandbox->loans.withdrawn, struct loan, link)->id};
    // NOLINTBEGIN(clang-analyzer-unix.Malloc): it does not see list_remove change the list's head
    else if (!list_is_empty(&sandbox->to_unload))
        command =
            (struct command){.kind = COMMAND_UNLOAD,
                             .id = LIST_FIRST(&sandbox->to_unload, struct loaded_kernel, link)->id};
    // NOLINTEND(clang-analyzer-unix.Malloc)
    else
        return false;
    post(sandbox, NULL, command, -1);
    return true;
}

static bool serve(struct sandbox *sandbox, struct sandbox_launch *launch) {
    withdraw_unshared(sandbox, launch);
    if (post_removal(sandbox))
        return true;
    if (!launch->kernel->owner->loaded)
        return post_load(sandbox, launch, launch->kernel->owner);
    if (!launch->kernel->loaded)
        return post_load(sandbox, launch, launch->kernel);
    for (uint32_t i = 0; i < launch->arguments->binding_count; i++) {
        const struct binding *binding = &launch->arguments->bindings[i];
        struct loan *loan = loans_find(&sandbox->loans, binding->buffer->span->id);
        if (!loan || loan->slab_count < loan->span->slab_count)
            return post_map(sandbox, launch, binding, loan);
    }
    return post_run(sandbox, launch);
}

void sandbox_advance(struct sandbox *sandbox) {
    if (!sandbox->child.pid || sandbox->child.killed || sandbox->is_busy)
        return;
    if (sandbox->must_yield && sandbox->has_served) {
        child_kill(&sandbox->child);
        return;
    }
    for (struct sandbox_launch *launch; (launch = first_launch(sandbox)); finish(launch))
        if (serve(sandbox, launch))
            return;
    if (!post_removal(sandbox) && sandbox->must_yield)
        child_kill(&sandbox->child);
}

static void conclude_run(struct sandbox *sandbox, const struct error *failure) {
    struct sandbox_launch *launch = sandbox->served;
    sandbox->used_ns = now_ns();
    sandbox->has_served = true;
    launch->ran_ns = sandbox->used_ns - sandbox->posted_ns;
    launch->output = child_output(&sandbox->child);
    if (launch->error.status)
        evtimer_del(sandbox->grace);
    if (failure)
        launch->error = *failure;
    if (!failure || failure->status != GPUOPS_KERNEL_FAULT) {
        finish(launch);
        return;
    }
    counters.sandbox_faults++;
    log_message(LOG_INFO, "uid %u: %s", sandbox->account->uid, failure->message);
    child_kill(&sandbox->child);
}

static void undo_load(struct sandbox *sandbox) {
    LIST_FOR_EACH (struct loaded_kernel, loaded, &sandbox->loaded, link)
        if (loaded->id == sandbox->command.id)
            forget_loaded(loaded);
}

static void take_answer(struct sandbox *sandbox) {
    struct error error;
    bool succeeded = child_succeeded(&sandbox->child, &error);
    sandbox->is_busy = false;
    switch (sandbox->command.kind) {
    case COMMAND_OPEN:
        sandbox->ready_ns = sandbox->used_ns = now_ns();
        if (!succeeded) {
            log_message(LOG_WARNING, "a sandbox cannot start: %s", error.message);
            fail_launches(sandbox, &error);
            child_kill(&sandbox->child);
        }
        return;
    case COMMAND_RUN:
        conclude_run(sandbox, succeeded ? NULL : &error);
        return;
    case COMMAND_UNMAP:
        loan_return(LIST_FIRST(&sandbox->loans.withdrawn, struct loan, link));
        return;
    case COMMAND_UNLOAD:
        forget_loaded(LIST_FIRST(&sandbox->to_unload, struct loaded_kernel, link));
        return;
    case COMMAND_MAP:
        if (!succeeded)
            loans_withdraw(&sandbox->loans, sandbox->command.id);
        break;
    case COMMAND_LOAD:
        if (!succeeded)
            undo_load(sandbox);
        break;
    }
    if (!succeeded && sandbox->served) {
        sandbox->served->error = error;
        finish(sandbox->served);
    }
    sandbox->served = NULL;
}

bool sandbox_look(struct sandbox *sandbox) {
    if (!sandbox->is_busy || sandbox->child.killed) {
        list_remove(&sandbox->in_watched);
        return false;
    }
    if (!child_has_answered(&sandbox->child)) {
        bool may_spin = sandbox->command.spin && now_ns() - sandbox->posted_ns < SPIN_NS;
        if (may_spin || list_is_empty(&sandbox->in_watched))
            return false;
        list_remove(&sandbox->in_watched);
        child_expect_doorbell(&sandbox->child);
        if (!child_has_answered(&sandbox->child))
            return false;
    }
    list_remove(&sandbox->in_watched);
    take_answer(sandbox);
    sandbox_advance(sandbox);
    return true;
}

static void on_rung(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct sandbox *sandbox = context;
    sandbox_look(sandbox);
    child_hear(&sandbox->child);
    /* The doorbell may have been an old one. */
    sandbox_look(sandbox);
}

/* Only now is it certain that nothing is mapped and that no kernel runs. */
static void reap(struct sandbox *sandbox) {
    struct error how;
    CLEANUP(free_pointer) char *output = NULL;
    child_reap(&sandbox->child, &how, &output);
    struct sandbox_launch *launch = sandbox->served;
    if (sandbox->is_busy && sandbox->command.kind == COMMAND_OPEN) {
        log_message(LOG_WARNING, "at its start, %s. %s", how.message, output ? output : "");
        how.status = GPUOPS_DEVICE_FAILED;
        fail_launches(sandbox, &how);
    } else if (launch) {
        if (!launch->error.status) {
            counters.sandbox_faults++;
            log_message(LOG_WARNING, "uid %u: %s", sandbox->account->uid, how.message);
            launch->error = how;
        }
        if (sandbox->is_busy) {
            launch->ran_ns = now_ns() - sandbox->posted_ns;
            launch->output = output;
            output = NULL;
        }
        finish(launch);
    }
    sandbox->is_busy = sandbox->must_yield = sandbox->has_served = false;
    list_remove(&sandbox->in_watched);
    evtimer_del(sandbox->grace);
    loans_return_all(&sandbox->loans);
    LIST_FOR_EACH (struct loaded_kernel, loaded, &sandbox->loaded, link)
        forget_loaded(loaded);
    LIST_FOR_EACH (struct loaded_kernel, loaded, &sandbox->to_unload, link)
        forget_loaded(loaded);
    account_refund(sandbox->account, RESOURCE_DEVICE, sandbox->context_bytes);
    sandbox->context_bytes = 0;
    sandbox->sandboxes->process_count--;
}

static void on_exited(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct sandbox *sandbox = context;
    /* It may have said why. */
    if (sandbox->is_busy && !sandbox->child.killed && child_has_answered(&sandbox->child))
        take_answer(sandbox);
    reap(sandbox);
    list_remove(&sandbox->in_all);
    list_append(&sandbox->sandboxes->all, &sandbox->in_all);
    sandboxes_review_soon(sandbox->sandboxes);
}

void sandbox_start(struct sandbox *sandbox) {
    struct sandboxes *sandboxes = sandbox->sandboxes;
    struct error error;
    if (!charge_context(sandbox, 0, &error) ||
        !child_start(&sandbox->child, sandboxes->allocator->backend, sandboxes->events, on_rung,
                     on_exited, sandbox, &error)) {
        account_refund(sandbox->account, RESOURCE_DEVICE, sandbox->context_bytes);
        sandbox->context_bytes = 0;
        fail_launches(sandbox, &error);
        return;
    }
    counters.sandboxes_started++;
    sandboxes->process_count++;
    sandbox->command = (struct command){.kind = COMMAND_OPEN};
    sandbox->ready_ns = 0;
    await_answer(sandbox);
}

static void on_grace_over(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct sandbox *sandbox = context;
    if (sandbox_look(sandbox) || sandbox->child.killed)
        return;
    counters.sandbox_deadlines++;
    log_message(LOG_INFO, "uid %u: %s", sandbox->account->uid, sandbox->served->error.message);
    child_kill(&sandbox->child);
}

void sandbox_launch_stop(struct sandbox_launch *launch, const struct error *why) {
    struct sandbox *sandbox = launch->sandbox;
    if (launch->error.status)
        return;
    launch->error = *why;
    if (sandbox->served == launch && sandbox->command.kind == COMMAND_RUN)
        timer_set(sandbox->grace, GRACE_NS);
    else
        finish(launch);
}

struct sandbox *sandbox_new(struct sandboxes *sandboxes, struct account *account) {
    struct sandbox *sandbox = calloc(1, sizeof *sandbox);
    if (!sandbox || !(sandbox->grace = evtimer_new(sandboxes->events, on_grace_over, sandbox))) {
        free(sandbox);
        return NULL;
    }
    sandbox->sandboxes = sandboxes;
    sandbox->account = account;
    list_init(&sandbox->in_watched);
    list_init(&sandbox->launches);
    list_init(&sandbox->loaded);
    list_init(&sandbox->to_unload);
    loans_init(&sandbox->loans);
    list_append(&sandboxes->all, &sandbox->in_all);
    return sandbox;
}

void sandbox_free(struct sandbox *sandbox) {
    if (sandbox->child.pid) {
        child_kill(&sandbox->child);
        sandbox->is_busy = false;
        reap(sandbox);
    }
    list_remove(&sandbox->in_all);
    event_free(sandbox->grace);
    free(sandbox);
}
