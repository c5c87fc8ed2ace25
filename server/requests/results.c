/* Where a Run's results go. */
#include "proto/compact.h"
#include "server/requests/named.h"
#include "server/requests/run.h"

#include <string.h>

static bool bind_result(struct request *request, struct result *result) {
    const Gpuops__Value *wanted = result->wanted;
    switch (wanted->place_case) {
    case GPUOPS__VALUE__PLACE__NOT_SET:
        result->destination = TO_REPLY;
        return true;
    case GPUOPS__VALUE__PLACE_NEW_ARRAY:
        result->destination = TO_NEW_ARRAY;
        return true;
    case GPUOPS__VALUE__PLACE_NAMED:
        result->destination = TO_NAME;
        return true;
    case GPUOPS__VALUE__PLACE_REGION:
    case GPUOPS__VALUE__PLACE_ARRAY:
        if (wanted->place_case == GPUOPS__VALUE__PLACE_REGION && wanted->room) {
            result->destination = TO_ROOM;
            result->room = wanted->room;
            return request_region_part(request, wanted, wanted->room, &result->array);
        }
        result->destination = TO_GIVEN;
        return request_sized_array(request, wanted, &result->array, &result->room);
    default:
        return fail(&request->job.error, GPUOPS_INVALID,
                    "a result goes to an array, a region, a name, a new array or the reply");
    }
}

static bool overlaps(const struct result *result, const struct array *array, uint64_t size) {
    return result->array.buffer && array->buffer &&
           ranges_overlap(array_address(&result->array), result->room, array_address(array), size);
}

static bool takes_text(const Gpuops__Value *wanted) {
    return !wanted->dtype && (wanted->place_case == GPUOPS__VALUE__PLACE__NOT_SET ||
                              (wanted->place_case == GPUOPS__VALUE__PLACE_REGION && wanted->room));
}

bool results_bind(struct request *request, struct run *run) {
    static const Gpuops__Value in_the_reply = GPUOPS__VALUE__INIT;
    const Gpuops__Run *message = request->message->run;
    struct error *error = &request->job.error;
    size_t given = message->n_results;
    if (run->program->explains) {
        if (given > 1 || (given && !takes_text(message->results[0])))
            return fail(error, GPUOPS_INVALID,
                        "an explanation is one result, a new array on the host");
        given = 0;
    }
    if (given && given != run->result_count)
        return fail(error, GPUOPS_INVALID, "the expression has %zu result%s, but %zu asked for",
                    run->result_count, run->result_count == 1 ? "" : "s", message->n_results);
    for (size_t i = 0; i < run->result_count; i++) {
        struct result *result = &run->results[i];
        result->wanted = given ? message->results[i] : &in_the_reply;
        result->array.buffer = NULL;
        result->array.offset = result->room = 0;
        if (!bind_result(request, result))
            return false;
        for (size_t earlier = 0; earlier < i; earlier++)
            if (overlaps(&run->results[earlier], &result->array, result->room))
                return fail(error, GPUOPS_INVALID, "results %zu and %zu go to the same memory",
                            earlier + 1, i + 1);
        if (result->destination == TO_REPLY ||
            (result->array.buffer && result->array.buffer->on_host))
            run->plan_request.results_on_host |= 1U << i;
    }
    return true;
}

INLINE void results_note_overlaps(const struct run *run, const struct array *array, uint64_t size,
                                  struct argument *argument) {
    for (size_t i = 0; i < run->result_count; i++) {
        const struct result *result = &run->results[i];
        if (!overlaps(result, array, size))
            continue;
        argument->overlaps |= 1U << i;
        /* A result with room may yet move elsewhere. */
        if (result->destination == TO_GIVEN &&
            array_address(&result->array) == array_address(array))
            argument->coincides |= 1U << i;
    }
}

bool results_spill(struct run *run) {
    bool any = false;
    uint64_t reply_room = MAX_REPLIED_RESULT_BYTES;
    for (size_t i = 0; i < run->result_count; i++) {
        struct result *result = &run->results[i];
        if (result->destination != TO_REPLY && result->destination != TO_ROOM)
            continue;
        uint64_t bytes = array_type_bytes(&run->planned->plan->results[i]);
        if (result->destination == TO_REPLY && bytes <= reply_room) {
            reply_room -= bytes;
        } else if (result->destination == TO_REPLY || bytes > result->room) {
            result->destination = TO_NEW_ARRAY;
            run->plan_request.results_on_host &= ~(1U << i);
            any = true;
        }
    }
    return any;
}

static __attribute__((cold)) bool refuse_type(size_t index, const struct array_type *type,
                                              const struct array_type *expected,
                                              struct error *error) {
    return fail(error, GPUOPS_INVALID,
                "result %zu is %s of shape %s, but its output is %s of shape %s%s", index + 1,
                dtype_name(type->dtype), shape_text(type->rank, type->shape).text,
                dtype_name(expected->dtype), shape_text(expected->rank, expected->shape).text,
                expected->dtype == type->dtype ? "" : "; astype(x, DTYPE) converts");
}

static INLINE bool check_type(const struct result *result, size_t index,
                              const struct array_type *type, struct error *error) {
    const Gpuops__Value *wanted = result->wanted;
    const struct array_type *expected = &result->array.type;
    struct array_type claimed;
    if (result->destination != TO_GIVEN) {
        if (!wanted->dtype)
            return true;
        if (!array_type_init(&claimed, wanted->dtype, wanted->n_shape, wanted->shape, error))
            return false;
        expected = &claimed;
    }
    return array_type_equal(expected, type) || refuse_type(index, type, expected, error);
}

/* `type` is the plan's, which outlives the reply. */
static bool place(struct request *request, struct result *result, const struct array_type *type,
                  Gpuops__Value *value) {
    const Gpuops__Value *wanted = result->wanted;
    value_init(value);
    value->dtype = (Gpuops__Dtype)type->dtype;
    value->n_shape = type->rank;
    value->shape = (int64_t *)type->shape;
    if (result->destination == TO_REPLY) {
        if (!request_staged_array(request, type, &result->array))
            return false;
        value->place_case = GPUOPS__VALUE__PLACE_DATA;
        value->data = (ProtobufCBinaryData){array_type_bytes(type),
                                            (uint8_t *)(uintptr_t)array_address(&result->array)};
    } else if (result->destination == TO_NAME) {
        value->place_case = GPUOPS__VALUE__PLACE_NAMED;
        value->named = wanted->named;
        return request_device_array(request, type, &result->array);
    } else if (result->destination == TO_NEW_ARRAY) {
        value->place_case = GPUOPS__VALUE__PLACE_ARRAY;
        return request_device_array(request, type, &result->array);
    } else if (wanted->place_case == GPUOPS__VALUE__PLACE_ARRAY) {
        value->place_case = GPUOPS__VALUE__PLACE_ARRAY;
        value->array = wanted->array;
    } else {
        value->place_case = GPUOPS__VALUE__PLACE_REGION;
        value->region = wanted->region;
        value->offset = wanted->offset;
    }
    return true;
}

bool results_place(struct request *request, struct run *run) {
    const struct array_type *types = run->planned->plan->results;
    Gpuops__Reply *reply = &request->reply;
    reply->values =
        arena_alloc(&request->arena, run->result_count * (sizeof(void *) + sizeof(Gpuops__Value)));
    if (!reply->values)
        return fail_no_memory(&request->job.error);
    Gpuops__Value *values = (Gpuops__Value *)(reply->values + run->result_count);
    for (size_t i = 0; i < run->result_count; i++) {
        struct result *result = &run->results[i];
        if (!check_type(result, i, &types[i], &request->job.error) ||
            !place(request, result, &types[i], &values[i]))
            return false;
        reply->values[reply->n_values++] = &values[i];
        run->buffers[run->variable_count + i] = array_address(&result->array);
    }
    return true;
}

void results_reply_with_text(struct request *request, struct run *run, char *text, size_t size) {
    Gpuops__Value *value =
        request_reply_value(request, &(struct array_type){GPUOPS_U8, 1, {(int64_t)size}});
    run->results[0].destination = TO_REPLY;
    if (value) {
        value->place_case = GPUOPS__VALUE__PLACE_DATA;
        value->data = (ProtobufCBinaryData){size, (uint8_t *)text};
    }
}

static OUT_OF_LINE bool give_new_array(struct request *request, const struct run *run,
                                       size_t index) {
    return handle_add_array(request->client, &run->results[index].array,
                            &request->reply.values[index]->array, &request->job.error);
}

OUT_OF_LINE void results_take_back(struct request *request, const struct run *run) {
    for (size_t i = 0; i < request->reply.n_values; i++)
        if (run->results[i].destination == TO_NEW_ARRAY)
            handle_release(request->client, request->reply.values[i]->array);
}

size_t results_named_count(const Gpuops__Run *message) {
    size_t count = 0;
    for (size_t i = 0; i < message->n_results; i++)
        count += message->results[i]->place_case == GPUOPS__VALUE__PLACE_NAMED;
    return count;
}

OUT_OF_LINE enum job_state results_lock_names(struct request *request, job_stage *then) {
    const Gpuops__Run *message = request->message->run;
    struct job *job = &request->job;
    if (!named_begin(request, results_named_count(message), message->n_args))
        return request_restart_or_fail(request);
    for (size_t i = 0; i < message->n_results; i++)
        if (message->results[i]->place_case == GPUOPS__VALUE__PLACE_NAMED &&
            !transaction_add_write(job->transaction, message->results[i]->named, false))
            return JOB_DONE;
    named_add_reads(request, message->args, message->n_args);
    return transaction_lock(job->transaction, then);
}

static enum job_state commit_results(struct job *job) {
    transaction_commit(job->transaction);
    return JOB_DONE;
}

/* The job has run, so it cannot start over: it goes on from the first name that has no memory. */
static enum job_state store_results(struct job *job) {
    struct transaction *transaction = job->transaction;
    for (size_t i = 0; i < transaction->count; i++) {
        const struct update *update = &transaction->updates[i];
        if (update->next.version == update->entry->contents.version &&
            !transaction_put(transaction, i, true))
            return job_await_memory(job, store_results);
    }
    return transaction_run(transaction, commit_results);
}

static OUT_OF_LINE enum job_state store_named_results(struct request *request,
                                                      const struct run *run) {
    struct transaction *transaction = request->job.transaction;
    if (!transaction_find(transaction, true))
        return JOB_DONE;
    for (size_t i = 0, target = 0; i < run->result_count; i++)
        if (run->results[i].destination == TO_NAME)
            transaction->targets[target++].source = run->results[i].array;
    return store_results(&request->job);
}

enum job_state results_deliver(struct request *request, struct run *run) {
    for (size_t i = 0; i < run->result_count; i++)
        if (run->results[i].destination == TO_NEW_ARRAY && !give_new_array(request, run, i))
            return JOB_DONE;
    return request->job.transaction ? store_named_results(request, run) : JOB_DONE;
}
