/* Taking snapshots of named arrays. The job's operands hold them until the caller does. */
#include "client/lib/snapshot.h"

#include "client/lib/call.h"

bool job_adopt_arrays(gpuops_job *job, struct error *error) {
    const Gpuops__Reply *reply = job->reply;
    bool succeeded = true;
    for (size_t i = 0; i < reply->n_values; i++) {
        const Gpuops__Value *value = reply->values[i];
        bool is_snapshot = value->place_case == GPUOPS__VALUE__PLACE_SNAPSHOT;
        uint64_t handle = is_snapshot ? value->snapshot : value->array;
        struct array_type type;
        succeeded =
            succeeded && array_type_init(&type, value->dtype, value->n_shape, value->shape, error);
        if (!succeeded) {
            connection_release(job->connection, handle);
            continue;
        }
        gpuops_array *array = array_adopt(job->connection, &type, handle, error);
        if (!(succeeded = array))
            continue;
        array->is_snapshot = is_snapshot;
        array->generation = value->generation;
        array->kind = (gpuops_name_kind)value->name_kind;
        job->operands[job->count++] = (struct operand){.made = array};
    }
    return succeeded;
}

static bool accept_snapshots(gpuops_job *job, struct error *error) {
    return job->reply->n_values == job->request.message->snapshot->n_names
               ? job_adopt_arrays(job, error)
               : fail(error, GPUOPS_PROTOCOL, "gpuopsd did not take a snapshot of each name");
}

void job_deliver_arrays(gpuops_job *job) {
    gpuops_array **arrays = (gpuops_array **)job->outputs[0];
    for (size_t i = 0; job->status == GPUOPS_OK && i < job->count; i++) {
        arrays[i] = job->operands[i].made;
        job->operands[i].made = NULL;
    }
}

static bool snapshot(gpuops_connection *connection, const char *const *names, size_t count,
                     gpuops_array **arrays) {
    if (count > MAX_SNAPSHOTS)
        return fail(&connection->error, GPUOPS_LIMIT, "a snapshot has at most %d names, not %zu",
                    MAX_SNAPSHOTS, count);
    Gpuops__Snapshot message = GPUOPS__SNAPSHOT__INIT;
    message.n_names = count;
    message.names = (char **)names;
    Gpuops__Request *request = REQUEST(SNAPSHOT, snapshot, &message);
    gpuops_job *job = job_new(connection, JOB_REQUEST, NULL, NULL, count);
    if (job) {
        job->request.message = request;
        job->accept = accept_snapshots;
        job->deliver = job_deliver_arrays;
        job->outputs[0] = (void *)arrays;
    }
    return call_run(job);
}

gpuops_status gpuops_snapshot(gpuops_connection *connection, const char *const *names, size_t count,
                              gpuops_array **arrays) {
    call_begin(connection);
    return call_end(connection, snapshot(connection, names, count, arrays));
}
