/* Which uids have a sandbox: starts them on demand, within the cap, and ends idle or stuck ones. */
#include "server/sandbox/sandboxes.h"

#include "server/base/log.h"
#include "server/base/timer.h"
#include "server/sandbox/state.h"

static const uint64_t REVIEW_EVERY_NS = 250 * MILLISECOND;
/* How long a busy sandbox may go on while another uid waits for one. */
static const uint64_t MIN_LIFETIME_NS = SECOND;
static const uint64_t MAX_SAVING_NS = 5 * SECOND;

static bool is_idle(const struct sandbox *sandbox) {
    return list_is_empty(&sandbox->launches);
}

static bool is_ending(const struct sandbox *sandbox) {
    return sandbox->child.killed || sandbox->phase != SANDBOX_SERVING;
}

static bool is_stuck(struct sandbox *sandbox, uint64_t now) {
    if (sandbox->phase == SANDBOX_SAVING)
        return now - sandbox->saving_since_ns > MAX_SAVING_NS;
    /* A running kernel has a deadline of its own. */
    return sandbox->command.kind != COMMAND_RUN &&
           (now - sandbox->posted_ns) / SECOND >=
               sandbox->sandboxes->allocator->settings->stuck_seconds &&
           !sandbox_poll(sandbox);
}

static void review_process(struct sandbox *sandbox, uint64_t now) {
    const struct settings *settings = sandbox->sandboxes->allocator->settings;
    if (sandbox->child.killed)
        return;
    if (sandbox->is_busy && is_stuck(sandbox, now)) {
        log_message(LOG_WARNING, "uid %u: its sandbox does not answer", sandbox->account->uid);
        child_kill(&sandbox->child);
    }
    if (sandbox->is_busy || is_ending(sandbox) || !is_idle(sandbox))
        return;
    if (!settings->user_kernels)
        sandbox_begin_saving(sandbox, false);
    else if ((now_ns() - sandbox->used_ns) / SECOND >= settings->sandbox_idle_seconds)
        sandbox_begin_saving(sandbox, true);
}

/* The one that has been idle for longest, or else the one that started first. */
static struct sandbox *choose_to_end(struct sandboxes *sandboxes, uint64_t now) {
    struct sandbox *idle = NULL, *oldest = NULL;
    LIST_FOR_EACH (struct sandbox, sandbox, &sandboxes->all, in_all) {
        if (!sandbox->child.pid || !sandbox->ready_ns || is_ending(sandbox))
            continue;
        if (is_idle(sandbox) && (!idle || sandbox->used_ns < idle->used_ns))
            idle = sandbox;
        if (sandbox->ready_ns + MIN_LIFETIME_NS < now &&
            (!oldest || sandbox->ready_ns < oldest->ready_ns))
            oldest = sandbox;
    }
    return idle ? idle : oldest;
}

static void review(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct sandboxes *sandboxes = context;
    size_t waiting = 0, ending = 0;
    LIST_FOR_EACH (struct sandbox, sandbox, &sandboxes->all, in_all) {
        if (sandbox->child.pid) {
            review_process(sandbox, now_ns());
            sandbox_advance(sandbox);
            ending += is_ending(sandbox);
        } else if (is_idle(sandbox)) {
            sandbox_free(sandbox);
        } else if (sandboxes->process_count < sandboxes->allocator->settings->max_sandboxes) {
            sandbox_start(sandbox);
        } else {
            waiting++;
        }
    }
    for (struct sandbox *chosen; ending < waiting && (chosen = choose_to_end(sandboxes, now_ns()));
         ending++) {
        chosen->phase = SANDBOX_ENDING;
        sandbox_advance(chosen);
    }
    if (!list_is_empty(&sandboxes->all))
        timer_set(sandboxes->review, REVIEW_EVERY_NS);
}

static void recall(void *context, struct span *span) {
    struct sandboxes *sandboxes = context;
    LIST_FOR_EACH (struct sandbox, sandbox, &sandboxes->all, in_all)
        if (loans_withdraw(&sandbox->loans, span->id))
            sandboxes_review_soon(sandboxes);
}

static struct sandbox *sandbox_of(struct sandboxes *sandboxes, struct account *account) {
    LIST_FOR_EACH (struct sandbox, sandbox, &sandboxes->all, in_all)
        if (sandbox->account == account)
            return sandbox;
    return sandbox_new(sandboxes, account);
}

void sandboxes_launch(struct sandboxes *sandboxes, struct account *account,
                      struct sandbox_launch *launch) {
    struct sandbox *sandbox = launch->sandbox = sandbox_of(sandboxes, account);
    if (!sandbox) {
        (void)fail_no_memory(&launch->error);
        launch->done(launch);
        return;
    }
    list_append(&sandbox->launches, &launch->link);
    if (sandbox->child.pid)
        sandbox_advance(sandbox);
    else
        sandboxes_review_soon(sandboxes);
}

bool sandboxes_turn(struct sandboxes *sandboxes) {
    /* One that is given its next command goes to the back, and waits for the next turn. */
    struct link last;
    bool any = false;
    list_append(&sandboxes->polled, &last);
    for (struct link *link = sandboxes->polled.next, *next; link != &last; link = next) {
        next = link->next;
        any |= sandbox_poll(CONTAINER_OF(link, struct sandbox, in_polled));
    }
    list_remove(&last);
    *sandboxes->wants_turns = !list_is_empty(&sandboxes->polled);
    return any;
}

void sandboxes_end_all(struct sandboxes *sandboxes) {
    LIST_FOR_EACH (struct sandbox, sandbox, &sandboxes->all, in_all) {
        if (list_is_empty(&sandbox->loaded.in_use)) {
            child_kill(&sandbox->child);
        } else if (!is_ending(sandbox)) {
            sandbox->phase = SANDBOX_ENDING;
            sandbox_advance(sandbox);
        }
    }
}

size_t sandboxes_count(const struct sandboxes *sandboxes) {
    return sandboxes->process_count;
}

struct sandboxes *sandboxes_new(struct allocator *allocator, struct event_base *events,
                                bool *wants_turns) {
    struct sandboxes *sandboxes = malloc(sizeof *sandboxes);
    if (!sandboxes)
        return NULL;
    *sandboxes =
        (struct sandboxes){.allocator = allocator, .events = events, .wants_turns = wants_turns};
    list_init(&sandboxes->all);
    list_init(&sandboxes->polled);
    if (!(sandboxes->review = evtimer_new(events, review, sandboxes))) {
        free(sandboxes);
        return NULL;
    }
    allocator->recall = recall;
    allocator->recall_context = sandboxes;
    return sandboxes;
}

void sandboxes_free(struct sandboxes *sandboxes) {
    if (!sandboxes)
        return;
    /* All at once, since a context takes a while to go. */
    LIST_FOR_EACH (struct sandbox, sandbox, &sandboxes->all, in_all)
        child_kill(&sandbox->child);
    LIST_FOR_EACH (struct sandbox, sandbox, &sandboxes->all, in_all)
        sandbox_free(sandbox);
    sandboxes->allocator->recall = NULL;
    event_free(sandboxes->review);
    free(sandboxes);
}
