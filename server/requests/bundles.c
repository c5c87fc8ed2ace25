/* Reads bundles' headers, for a put or a Run, and aligns the arrays of a file that is put. */
#include "server/requests/bundles.h"

#include "proto/json_text.h"
#include "server/catalog/transaction.h"
#include "server/plan/plans.h"

enum {
    COPIES_AT_ONCE = 64
};

struct parsing {
    struct task task;
    struct bundle_header *header;
    struct error error;
    uint64_t total, bytes;
    char text[];
};

struct reading {
    struct array source;
    uint64_t serial;
    struct parsing *parsing;
};

struct bundles {
    struct array staging;
    uint64_t buffers[2];
    struct step steps[COPIES_AT_ONCE];
    job_stage *after_header, *then;
    size_t index, next_member;
    bool has_started;          /* to align the bundle at `index` */
    struct reading readings[]; /* one for each target of a put */
};

static struct bundles *bundles_of(struct job *job) {
    return request_of(job)->bundles;
}

static void parse(struct task *task) {
    struct parsing *parsing = CONTAINER_OF(task, struct parsing, task);
    bundle_header_parse(parsing->text, parsing->bytes, parsing->total, &parsing->header,
                        &parsing->error);
}

static void free_parsing(struct task *task) {
    struct parsing *parsing = CONTAINER_OF(task, struct parsing, task);
    cached_drop(parsing->header);
    free(parsing);
}

static enum job_state end_parsing(struct job *job) {
    struct bundles *bundles = bundles_of(job);
    job->error = bundles->readings[bundles->index].parsing->error;
    return job->error.status ? JOB_DONE : bundles->after_header(job);
}

static enum job_state start_parsing(struct job *job) {
    struct bundles *bundles = bundles_of(job);
    struct reading *reading = &bundles->readings[bundles->index];
    const void *text = (const void *)(uintptr_t)array_address(&bundles->staging);
    uint64_t total = array_type_bytes(&reading->source.type), bytes;
    if (!bundle_header_bytes(text, total, &bytes, &job->error))
        return JOB_DONE;
    struct parsing *parsing = reading->parsing = malloc(sizeof *parsing + bytes);
    if (!parsing)
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    *parsing = (struct parsing){
        .task = {.run = parse, .destroy = free_parsing}, .total = total, .bytes = bytes};
    memcpy(parsing->text, text, bytes);
    return request_start_task(request_of(job), TASK_HEADER, &parsing->task)
               ? job_await_task(job, &parsing->task, "a bundle's header", end_parsing)
               : JOB_DONE;
}

static uint64_t header_room(const struct array *bundle) {
    return MIN(array_type_bytes(&bundle->type), MAX_BUNDLE_HEADER_BYTES);
}

static enum job_state read_header(struct job *job, job_stage *then) {
    struct bundles *bundles = bundles_of(job);
    const struct array *source = &bundles->readings[bundles->index].source;
    bundles->after_header = then;
    if (!header_room(source))
        return start_parsing(job);
    bundles->buffers[0] = array_address(source);
    bundles->buffers[1] = array_address(&bundles->staging);
    bundles->steps[0] =
        (struct step){.kind = STEP_COPY,
                      .copy = {array_operand(source, 0), array_operand(&bundles->staging, 1),
                               header_room(source)}};
    return job_run_steps(job, bundles->steps, 1, bundles->buffers, start_parsing);
}

static bool begin(struct request *request, size_t count, uint64_t staging_bytes) {
    struct bundles *bundles = calloc(1, sizeof *bundles + count * sizeof *bundles->readings);
    if (!bundles)
        return fail_no_memory(&request->job.error);
    request->bundles = bundles;
    struct array_type bytes = {GPUOPS_U8, 1, {(int64_t)staging_bytes}};
    return request_add_cleanup(request, free, bundles) &&
           request_staged_array(request, &bytes, &bundles->staging);
}

/* Run and Query */

static enum job_state remember_header(struct job *job) {
    struct request *request = request_of(job);
    const struct reading *reading = bundles_of(job)->readings;
    struct bundle_header *header = reading->parsing->header;
    if (header->aligned_bytes != reading->parsing->total)
        return job_fail(job, GPUOPS_INVALID, "the bundle is damaged: put it again");
    if (!plans_add_header(request->client->server->plans, header, reading->serial))
        return job_fail(job, GPUOPS_NO_MEMORY, "out of host memory");
    return request_start_over(request);
}

enum job_state bundle_find_header(struct request *request, const struct array *bundle,
                                  uint64_t serial) {
    if (!begin(request, 1, header_room(bundle)))
        return request_restart_or_fail(request);
    request->bundles->readings[0] = (struct reading){.source = *bundle, .serial = serial};
    return read_header(&request->job, remember_header);
}

static char *describe_function(const struct bundle *function) {
    json_t *parameters = json_array();
    for (size_t i = 0; i < function->parameter_count; i++)
        if (json_array_append_new(parameters, json_string(function->parameters[i]))) {
            json_decref(parameters);
            return NULL;
        }
    json_auto_t *description = json_pack("{so sI}", "parameters", parameters, "result_count",
                                         (json_int_t)expression_result_count(function->body));
    return json_text(description);
}

enum job_state function_describe(struct request *request, const char *name) {
    struct array array;
    const struct contents *contents;
    if (!request_named(request, &(Gpuops__Value){.named = (char *)name}, &array, &contents))
        return request_restart_or_fail(request);
    struct bundle_header *header = NULL;
    uint64_t serial = contents->version->serial;
    if (contents->kind == GPUOPS_NAME_FUNCTION &&
        !(header = plans_find_header(request->client->server->plans, serial)))
        return bundle_find_header(request, &array, serial);
    bool is_function = header && header->bundle.body;
    char *text = is_function ? describe_function(&header->bundle) : NULL;
    cached_drop(header);
    if (!is_function)
        return job_fail(&request->job, GPUOPS_INVALID, "@%s is not a function", name);
    if (!text)
        return job_fail(&request->job, GPUOPS_NO_MEMORY, "out of host memory");
    if (request_add_cleanup(request, free, text))
        request->reply.text = text;
    return JOB_DONE;
}

/* Put */

static job_stage check_next;

static enum job_state accept_header(struct job *job) {
    struct bundles *bundles = bundles_of(job);
    const struct parsing *parsing = bundles->readings[bundles->index].parsing;
    const struct bundle_header *header = parsing->header;
    struct target *target = &job->transaction->targets[bundles->index++];
    if (target->kind == GPUOPS_NAME_FUNCTION && !header->bundle.body)
        return job_fail(job, GPUOPS_INVALID, "@%s would be no function: it has no expression",
                        target->key.name);
    target->kind = bundle_header_kind(header);
    if (parsing->total != header->aligned_bytes)
        target->source = (struct array){.type = {GPUOPS_U8, 1, {(int64_t)header->aligned_bytes}}};
    return check_next(job);
}

static enum job_state check_next(struct job *job) {
    struct bundles *bundles = bundles_of(job);
    for (; bundles->index < job->transaction->count; bundles->index++)
        if (name_kind_is_bundle(job->transaction->targets[bundles->index].kind))
            return read_header(job, accept_header);
    bundles->index = 0;
    return bundles->then(job);
}

enum job_state bundles_check(struct request *request, job_stage *then) {
    struct job *job = &request->job;
    const struct transaction *transaction = job->transaction;
    uint64_t room = 0;
    request->bundles = NULL;
    for (size_t i = 0; i < transaction->count; i++) {
        const struct target *target = &transaction->targets[i];
        if (!name_kind_is_bundle(target->kind))
            continue;
        if (target->source.type.dtype != GPUOPS_U8 || target->source.type.rank != 1)
            return job_fail(job, GPUOPS_INVALID,
                            "a bundle is given as the bytes of its file, in a vector of u8");
        room = MAX(room, MAX(header_room(&target->source), 1));
    }
    if (!room)
        return then(job);
    if (!begin(request, transaction->count, room))
        return request_restart_or_fail(request);
    for (size_t i = 0; i < transaction->count; i++)
        request->bundles->readings[i].source = transaction->targets[i].source;
    request->bundles->then = then;
    return check_next(job);
}

/* With no source it zeroes. */
static struct step copy_step(const struct array *source, uint64_t from, uint64_t to,
                             uint64_t size) {
    struct step step = {.kind = STEP_COPY,
                        .copy = {.target = {1, GPUOPS_U8, (int64_t)to, false}, .size = size}};
    if (source)
        step.copy.source = (struct operand){0, GPUOPS_U8, (int64_t)from, source->buffer->on_host};
    return step;
}

/* The steps that move the current bundle's next arrays. None, once all have moved. */
static size_t next_copies(struct bundles *bundles) {
    const struct reading *reading = &bundles->readings[bundles->index];
    const struct bundle_header *header = reading->parsing->header;
    size_t count = 0;
    if (!bundles->has_started) {
        /* Readers see the gaps too, and a slab that is used again holds an earlier array. */
        bundles->steps[count++] = copy_step(NULL, 0, 0, header->aligned_bytes);
        bundles->steps[count++] = copy_step(&reading->source, 0, 0, header->header_bytes);
        bundles->has_started = true;
    }
    while (count < COPIES_AT_ONCE && bundles->next_member < header->bundle.member_count) {
        const struct member *member = &header->bundle.members[bundles->next_member++];
        uint64_t size = array_type_bytes(&member->type);
        if (size)
            bundles->steps[count++] =
                copy_step(&reading->source, member->file_offset, member->offset, size);
    }
    return count;
}

static enum job_state align_next(struct job *job) {
    struct bundles *bundles = bundles_of(job);
    const struct transaction *transaction = job->transaction;
    for (; bundles->index < transaction->count; bundles->index++) {
        size_t count =
            transaction->targets[bundles->index].source.buffer ? 0 : next_copies(bundles);
        if (count) {
            bundles->buffers[0] = array_address(&bundles->readings[bundles->index].source);
            bundles->buffers[1] = transaction->updates[bundles->index].next.version->buffer.address;
            return job_run_steps(job, bundles->steps, count, bundles->buffers, align_next);
        }
        bundles->next_member = 0;
        bundles->has_started = false;
    }
    return bundles->then(job);
}

enum job_state bundles_align(struct request *request, job_stage *then) {
    if (!request->bundles)
        return then(&request->job);
    request->bundles->then = then;
    return align_next(&request->job);
}

void bundles_publish(struct request *request) {
    const struct transaction *transaction = request->job.transaction;
    for (size_t i = 0; request->bundles && i < transaction->count; i++) {
        const struct parsing *parsing = request->bundles->readings[i].parsing;
        if (parsing)
            plans_add_header(request->client->server->plans, parsing->header,
                             transaction->updates[i].next.version->serial);
    }
}
