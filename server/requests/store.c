/* Store: binds the values of a put, an append or a set, and takes them through a transaction. */
#include "server/requests/bundles.h"
#include "server/requests/named.h"

#include <inttypes.h>
#include <string.h>

enum {
    MAX_SET_ROWS = MAX_INLINE_BYTES / sizeof(int64_t)
};

static const Gpuops__Store *store_of(struct job *job) {
    return request_of(job)->message->store;
}

bool store_bind_value(struct request *request, const Gpuops__Value *value, struct array *array) {
    struct array_type type = {0};
    uint8_t truth = value->truth != 0;
    const void *bits = &value->natural;
    switch (value->place_case) {
    case GPUOPS__VALUE__PLACE_INTEGER:
        type.dtype = GPUOPS_I64;
        break;
    case GPUOPS__VALUE__PLACE_NATURAL:
        type.dtype = GPUOPS_U64;
        break;
    case GPUOPS__VALUE__PLACE_REAL:
        type.dtype = GPUOPS_F64;
        break;
    case GPUOPS__VALUE__PLACE_TRUTH:
        type.dtype = GPUOPS_BOOL;
        bits = &truth;
        break;
    default:
        return request_array(request, value, array);
    }
    if (!request_staged_array(request, &type, array))
        return false;
    memcpy((void *)(uintptr_t)array_address(array), bits, dtype_size(type.dtype));
    return true;
}

static bool bind_sources(struct job *job) {
    struct transaction *transaction = job->transaction;
    for (size_t i = 0; i < transaction->count; i++)
        if (!store_bind_value(request_of(job), store_of(job)->values[i],
                              &transaction->targets[i].source))
            return false;
    return true;
}

static bool find_arrays(struct job *job) {
    const struct transaction *transaction = job->transaction;
    if (!transaction_find(job->transaction, false))
        return false;
    for (size_t i = 0; i < transaction->count; i++) {
        const char *name = transaction->targets[i].key.name;
        if (name_kind_is_bundle(transaction->updates[i].next.kind))
            return fail(&job->error, GPUOPS_INVALID,
                        "@%s is a bundle, which never changes: put a new one in its place", name);
        if (transaction->updates[i].next.kind == GPUOPS_NAME_SHARED)
            return fail(&job->error, GPUOPS_INVALID,
                        "@%s is a shared array: open it, and write to its memory", name);
    }
    return true;
}

static bool bind_rows(struct job *job, int64_t lone_count, int64_t *count) {
    struct transaction *transaction = job->transaction;
    struct array_type flags = {GPUOPS_BOOL, 1, {(int64_t)transaction->count}};
    return bind_sources(job) && transaction_count_rows(transaction, lone_count, count) &&
           request_staged_array(request_of(job), &flags, &transaction->out_of_range);
}

static enum job_state out_of_memory(struct job *job) {
    request_block_on_memory(request_of(job));
    return request_restart_or_fail(request_of(job));
}

static bool is_taken(const Gpuops__Store *store, size_t index) {
    return store->take && store->values[index]->place_case == GPUOPS__VALUE__PLACE_ARRAY;
}

void store_release_arrays(struct request *request, Gpuops__Value *const *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (values[i]->place_case == GPUOPS__VALUE__PLACE_ARRAY)
            handle_release(request->client, values[i]->array);
}

static enum job_state release_taken(struct job *job) {
    const Gpuops__Store *store = store_of(job);
    if (store->take)
        store_release_arrays(request_of(job), store->values, store->n_values);
    return JOB_DONE;
}

/* Put */

static enum job_state commit_put(struct job *job) {
    transaction_commit(job->transaction);
    bundles_publish(request_of(job));
    return release_taken(job);
}

static enum job_state align_bundles(struct job *job) {
    return bundles_align(request_of(job), commit_put);
}

static enum job_state fill_put(struct job *job) {
    struct transaction *transaction = job->transaction;
    for (size_t i = 0; i < transaction->count; i++)
        if (!transaction_put(transaction, i,
                             is_taken(store_of(job), i) && transaction->targets[i].source.buffer))
            return out_of_memory(job);
    return transaction_run(transaction, align_bundles);
}

/* A copy of a named bundle is a bundle. */
static bool bind_put(struct job *job, size_t index) {
    const Gpuops__Store *store = store_of(job);
    struct target *target = &job->transaction->targets[index];
    target->kind = store->n_kinds ? (gpuops_name_kind)store->kinds[index] : GPUOPS_NAME_ARRAY;
    target->temporary = store->temporary;
    if (store->values[index]->place_case != GPUOPS__VALUE__PLACE_NAMED)
        return store_bind_value(request_of(job), store->values[index], &target->source);
    const struct contents *contents;
    if (!request_named(request_of(job), store->values[index], &target->source, &contents))
        return false;
    if (name_kind_is_bundle(contents->kind) && target->kind == GPUOPS_NAME_ARRAY)
        target->kind = contents->kind;
    return true;
}

static enum job_state start_put(struct job *job) {
    struct transaction *transaction = job->transaction;
    const Gpuops__Store *store = store_of(job);
    if (!transaction_find(transaction, true))
        return JOB_DONE;
    for (size_t i = 0; store->mode == GPUOPS__STORE__MODE__PUT_IF_ABSENT && i < transaction->count;
         i++)
        if (transaction->updates[i].next.version)
            return job_fail(job, GPUOPS_EXISTS, "@%s exists already",
                            transaction->targets[i].key.name);
    for (size_t i = 0; i < transaction->count; i++)
        if (!bind_put(job, i))
            return request_restart_or_fail(request_of(job));
    return bundles_check(request_of(job), fill_put);
}

/* Append */

static enum job_state commit_append(struct job *job) {
    struct transaction *transaction = job->transaction;
    if (!transaction_rows_fitted(transaction))
        return JOB_DONE;
    request_of(job)->reply.first_row = transaction->updates[0].entry->contents.type.shape[0];
    transaction_commit(transaction);
    return release_taken(job);
}

static enum job_state start_append(struct job *job) {
    struct transaction *transaction = job->transaction;
    int64_t count = 0;
    if (!find_arrays(job) || !bind_rows(job, 1, &count))
        return request_restart_or_fail(request_of(job));
    return transaction_append(transaction, count) ? transaction_run(transaction, commit_append)
                                                  : out_of_memory(job);
}

/* Set */

static enum job_state apply_set(struct job *job) {
    if (!transaction_rows_fitted(job->transaction))
        return JOB_DONE;
    /* The rows may have come from these very arrays. */
    request_drop_buffers(request_of(job));
    return transaction_apply_set(job->transaction, release_taken);
}

static enum job_state stage_set(struct job *job) {
    struct transaction *transaction = job->transaction;
    if (!transaction_check_row_numbers(transaction))
        return JOB_DONE;
    return transaction_stage_set(transaction) ? transaction_run(transaction, apply_set)
                                              : out_of_memory(job);
}

static bool bind_row_numbers(struct job *job, struct array *given) {
    struct request *request = request_of(job);
    if (!store_bind_value(request, store_of(job)->rows, given))
        return false;
    uint64_t count = array_type_count(&given->type);
    if (given->type.rank > 1 || (count && !dtype_is_integer(given->type.dtype)))
        return fail(
            &job->error, GPUOPS_INVALID, "row numbers are a vector of integers, not %s of shape %s",
            dtype_name(given->type.dtype), shape_text(given->type.rank, given->type.shape).text);
    if (count > MAX_SET_ROWS)
        return fail(&job->error, GPUOPS_LIMIT, "one set may overwrite %d rows, not %" PRIu64,
                    MAX_SET_ROWS, count);
    struct array_type wide = {GPUOPS_I64, 1, {(int64_t)count}};
    if (!request_staged_array(request, &wide, &job->transaction->row_numbers))
        return false;
    job->transaction->row_numbers.type.dtype = given->type.dtype;
    return true;
}

static enum job_state start_set(struct job *job) {
    struct transaction *transaction = job->transaction;
    struct array numbers;
    int64_t given = 0;
    if (!find_arrays(job) || !bind_row_numbers(job, &numbers) ||
        !bind_rows(job, transaction->row_numbers.type.shape[0], &given))
        return request_restart_or_fail(request_of(job));
    int64_t count = transaction->row_numbers.type.shape[0];
    if (given != count)
        return job_fail(job, GPUOPS_INVALID,
                        "%" PRId64 " rows are given for %" PRId64 " row numbers", given, count);
    if (count == 0)
        return release_taken(job);
    struct copy_step *copy = &transaction_step(transaction, STEP_COPY)->copy;
    copy->source = transaction_operand(transaction, &numbers);
    copy->target = transaction_operand(transaction, &transaction->row_numbers);
    copy->size = array_type_bytes(&numbers.type);
    return transaction_run(transaction, stage_set);
}

static job_stage *const starts[] = {
    [GPUOPS__STORE__MODE__PUT] = start_put,
    [GPUOPS__STORE__MODE__PUT_IF_ABSENT] = start_put,
    [GPUOPS__STORE__MODE__APPEND] = start_append,
    [GPUOPS__STORE__MODE__SET] = start_set,
};

static enum job_state start_store(struct job *job) {
    const Gpuops__Store *store = store_of(job);
    if (store->n_if_generations &&
        !transaction_check_generations(job->transaction, store->if_generations))
        return JOB_DONE;
    return starts[store->mode](job);
}

static bool check_put_options(const Gpuops__Store *store, struct error *error) {
    if ((store->temporary || store->n_kinds) && starts[store->mode] != start_put)
        return fail(error, GPUOPS_INVALID, "only a put can make a name temporary or give its kind");
    if (store->n_kinds && store->n_kinds != store->n_values)
        return fail(error, GPUOPS_INVALID, "a put of %zu names needs as many kinds, not %zu",
                    store->n_values, store->n_kinds);
    for (size_t i = 0; i < store->n_kinds; i++)
        if ((unsigned)store->kinds[i] > GPUOPS_NAME_FUNCTION)
            return fail(error, GPUOPS_INVALID, "a put makes no name of kind %d",
                        (int)store->kinds[i]);
    return true;
}

enum job_state handle_store(struct job *job) {
    const Gpuops__Store *store = store_of(job);
    if ((unsigned)store->mode >= COUNT_OF(starts))
        return job_fail(job, GPUOPS_INVALID, "there is no store mode %d", (int)store->mode);
    if ((store->mode == GPUOPS__STORE__MODE__SET) != (store->rows != NULL))
        return job_fail(job, GPUOPS_INVALID,
                        "a set needs row numbers, and no other store takes any");
    if (store->n_if_generations && store->n_if_generations != store->n_values)
        return job_fail(job, GPUOPS_INVALID,
                        "a store of %zu names needs as many generations, not %zu", store->n_values,
                        store->n_if_generations);
    if (!check_put_options(store, &job->error))
        return JOB_DONE;
    if (!named_begin(request_of(job), store->n_values, store->n_values + 1))
        return request_restart_or_fail(request_of(job));
    for (size_t i = 0; i < store->n_values; i++)
        if (!transaction_add_write(job->transaction, store->values[i]->name, false))
            return JOB_DONE;
    named_add_reads(request_of(job), store->values, store->n_values);
    named_add_reads(request_of(job), &store->rows, store->rows != NULL);
    return transaction_lock(job->transaction, start_store);
}
