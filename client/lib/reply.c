/* Taking a job's results out of its reply. */
#include "client/lib/reply.h"

#include "client/lib/variables.h"

#include <string.h>

static bool make_result(gpuops_job *job, size_t index, const Gpuops__Value *value,
                        struct error *error) {
    struct operand *operand = &job->operands[job->arg_count + index];
    struct array_type type;
    if (!array_type_init(&type, value->dtype, value->n_shape, value->shape, error))
        return false;
    if (operand->value.kind == GPUOPS_NEW_DEVICE) {
        uint64_t handle = operand->temporary;
        operand->temporary = 0;
        return (operand->made = array_adopt(job->connection, &type, handle, error));
    }
    operand->size = array_type_bytes(&type);
    uint32_t *room = &job->program->rooms[index];
    if (operand->size > *room || operand->size < *room / 8)
        *room = room_for(operand->size);
    return (operand->made = array_new_on_host(job->connection, &type, error));
}

static bool copy_back(const struct operand *operand, const Gpuops__Value *value,
                      struct error *error) {
    if (!operand->size || operand->discarded)
        return true;
    if (value->place_case == GPUOPS__VALUE__PLACE_DATA && value->data.len == operand->size)
        memcpy(operand_data(operand), value->data.data, operand->size);
    else if (operand->staged && operand->size <= operand->room)
        memcpy(operand_data(operand), operand->staged, operand->size);
    else
        return fail(error, GPUOPS_PROTOCOL, "gpuopsd sent a result of the wrong size");
    return true;
}

static bool take_results(gpuops_job *job, uint32_t new_arrays, const Gpuops__Reply *reply,
                         struct error *error) {
    struct operand *results = job->operands + job->arg_count;
    if (reply->n_values != job->count - job->arg_count)
        return fail(error, GPUOPS_PROTOCOL, "gpuopsd sent the wrong number of results");
    /* First, so that a failure below releases them all. */
    for (size_t i = 0; i < reply->n_values; i++)
        if (new_arrays >> i & 1 && reply->values[i]->place_case == GPUOPS__VALUE__PLACE_ARRAY)
            results[i].temporary = reply->values[i]->array;
    for (size_t i = 0; i < reply->n_values; i++) {
        if (results[i].discarded)
            continue;
        if (operand_is_new(&results[i]) && !make_result(job, i, reply->values[i], error))
            return false;
        if (results[i].route >= ROUTE_DIRECT && !results[i].temporary &&
            !copy_back(&results[i], reply->values[i], error))
            return false;
    }
    return true;
}

static bool take_written_arguments(gpuops_job *job, const Gpuops__Reply *reply,
                                   struct error *error) {
    size_t next = 0;
    for (size_t i = 0; i < job->count; i++) {
        const struct operand *operand = &job->operands[i];
        if (!operand->written || operand->route != ROUTE_DIRECT)
            continue;
        if (next == reply->n_values)
            return fail(error, GPUOPS_PROTOCOL,
                        "gpuopsd sent too few of a kernel's arguments back");
        if (!copy_back(operand, reply->values[next++], error))
            return false;
    }
    return true;
}

/* Those of one launch come together. */
static bool note_variables(gpuops_job *job, const Gpuops__Reply *reply, struct error *error) {
    for (size_t first = 0, end; first < reply->n_variables; first = end) {
        const gpuops_program *kernel = job->launch_count ? job->launches->kernel : job->program;
        end = reply->n_variables;
        if (job->launch_count > 1) {
            const uint32_t *launches = reply->variable_launches;
            if (reply->n_variable_launches != end || launches[first] >= job->launch_count)
                return fail(error, GPUOPS_PROTOCOL, "gpuopsd named a variable of no launch");
            kernel = job->launches[launches[first]].kernel;
            for (end = first; end < reply->n_variables && launches[end] == launches[first];)
                end++;
        }
        if (!variables_note(job->connection, program_origin(kernel), reply->variables + first,
                            end - first))
            return fail_no_memory(error);
    }
    return true;
}

static bool take_reply(gpuops_job *job, const struct pending *pending, const Gpuops__Reply *reply,
                       struct error *error) {
    if (job->kind == JOB_REQUEST)
        return !job->accept || job->accept(job, error);
    if (job->kind == JOB_RUN)
        return take_results(job, pending->new_arrays, reply, error);
    if (job->kind == JOB_LAUNCH)
        return note_variables(job, reply, error) && take_written_arguments(job, reply, error);
    job->store.first_row = reply->first_row;
    for (size_t i = 0; job->store.take && i < job->count - job->store.has_rows; i++)
        if (job->operands[i].value.kind == GPUOPS_ARRAY)
            job->operands[i].array->epoch = 0;
    return true;
}

/* Behind a later job, it would take effect out of order. */
static bool may_send_again(gpuops_job *job) {
    const gpuops_job *next = job_next(job);
    return (!next || !next->started) && !job->abandoned && !job->cancelled &&
           ++job->attempts < MAX_ATTEMPTS;
}

void job_answered(gpuops_connection *connection, const struct pending *pending,
                  Gpuops__Reply *reply) {
    (void)connection;
    gpuops_job *job = pending->owner;
    if (reply->status == GPUOPS__STATUS__UNKNOWN_PROGRAM && job->program) {
        job->program->epoch = 0;
        if (may_send_again(job)) {
            job_reset(job);
            return;
        }
    }
    if (pending->keep_reply)
        job->reply = reply;
    else if (reply->text[0])
        job->output = strdup(reply->text);
    if (reply->status != GPUOPS__STATUS__OK) {
        job_end(job, (gpuops_status)reply->status, reply->message);
        return;
    }
    struct error error;
    if (!take_reply(job, pending, reply, &error)) {
        job_end(job, error.status, error.message);
        return;
    }
    /* The chunks are asked for once this reply has freed its part of the ring. */
    for (size_t i = 0; i < job->count; i++)
        if (job->operands[i].temporary && !job->operands[i].discarded) {
            job_set_state(job, JOB_DOWNLOADING);
            return;
        }
    job_end(job, GPUOPS_OK, NULL);
}
