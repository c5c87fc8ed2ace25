/* Runs one sandbox's process: starts it, takes its answers, and cleans up after it. */
#include "server/sandbox/sandbox.h"

#include "server/base/counters.h"
#include "server/base/log.h"
#include "server/base/timer.h"
#include "server/sandbox/commands.h"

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

void sandbox_begin_saving(struct sandbox *sandbox, bool all_or_none) {
    bool has_all = true;
    LIST_FOR_EACH (struct loaded_kernel, loaded, &sandbox->loaded.in_use, link)
        has_all &= variables_begin_saving(&loaded->kernel->variables);
    if (!has_all && all_or_none) {
        LIST_FOR_EACH (struct loaded_kernel, loaded, &sandbox->loaded.in_use, link)
            variables_end_saving(&loaded->kernel->variables);
        return;
    }
    sandbox->phase = SANDBOX_SAVING;
    sandbox->saving_since_ns = now_ns();
}

void sandbox_advance(struct sandbox *sandbox) {
    if (!sandbox->child.pid || sandbox->child.killed || sandbox->is_busy)
        return;
    if (sandbox->phase == SANDBOX_SERVING ||
        (sandbox->phase == SANDBOX_ENDING && !sandbox->has_served))
        for (struct sandbox_launch *launch; (launch = first_launch(sandbox)); finish(launch))
            if (command_post_for_launch(sandbox, launch))
                return;
    if (sandbox->phase == SANDBOX_ENDING)
        sandbox_begin_saving(sandbox, false);
    if (sandbox->phase == SANDBOX_SERVING)
        command_post_removal(sandbox);
    else if (!command_post_read(sandbox))
        child_kill(&sandbox->child);
}

static void finish_run(struct sandbox *sandbox, const struct error *failure) {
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
    struct loaded_kernel *loaded = loaded_find(&sandbox->loaded, sandbox->command.id);
    if (loaded)
        loaded_remove(loaded);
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
        finish_run(sandbox, succeeded ? NULL : &error);
        return;
    case COMMAND_UNMAP:
        loan_return(LIST_FIRST(&sandbox->loans.withdrawn, struct loan, link));
        return;
    case COMMAND_UNLOAD:
        loaded_remove(LIST_FIRST(&sandbox->loaded.to_unload, struct loaded_kernel, link));
        return;
    case COMMAND_MAP:
        if (!succeeded)
            loans_withdraw(&sandbox->loans, sandbox->command.id);
        break;
    case COMMAND_LOAD:
        if (!succeeded)
            undo_load(sandbox);
        break;
    case COMMAND_READ:
    case COMMAND_WRITE:
        command_finish_copy(sandbox, succeeded);
        break;
    }
    if (!succeeded && sandbox->served) {
        sandbox->served->error = error;
        finish(sandbox->served);
    }
    sandbox->served = NULL;
}

bool sandbox_poll(struct sandbox *sandbox) {
    if (!sandbox->is_busy || sandbox->child.killed) {
        list_remove(&sandbox->in_polled);
        return false;
    }
    if (!child_has_answered(&sandbox->child)) {
        bool may_spin = sandbox->command.spin && now_ns() - sandbox->posted_ns < SPIN_NS;
        if (may_spin || list_is_empty(&sandbox->in_polled))
            return false;
        list_remove(&sandbox->in_polled);
        child_expect_doorbell(&sandbox->child);
        if (!child_has_answered(&sandbox->child))
            return false;
    }
    list_remove(&sandbox->in_polled);
    take_answer(sandbox);
    sandbox_advance(sandbox);
    return true;
}

static void on_doorbell(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct sandbox *sandbox = context;
    sandbox_poll(sandbox);
    child_take_doorbell(&sandbox->child);
    /* The doorbell may have been an old one. */
    sandbox_poll(sandbox);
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
    sandbox->is_busy = sandbox->has_served = false;
    sandbox->phase = SANDBOX_SERVING;
    list_remove(&sandbox->in_polled);
    evtimer_del(sandbox->grace);
    loans_return_all(&sandbox->loans);
    loaded_remove_all(&sandbox->loaded);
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
    if (!command_charge_context(sandbox, 0, &error) ||
        !child_start(&sandbox->child, sandboxes->allocator->backend, sandboxes->events, on_doorbell,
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
    command_await_answer(sandbox);
}

static void on_grace_over(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct sandbox *sandbox = context;
    if (sandbox_poll(sandbox) || sandbox->child.killed)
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
    list_init(&sandbox->in_polled);
    list_init(&sandbox->launches);
    loaded_init(&sandbox->loaded, account, sandboxes->review);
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
