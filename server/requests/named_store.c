/* Put and append. Both write where no reader looks, and then commit. */
#include "server/requests/named.h"
#include "server/requests/named_change.h"
#include "server/store/pool.h"

#include <string.h>

enum job_state finish_store(struct change *change) {
    const Gpuops__Request *message = change->request->message;
    if (message->kind_case != GPUOPS__REQUEST__KIND_STORE || !message->store->take)
        return JOB_DONE;
    for (size_t i = 0; i < change->count; i++)
        if (message->store->values[i]->place_case == GPUOPS__VALUE__PLACE_ARRAY)
            handle_release(change->request->client, message->store->values[i]->array);
    return JOB_DONE;
}

/* Put */

static bool is_adopted(const struct change *change, size_t index) {
    return change->updates[index].next.version->buffer.span ==
           change->targets[index].source.buffer->span;
}

static enum job_state commit_put(struct job *job) {
    struct change *change = change_of(job);
    for (size_t i = 0; i < change->count; i++)
        if (is_adopted(change, i))
            pool_forsake(change->targets[i].source.buffer);
    change_commit(change);
    return finish_store(change);
}

/* A slab goes to one name at most. */
static bool may_adopt(const struct change *change, size_t index) {
    const struct target *target = &change->targets[index];
    const struct buffer *buffer = target->source.buffer;
    for (size_t i = 0; i < index; i++)
        if (change->targets[i].source.buffer == buffer)
            return false;
    return target->given_up && pool_is_whole(buffer) && !target->source.offset;
}

static bool make_version(struct change *change, size_t index, struct error *error) {
    const struct array *source = &change->targets[index].source;
    struct contents *next = &change->updates[index].next;
    uint64_t bytes = array_type_bytes(&source->type);
    struct account *owner = change->request->client->account;
    bool adopts = may_adopt(change, index);
    struct span *used =
        adopts ? span_hold(source->buffer->span) : pool_revive(owner, round_up(bytes, SLAB_GRAIN));
    if (!(used ? version_adopt(change->catalog, used, &next->version, error)
               : version_new(change->catalog, owner, bytes, &next->version, error)))
        return false;
    if (!adopts)
        change_copy(change, source, next->version, 0, bytes);
    /* Other users' kernels map whole slabs, and the rest of this one holds earlier arrays. */
    if (used)
        change_copy(change, NULL, next->version, bytes, next->version->buffer.size - bytes);
    next->type = source->type;
    next->redo = NULL;
    next->revision = 0;
    next->generation++;
    return true;
}

static bool make_versions(struct change *change) {
    for (size_t i = 0; i < change->count; i++)
        if (!make_version(change, i, &change->request->job.error))
            return false;
    return true;
}

static enum job_state start_put(struct job *job) {
    struct change *change = change_of(job);
    struct request *request = change->request;
    const Gpuops__Store *store = request->message->store;
    if (!change_find_entries(change, true))
        return JOB_DONE;
    for (size_t i = 0; i < change->count; i++) {
        struct target *target = &change->targets[i];
        if (store->mode == GPUOPS__STORE__MODE__PUT_IF_ABSENT && change->updates[i].next.version)
            return job_fail(job, GPUOPS_EXISTS, "@%s exists already", target->key.name);
        if (!bind_value(request, store->values[i], &target->source))
            return request_failed(request);
        target->given_up =
            store->take && store->values[i]->place_case == GPUOPS__VALUE__PLACE_ARRAY;
    }
    request->over_quota = !make_versions(change);
    return request->over_quota ? request_failed(request) : change_run(change, commit_put);
}

bool named_may_put(struct request *request, const char *name) {
    struct name_key key;
    return catalog_own_key(request->client->server->catalog, &request->client->who, name, false,
                           &key, &request->job.error);
}

static enum job_state start_put_of_results(struct job *job) {
    struct change *change = change_of(job);
    return change_find_entries(change, true) && make_versions(change)
               ? change_run(change, commit_put)
               : JOB_DONE;
}

enum job_state named_put_results(struct request *request, const char *const *names,
                                 const struct array *arrays, size_t count) {
    struct change *change = change_new(request, count);
    for (size_t i = 0; change && i < count; i++) {
        if (!change_name(change, i, names[i], false))
            return JOB_DONE;
        change->targets[i].source = arrays[i];
        change->targets[i].given_up = true;
    }
    return change ? change_take_names(change, start_put_of_results) : JOB_DONE;
}

/* Append */

static enum job_state commit_append(struct job *job) {
    struct change *change = change_of(job);
    if (!rows_fitted(change))
        return JOB_DONE;
    change->request->reply.first_row = change->updates[0].entry->contents.type.shape[0];
    change_commit(change);
    return finish_store(change);
}

static bool extend(struct change *change, size_t index, int64_t count, struct error *error) {
    struct contents *now = &change->updates[index].entry->contents,
                    *next = &change->updates[index].next;
    int64_t shape[GPUOPS_MAX_RANK];
    memcpy(shape, now->type.shape, sizeof shape);
    if (__builtin_add_overflow(shape[0], count, &shape[0]))
        return fail(error, GPUOPS_LIMIT, "an array cannot have that many rows");
    if (!array_type_init(&next->type, now->type.dtype, now->type.rank, shape, error))
        return false;
    bool has_room = version_grow(&now->version, array_type_bytes(&next->type), error);
    next->version = now->version;
    next->generation += count > 0;
    change->request->over_quota = !has_room;
    if (has_room)
        write_rows(change, index, count, now->version, array_type_bytes(&now->type));
    return has_room;
}

static enum job_state start_append(struct job *job) {
    struct change *change = change_of(job);
    int64_t count = 0;
    if (!change_find_entries(change, false) || !bind_rows(change, 1, &count))
        return request_failed(change->request);
    for (size_t i = 0; i < change->count; i++)
        if (!extend(change, i, count, &job->error))
            return request_failed(change->request);
    return change_run(change, commit_append);
}

enum job_state handle_store(struct job *job) {
    static job_stage *const starts[] = {
        [GPUOPS__STORE__MODE__PUT] = start_put,
        [GPUOPS__STORE__MODE__PUT_IF_ABSENT] = start_put,
        [GPUOPS__STORE__MODE__APPEND] = start_append,
        [GPUOPS__STORE__MODE__SET] = start_set,
    };
    const Gpuops__Store *store = request_of(job)->message->store;
    if ((unsigned)store->mode >= COUNT_OF(starts))
        return job_fail(job, GPUOPS_INVALID, "there is no store mode %d", (int)store->mode);
    if ((store->mode == GPUOPS__STORE__MODE__SET) != (store->rows != NULL))
        return job_fail(job, GPUOPS_INVALID,
                        "a set needs row numbers, and no other store takes any");
    if (store->n_if_generations && store->n_if_generations != store->n_values)
        return job_fail(job, GPUOPS_INVALID,
                        "a store of %zu names needs as many generations, not %zu", store->n_values,
                        store->n_if_generations);
    struct change *change = change_new(request_of(job), store->n_values);
    if (change && store->n_if_generations)
        change->if_generations = store->if_generations;
    for (size_t i = 0; change && i < change->count; i++)
        if (!change_name(change, i, store->values[i]->name, false))
            return JOB_DONE;
    return change ? change_take_names(change, starts[store->mode]) : JOB_DONE;
}
