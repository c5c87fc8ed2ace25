/* The steps before a job's own request. Each is true once it is done, and looks at the state alone,
 * so that sending resumes by going through them all again. */
#include "client/lib/send.h"

#include "client/lib/operand.h"
#include "client/lib/post.h"
#include "client/lib/transfer.h"
#include "client/lib/variables.h"

#include <string.h>

static bool end_with(gpuops_job *job, const struct error *error) {
    job_end(job, error->status, error->message);
    return false;
}

/* Posts a request whose reply the job must wait for, if there is room. Always false. */
static bool ask(gpuops_job *job, const Gpuops__Request *request, int descriptor,
                reply_handler *handler, void *subject) {
    if (job->awaited || !connection_can_post(job->connection))
        return false;
    struct error error;
    struct pending *pending = channel_post(&job->connection->channel, request, descriptor, &error);
    if (!pending)
        return end_with(job, &error);
    pending->handler = handler;
    pending->owner = job;
    pending->subject = subject;
    pending->keep_reply = request->kind_case == GPUOPS__REQUEST__KIND_PREPARE ||
                          request->kind_case == GPUOPS__REQUEST__KIND_LOAD_KERNEL;
    job->awaited++;
    return false;
}

/* Whether the request that `ask` posted has succeeded. If not, it ends the job. */
static bool succeeded(const struct pending *pending, const Gpuops__Reply *reply) {
    gpuops_job *job = pending->owner;
    job->awaited--;
    if (reply->status != GPUOPS__STATUS__OK)
        job_end(job, (gpuops_status)reply->status, reply->message);
    return reply->status == GPUOPS__STATUS__OK;
}

/* The program */

static void program_answered(gpuops_connection *connection, const struct pending *pending,
                             Gpuops__Reply *reply) {
    gpuops_program *program = pending->subject;
    if (succeeded(pending, reply)) {
        program->handle = reply->handle;
        program->epoch = connection->epoch;
        if (!program->description) {
            if (program_describe(program, reply))
                return;
            job_end(pending->owner, GPUOPS_NO_MEMORY, "out of host memory");
        }
    }
    gpuops__reply__free_unpacked(reply, NULL);
}

static bool ask_for_program(gpuops_job *job, gpuops_program *program) {
    if (program->module && program->module->epoch != job->connection->epoch)
        program = program->module;
    if (!program_is_kernel(program))
        return ask(job, program->source, -1, program_answered, program);
    Gpuops__LoadKernel load = *program->source->load_kernel;
    if (program->module)
        load.module = program->module->handle;
    if (job->awaited || program->module || variables_recall(job->connection, &load))
        return ask(job, REQUEST(LOAD_KERNEL, load_kernel, &load), -1, program_answered, program);
    job_end(job, GPUOPS_NO_MEMORY, "out of host memory");
    return false;
}

static bool check_result_count(const gpuops_job *job, struct error *error) {
    size_t expected = job->program->description->result_count, given = job->count - job->arg_count;
    return job->kind == JOB_SET_UP || given == expected ||
           fail(error, GPUOPS_INVALID, "the %s gives %zu result%s, not %zu",
                program_is_kernel(job->program) ? "kernel" : "expression", expected,
                expected == 1 ? "" : "s", given);
}

static bool program_is_ready(gpuops_job *job) {
    gpuops_program *program = job->program;
    if (program->epoch != job->connection->epoch)
        return ask_for_program(job, program);
    struct error error;
    return (check_result_count(job, &error) && (!job->check || job->check(job, &error))) ||
           end_with(job, &error);
}

/* Arrays */

static void region_answered(gpuops_connection *connection, const struct pending *pending,
                            Gpuops__Reply *reply) {
    gpuops_array *array = pending->subject;
    if (succeeded(pending, reply)) {
        array->handle = reply->handle;
        array->epoch = connection->epoch;
    }
}

static bool array_is_ready(gpuops_job *job, gpuops_array *array) {
    if (!array || array->epoch == job->connection->epoch)
        return true;
    Gpuops__AddRegion message = GPUOPS__ADD_REGION__INIT;
    if (array->place == GPUOPS_SHARED)
        return ask(job, REQUEST(ADD_REGION, add_region, &message), array->memfd, region_answered,
                   array);
    struct error error;
    return array_check_alive(array, &error) || end_with(job, &error);
}

static bool earlier_writes_are_done(const gpuops_job *job) {
    for (const struct link *link = job->link.previous; link != &job->connection->jobs;
         link = link->previous)
        if (job_depends_on(job, CONTAINER_OF(link, gpuops_job, link)))
            return false;
    return true;
}

static void temporary_answered(gpuops_connection *connection, const struct pending *pending,
                               Gpuops__Reply *reply) {
    (void)connection;
    if (succeeded(pending, reply))
        ((struct operand *)pending->subject)->temporary = reply->handle;
}

static bool argument_is_uploaded(gpuops_job *job, struct operand *operand) {
    if (operand->temporary)
        return !operand->read || job_upload(job, operand, operand->temporary, 0);
    const gpuops_view *view = &operand->value.as.memory;
    Gpuops__NewArray message = GPUOPS__NEW_ARRAY__INIT;
    message.dtype = (Gpuops__Dtype)view->dtype;
    message.n_shape = view->rank;
    message.shape = (int64_t *)view->shape;
    return ask(job, REQUEST(NEW_ARRAY, new_array, &message), -1, temporary_answered, operand);
}

/* The whole */

static bool is_ready(gpuops_job *job) {
    if ((job->program && !program_is_ready(job)) || !array_is_ready(job, job->array))
        return false;
    for (size_t i = 0; i < job->launch_count; i++)
        if (job->launches[i].kernel->epoch != job->connection->epoch)
            return ask_for_program(job, job->launches[i].kernel);
    for (size_t i = 0; i < job->count; i++)
        if (!array_is_ready(job, job->operands[i].array))
            return false;
    if (!earlier_writes_are_done(job))
        return false;
    for (size_t i = 0; i < job->arg_count; i++)
        if (job->operands[i].route == ROUTE_CHUNKS && !argument_is_uploaded(job, &job->operands[i]))
            return false;
    /* So that a chunk that fails keeps the job from running. */
    return !job->arg_count || !job->awaited;
}

static void copy_on_host(gpuops_job *job) {
    if (jobs_use_array(job->array, job) || !earlier_writes_are_done(job))
        return;
    const struct operand *range = job->operands;
    void *part = (char *)job->array->data + job->transfer.offset, *data = operand_data(range);
    memmove(range->read ? part : data, range->read ? data : part, range->size);
    job_end(job, GPUOPS_OK, NULL);
}

void job_send(gpuops_job *job) {
    gpuops_connection *connection = job->connection;
    if (!job_needs_daemon(job)) {
        copy_on_host(job);
        return;
    }
    if (connection->unwanted_count)
        connection_post_releases(connection);
    if (!job->started && job->kind != JOB_REQUEST && job->kind != JOB_SET_UP &&
        ++connection->jobs_sent >= BUSY_JOBS)
        connection_offer_lane(connection);
    job->started = true;
    if (!is_ready(job))
        return;
    if (job->kind == JOB_SET_UP) {
        job->output = job->program ? strdup(job->program->description->text) : NULL;
        job_end(job, GPUOPS_OK, NULL);
    } else if (job->kind == JOB_WRITE) {
        if (job_upload(job, job->operands, job->array->handle, job->transfer.offset) &&
            !job->awaited)
            job_end(job, GPUOPS_OK, NULL);
    } else if (job->kind == JOB_READ) {
        /* Later jobs may change the array, so they go behind the last chunk. */
        if (job_download(job, job->operands))
            job_set_state(job, JOB_DOWNLOADING);
    } else {
        job_post(job);
    }
}
