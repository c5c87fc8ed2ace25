/* Checking a job's values, and choosing how the caller's memory travels. */
#include "client/lib/operand.h"

#include "proto/measure.h"

#include <string.h>

static bool take_array(gpuops_job *job, struct operand *operand) {
    gpuops_value *value = &operand->value;
    gpuops_array *array = value->as.array;
    if (!array_check_connection(array, job->connection, &job->connection->error))
        return false;
    if (array->is_snapshot)
        return fail(&job->connection->error, GPUOPS_INVALID,
                    "a snapshot can only be read: give a job the name");
    operand->array = array;
    array->references++;
    if (array->place == PLACE_NAMED) {
        value->kind = GPUOPS_NAMED;
        value->as.named = array->tail;
    } else if (array->place != GPUOPS_DEVICE) {
        value->kind = GPUOPS_MEMORY;
        value->as.memory =
            (gpuops_view){array->data, array->type.shape, array->type.rank, array->type.dtype};
        if (array->place == GPUOPS_SHARED)
            value->access = GPUOPS_INOUT;
    }
    return true;
}

static INLINE bool measure_memory(gpuops_job *job, struct operand *operand) {
    struct error *error = &job->connection->error;
    const gpuops_view *view = &operand->value.as.memory;
    struct array_type type;
    if (view->rank && !view->shape)
        return fail(error, GPUOPS_INVALID, "memory of rank %u has a null shape", view->rank);
    if (!array_type_measure(&type, view->dtype, view->rank, view->shape, &operand->size, error))
        return false;
    if (operand->size && !view->data)
        return fail(error, GPUOPS_INVALID, "memory of shape %s has a null pointer",
                    shape_text(view->rank, view->shape).text);
    if (!operand->array &&
        (operand->array = array_find_shared(job->connection, view->data, operand->size)))
        operand->array->references++;
    return true;
}

static INLINE void choose_route(gpuops_job *job, struct operand *operand, bool is_result) {
    bool must_zero = !is_result && !operand->read;
    if (operand->array && operand->array->place == GPUOPS_SHARED && operand->size && !must_zero &&
        (uintptr_t)operand_data(operand) % ARRAY_ALIGNMENT == 0) {
        operand->route = ROUTE_IN_PLACE;
        return;
    }
    uint64_t direct = operand->size;
    for (const struct operand *other = job->operands + (is_result ? job->arg_count : 0);
         other < operand; other++)
        if (other->route == ROUTE_DIRECT)
            direct += other->size;
    operand->route = direct <= DIRECT_BYTES ? ROUTE_DIRECT : ROUTE_CHUNKS;
}

static bool overlap(const struct operand *a, const struct operand *b) {
    uintptr_t a_start = (uintptr_t)operand_data(a), b_start = (uintptr_t)operand_data(b);
    return a->value.kind == GPUOPS_MEMORY && b->value.kind == GPUOPS_MEMORY && a->size && b->size &&
           a_start < b_start + b->size && b_start < a_start + a->size;
}

static bool is_same_memory(const struct operand *a, const struct operand *b) {
    return operand_data(a) == operand_data(b) && a->size == b->size &&
           a->value.as.memory.dtype == b->value.as.memory.dtype;
}

/* Kernels get one device array for both. */
static void make_alias(struct operand *operand, struct operand *earlier) {
    earlier->route = ROUTE_CHUNKS;
    operand->alias = (uint16_t)(operand - earlier);
    operand->route = ROUTE_NONE;
    operand->read = operand->written = false;
}

/* The first operand of a sequence's latest launch, or else of the job. */
static struct operand *first_of_launch(gpuops_job *job) {
    return job->operands + (job->launch_count ? job->launches[job->launch_count - 1].first : 0);
}

/* Copying two versions of the same memory back would lose what was written to one. */
static bool check_overlaps(gpuops_job *job, struct operand *operand) {
    for (struct operand *other = first_of_launch(job); other < operand; other++) {
        if (!other->written || !overlap(operand, other))
            continue;
        if (job->kind == JOB_RUN)
            return fail(&job->connection->error, GPUOPS_INVALID,
                        "two results overlap in memory, so one would be lost");
        if (operand->route == ROUTE_IN_PLACE && other->route == ROUTE_IN_PLACE)
            continue;
        if (operand->route == ROUTE_IN_PLACE || other->route == ROUTE_IN_PLACE ||
            !is_same_memory(operand, other))
            return fail(&job->connection->error, GPUOPS_INVALID,
                        "two of the kernel's parameters overlap in memory, and it may write both: "
                        "mark one that it only reads as an input");
        other->read |= operand->read;
        make_alias(operand, other);
        break;
    }
    return true;
}

/* Sets *latest to the copy of this memory that an earlier launch wrote last, or to null. */
static bool find_version(gpuops_job *job, const struct operand *operand, struct operand **latest) {
    *latest = NULL;
    for (struct operand *other = job->operands; other < first_of_launch(job); other++) {
        if (!other->is_version || !overlap(operand, other) ||
            (other->route == ROUTE_IN_PLACE && operand->route == ROUTE_IN_PLACE))
            continue;
        if (!is_same_memory(operand, other))
            return fail(&job->connection->error, GPUOPS_INVALID,
                        "launch %zu has memory that overlaps what an earlier one writes, and is "
                        "not the same array: give both the whole array, or a device array",
                        job->launch_count);
        if (other->route != ROUTE_IN_PLACE)
            *latest = other;
    }
    return true;
}

/* An output is a new, zeroed version of its memory, and only the last version comes back. */
bool job_link_launch(gpuops_job *job) {
    struct operand *linked[MAX_ARGUMENTS], *first = first_of_launch(job), *latest;
    bool writes[MAX_ARGUMENTS];
    size_t count = 0;
    for (struct operand *operand = first; operand < job->operands + job->count; operand++) {
        if (!operand->read && !operand->written)
            continue;
        if (!find_version(job, operand, &latest))
            return false;
        if (!latest || !operand->read) {
            operand->is_version = operand->written;
            if (latest) {
                latest->route = ROUTE_CHUNKS;
                latest->written = false;
            }
            continue;
        }
        for (size_t i = 0; i < count; i++)
            if (linked[i] == latest && writes[i] != operand->written)
                return fail(&job->connection->error, GPUOPS_INVALID,
                            "launch %zu both only reads and writes memory that an earlier one "
                            "writes: mark both parameters alike",
                            job->launch_count);
        linked[count] = latest;
        writes[count++] = operand->written;
        make_alias(operand, latest);
    }
    return true;
}

static INLINE struct operand *add_operand(gpuops_job *job, const gpuops_value *value) {
    struct operand *operand = &job->operands[job->count++];
    ZERO(operand);
    operand->value = *value;
    if (value->kind == GPUOPS_ARRAY && !take_array(job, operand))
        return NULL;
    if (operand->value.kind == GPUOPS_MEMORY && !measure_memory(job, operand))
        return NULL;
    if ((value->kind == GPUOPS_NAMED && !value->as.named) ||
        (value->kind == GPUOPS_BYTES && !value->as.bytes.data && value->as.bytes.size)) {
        error_format(&job->connection->error, GPUOPS_INVALID, "a value has a null pointer");
        return NULL;
    }
    return operand;
}

bool job_add_argument(gpuops_job *job, const gpuops_value *value) {
    if (value->kind < GPUOPS_ARRAY || value->kind > GPUOPS_BYTES)
        return fail(&job->connection->error, GPUOPS_INVALID, "kind %d is not one for an argument",
                    (int)value->kind);
    struct operand *operand = add_operand(job, value);
    if (!operand)
        return false;
    job->arg_count++;
    bool is_parameter = job->kind == JOB_LAUNCH && !(value->name && value->name[0]);
    if (!is_parameter)
        operand->value.access = job->reads_variables ? GPUOPS_OUT : GPUOPS_IN;
    if (operand->value.access > GPUOPS_OUT)
        return fail(&job->connection->error, GPUOPS_INVALID, "unknown access number %d",
                    (int)value->access);
    if (operand->value.kind == GPUOPS_MEMORY) {
        operand->read = operand->value.access != GPUOPS_OUT;
        operand->written = operand->value.access != GPUOPS_IN;
        choose_route(job, operand, false);
    }
    return !operand->written || check_overlaps(job, operand);
}

bool job_add_result(gpuops_job *job, const gpuops_value *value) {
    if (value->kind > GPUOPS_NAMED)
        return fail(&job->connection->error, GPUOPS_INVALID, "a result must be an array");
    struct operand *operand = add_operand(job, value);
    if (!operand)
        return false;
    operand->value.name = NULL;
    if (operand->value.kind == GPUOPS_MEMORY) {
        operand->written = true;
        choose_route(job, operand, true);
    } else if (value->kind == GPUOPS_NEW_HOST) {
        operand->route = ROUTE_DIRECT;
    }
    return !operand->written || check_overlaps(job, operand);
}

static const void *copy(gpuops_job *job, const void *data, size_t size, bool *failed) {
    void *kept = size ? arena_alloc(job->copies, size) : NULL;
    *failed |= size && !kept;
    return kept ? memcpy(kept, data, size) : NULL;
}

bool job_copy_values(gpuops_job *job) {
    enum {
        FIRST_BYTES = 256
    };
    if (!(job->copies = malloc(sizeof *job->copies + FIRST_BYTES)))
        return fail_no_memory(&job->connection->error);
    arena_init(job->copies, job->copies + 1, FIRST_BYTES, SIZE_MAX);
    bool failed = false;
    for (size_t i = 0; i < job->count; i++) {
        gpuops_value *value = &job->operands[i].value;
        if (value->name)
            value->name = copy(job, value->name, strlen(value->name) + 1, &failed);
        if (value->kind == GPUOPS_MEMORY)
            value->as.memory.shape =
                copy(job, value->as.memory.shape, value->as.memory.rank * sizeof(int64_t), &failed);
        else if (value->kind == GPUOPS_NAMED)
            value->as.named = copy(job, value->as.named, strlen(value->as.named) + 1, &failed);
        else if (value->kind == GPUOPS_BYTES)
            value->as.bytes.data = copy(job, value->as.bytes.data, value->as.bytes.size, &failed);
    }
    if (job->collection)
        job->collection = copy(job, job->collection, strlen(job->collection) + 1, &failed);
    if (job->kind == JOB_STORE && job->store.kinds)
        job->store.kinds =
            copy(job, job->store.kinds,
                 (job->count - job->store.has_rows) * sizeof *job->store.kinds, &failed);
    if (job->kind == JOB_STORE && job->store.if_generations)
        job->store.if_generations =
            copy(job, job->store.if_generations,
                 (job->count - job->store.has_rows) * sizeof(uint64_t), &failed);
    if (job->kind == JOB_REQUEST && !failed)
        failed = !(job->request.message = request_copy(job->request.message));
    return !failed || fail_no_memory(&job->connection->error);
}

static bool is_callers_memory(const struct operand *operand) {
    return operand->value.kind == GPUOPS_MEMORY && !operand->array;
}

bool job_copy_inputs(gpuops_job *job) {
    const void **kept = calloc(job->count + 1, sizeof *kept);
    bool failed = !kept;
    for (size_t i = 0; kept && job->state <= JOB_SENT && i < job->count; i++) {
        struct operand *operand = &job->operands[i];
        if (operand->read && is_callers_memory(operand))
            kept[i] = copy(job, operand_data(operand), operand->size, &failed);
    }
    /* All or none, since a job that goes on as it was still copies its results back. */
    for (size_t i = 0; !failed && i < job->count; i++)
        if (kept[i])
            job->operands[i].value.as.memory.data = (void *)kept[i];
    free((void *)kept);
    return !failed;
}

void job_discard_results(gpuops_job *job, bool all) {
    for (size_t i = 0; i < job->count; i++) {
        struct operand *operand = &job->operands[i];
        operand->discarded = all ? operand->route != ROUTE_IN_PLACE : !operand->array;
    }
}

/* Without the ring, new results share the reply with this one and may leave it no room. It is then
 * fetched after later jobs' replies. */
static bool comes_with_reply(const gpuops_job *job, const struct operand *result) {
    for (const struct operand *other = job->operands; !result->staged && other < result; other++)
        if (other->value.kind == GPUOPS_NEW_HOST)
            return false;
    return true;
}

bool job_depends_on(const gpuops_job *job, const gpuops_job *earlier) {
    for (size_t i = 0; i < earlier->count; i++) {
        const struct operand *theirs = &earlier->operands[i];
        for (size_t j = 0; theirs->written && !theirs->discarded && j < job->count; j++) {
            const struct operand *mine = &job->operands[j];
            if (!overlap(mine, theirs))
                continue;
            /* The daemon keeps the order of what is in place, and replies keep that of results. */
            bool ordered =
                mine->route == ROUTE_IN_PLACE ||
                (mine->route == ROUTE_DIRECT && !mine->read && comes_with_reply(earlier, theirs));
            if (!ordered || mine->route != theirs->route)
                return true;
        }
    }
    return false;
}

bool job_awaits_callers_memory(const gpuops_job *job, const gpuops_job *earlier) {
    for (size_t i = 0; job->state == JOB_UNSENT && i < earlier->count; i++) {
        const struct operand *theirs = &earlier->operands[i];
        for (size_t j = 0; theirs->written && !theirs->discarded && j < job->count; j++) {
            const struct operand *mine = &job->operands[j];
            if (mine->read && overlap(mine, theirs) &&
                (is_callers_memory(mine) || is_callers_memory(theirs)))
                return true;
        }
    }
    return false;
}

static enum effect effect_of_writing(const gpuops_array *array) {
    if (!array)
        return EFFECT_NONE;
    return array->place == GPUOPS_SHARED ? EFFECT_LASTING : EFFECT_PRIVATE;
}

enum effect job_effect(const gpuops_job *job) {
    if (job->kind == JOB_STORE ||
        (job->kind == JOB_REQUEST && (job->request.changes || job->request.creates)))
        return EFFECT_LASTING;
    if (job->kind == JOB_WRITE || job->kind == JOB_HOST_WRITE)
        return effect_of_writing(job->array);
    /* A kernel can write its source's variables, and any array that it is given. */
    enum effect effect = job->kind == JOB_LAUNCH ? EFFECT_PRIVATE : EFFECT_NONE;
    for (size_t i = job->kind == JOB_LAUNCH ? 0 : job->arg_count; i < job->count; i++) {
        if (job->operands[i].value.kind == GPUOPS_NAMED)
            return EFFECT_LASTING;
        effect = MAX(effect, effect_of_writing(job->operands[i].array));
    }
    return effect;
}

bool job_is_repeatable(const gpuops_job *job) {
    if (job->kind != JOB_RUN)
        return false;
    for (size_t i = job->arg_count; i < job->count; i++) {
        const struct operand *result = &job->operands[i];
        if (result->value.kind == GPUOPS_NAMED || result->value.kind == GPUOPS_ARRAY)
            return false;
        for (size_t j = 0; j < job->arg_count; j++)
            if (overlap(result, &job->operands[j]))
                return false;
    }
    return true;
}
