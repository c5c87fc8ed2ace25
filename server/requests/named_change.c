/* What every change to named arrays goes through. */
#include "server/requests/named_change.h"

#include <inttypes.h>
#include <string.h>

static bool has_key(const struct change *change, size_t count, const struct name_key *key) {
    for (size_t i = 0; i < count; i++)
        if (!memcmp(&change->targets[i].key, key, sizeof *key))
            return true;
    return false;
}

static bool is_first_in_line(const struct change *change) {
    LIST_FOR_EACH (struct change, earlier, &change->catalog->changes, link) {
        if (earlier == change)
            break;
        for (size_t i = 0; i < change->count; i++)
            if (has_key(earlier, earlier->count, &change->targets[i].key))
                return false;
    }
    return true;
}

static void stop_waiting_for_names(struct job *job) {
    change_of(job)->waits_for_names = false;
    job_resume(job);
}

static void end_barrier(struct change *change) {
    if (change->barrier_event)
        event_free(change->barrier_event);
    change->barrier_event = NULL;
    close_fd(&change->barrier);
}

/* A set that was committed and then failed leaves torn arrays. Only a restore mends them. */
static void hand_over_if_torn(struct change *change) {
    struct error cause;
    for (size_t i = 0; i < change->count && change->updates[i].entry; i++)
        if (change->updates[i].entry->contents.redo) {
            error_format(&cause, GPUOPS_DEVICE_FAILED, "a set of @%s could not be applied",
                         change->targets[i].key.name);
            engine_ruin(&change->request->client->server->engine, &cause);
            return;
        }
}

static void end_change(struct request *request) {
    struct change *change = request->state;
    end_barrier(change);
    hand_over_if_torn(change);
    routine_free(change->routine);
    for (size_t i = 0; i < change->count && change->updates[i].entry; i++) {
        struct update *update = &change->updates[i];
        if (update->next.version != update->entry->contents.version)
            version_discard(update->next.version);
        if (update->next.redo != update->entry->contents.redo)
            version_discard(update->next.redo);
        update->entry->held = false;
        catalog_release(change->catalog, update->entry);
    }
    list_remove(&change->link);
    LIST_FOR_EACH (struct change, waiting, &change->catalog->changes, link)
        if (waiting->waits_for_names && is_first_in_line(waiting))
            stop_waiting_for_names(&waiting->request->job);

    request->state = change->outer_state;
    request->cleanup = change->outer_cleanup;
    free(change);
    if (request->cleanup)
        request->cleanup(request);
}

struct change *change_new(struct request *request, size_t count) {
    struct error *error = &request->job.error;
    if (count == 0 || count > MAX_ARGUMENTS) {
        error_format(error, count ? GPUOPS_LIMIT : GPUOPS_INVALID,
                     "a store changes 1 to %d names, not %zu", MAX_ARGUMENTS, count);
        return NULL;
    }
    size_t steps = STEPS_FOR_EACH_NAME * count;
    struct change *change =
        calloc(1, sizeof *change + count * (sizeof *change->targets + sizeof *change->updates) +
                      steps * (sizeof *change->steps + 2 * sizeof *change->buffers));
    if (!change) {
        (void)fail_no_memory(error);
        return NULL;
    }
    list_init(&change->link);
    change->request = request;
    change->catalog = request->client->server->catalog;
    change->count = count;
    change->targets = (struct target *)(change + 1);
    change->updates = (struct update *)(change->targets + count);
    change->steps = (struct step *)(change->updates + count);
    change->buffers = (uint64_t *)(change->steps + steps);
    change->barrier = -1;
    change->outer_state = request->state;
    change->outer_cleanup = request->cleanup;
    request->state = change;
    request->cleanup = end_change;
    return change;
}

bool change_name(struct change *change, size_t index, const char *name, bool anyones) {
    struct error *error = &change->request->job.error;
    struct name_key *key = &change->targets[index].key;
    return catalog_own_key(change->catalog, &change->request->client->who, name, anyones, key,
                           error) &&
           (!has_key(change, index, key) ||
            fail(error, GPUOPS_INVALID, "@%s is changed twice in one request", key->name));
}

enum job_state change_take_names(struct change *change, job_stage *then) {
    struct job *job = &change->request->job;
    list_append(&change->catalog->changes, &change->link);
    change->waits_for_names = !is_first_in_line(change);
    return change->waits_for_names ? job_park(job, "another change", stop_waiting_for_names, then)
                                   : then(job);
}

static bool generations_match(const struct change *change, struct error *error) {
    for (size_t i = 0; change->if_generations && i < change->count; i++) {
        const struct name_key *key = &change->targets[i].key;
        const struct entry *entry = catalog_find(change->catalog, key, &(struct error){0});
        uint64_t found = entry ? entry->contents.generation : 0;
        if (found != change->if_generations[i])
            return fail(error, GPUOPS_CHANGED,
                        "@%s has changed: its generation is %" PRIu64 ", not %" PRIu64, key->name,
                        found, change->if_generations[i]);
    }
    return true;
}

bool change_find_entries(struct change *change, bool create) {
    struct error *error = &change->request->job.error;
    if (!generations_match(change, error))
        return false;
    for (size_t i = 0; i < change->count; i++) {
        const struct name_key *key = &change->targets[i].key;
        struct entry *entry = create ? catalog_claim(change->catalog, key, error)
                                     : catalog_find(change->catalog, key, error);
        if (!entry)
            return false;
        change->updates[i] = (struct update){entry, entry->contents};
    }
    return true;
}

struct operand change_operand(struct change *change, const struct array *array) {
    change->buffers[change->buffer_count] = array_address(array);
    return array_operand(array, change->buffer_count++);
}

struct step *change_step(struct change *change, enum step_kind kind) {
    struct step *step = &change->steps[change->step_count++];
    *step = (struct step){.kind = kind};
    return step;
}

void change_copy(struct change *change, const struct array *source, const struct version *target,
                 uint64_t offset, uint64_t size) {
    if (!size)
        return;
    struct copy_step *copy = &change_step(change, STEP_COPY)->copy;
    if (source)
        copy->source = change_operand(change, source);
    change->buffers[change->buffer_count] = target->buffer.address;
    copy->target = (struct operand){change->buffer_count++, GPUOPS_U8, (int64_t)offset, false};
    copy->size = size;
}

static bool is_settled(const struct version *version) {
    return !version || version->settled == version->buffer.span->slab_count;
}

static void settle(struct version *version) {
    if (version)
        version->settled = version->buffer.span->slab_count;
}

static enum job_state after_barrier(struct job *job) {
    struct change *change = change_of(job);
    end_barrier(change);
    for (size_t i = 0; i < change->count; i++) {
        settle(change->updates[i].next.version);
        settle(change->updates[i].next.redo);
    }
    change->step_count = change->buffer_count = 0;
    return change->then(job);
}

static void stop_waiting_for_keeper(struct job *job) {
    end_barrier(change_of(job));
    job_resume(job);
}

static void keeper_answered(evutil_socket_t unused, short what, void *context) {
    (void)unused;
    struct job *job = context;
    if (!(what & EV_READ))
        keeper_explain_silence(&job->error);
    stop_waiting_for_keeper(job);
}

static enum job_state await_barrier(struct job *job) {
    struct change *change = change_of(job);
    if (change->barrier < 0)
        return after_barrier(job);
    struct timeval patience = {.tv_sec = BARRIER_SECONDS};
    change->barrier_event = event_new(change->request->client->server->events, change->barrier,
                                      EV_READ, keeper_answered, job);
    if (!change->barrier_event || event_add(change->barrier_event, &patience))
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    return job_park(job, "the descriptor store", stop_waiting_for_keeper, after_barrier);
}

enum job_state change_run(struct change *change, job_stage *then) {
    struct job *job = &change->request->job;
    bool needs_barrier = false;
    for (size_t i = 0; i < change->count; i++) {
        const struct update *update = &change->updates[i];
        /* A new name may have no slab, but the catalog itself must have reached the keeper. */
        needs_barrier |= !update->entry->contents.version || !is_settled(update->next.version) ||
                         !is_settled(update->next.redo);
    }
    if (needs_barrier && !keeper_barrier(&change->barrier, &job->error))
        return JOB_DONE;
    change->then = then;
    return change->step_count ? job_run_steps(job, change->steps, change->step_count,
                                              change->buffers, await_barrier)
                              : await_barrier(job);
}

void change_commit(struct change *change) {
    change->request->job.committed = true;
    catalog_commit(change->catalog, change->updates, change->count);
    for (size_t i = 0; i < change->count; i++)
        change->updates[i].next = change->updates[i].entry->contents;
}
