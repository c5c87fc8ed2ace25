/* The calls that get descriptors from the daemon: loans, and named shared arrays. */
#include "client/lib/call.h"
#include "client/lib/descriptors.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

struct loan {
    gpuops_loan public;
    int socket; /* the daemon watches the other end */
    int slabs[MAX_ARRAY_SLABS];
    uint64_t slab_sizes[MAX_ARRAY_SLABS];
    struct array_type type;
    char device[48];
};

static void close_slabs(struct loan *loan) {
    while (loan->public.slab_count)
        descriptor_close(&loan->slabs[--loan->public.slab_count]);
}

void gpuops_loan_end(gpuops_loan *public) {
    if (!public)
        return;
    struct loan *loan = CONTAINER_OF(public, struct loan, public);
    close_slabs(loan);
    descriptor_close(&loan->socket);
    free(loan);
}

/* A request that was sent again after a crash has several messages, and the last one counts. */
static void receive_slabs(struct loan *loan, int socket) {
    for (;;) {
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof loan->slabs)];
        struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                                 .msg_iovlen = 1,
                                 .msg_control = control,
                                 .msg_controllen = sizeof control};
        descriptors_begin();
        ssize_t size = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
        descriptors_end();
        if (size <= 0)
            return;
        close_slabs(loan);
        const struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        if (rights) {
            loan->public.slab_count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
            memcpy(loan->slabs, CMSG_DATA(rights), loan->public.slab_count * sizeof(int));
        }
    }
}

static bool take_loan(gpuops_job *job, struct loan *loan, struct error *error) {
    const Gpuops__Reply *reply = job->reply;
    receive_slabs(loan, job->request.sockets[0]);
    if (reply->n_values != 1)
        return fail(error, GPUOPS_PROTOCOL, "gpuopsd did not describe the array");
    if (loan->public.slab_count != reply->n_slab_sizes)
        return fail(error, GPUOPS_LIMIT, "this process has too few descriptors left for the array");
    for (size_t i = 0; i < reply->n_slab_sizes; i++)
        loan->slab_sizes[i] = reply->slab_sizes[i];
    const Gpuops__Value *value = reply->values[0];
    loan->public.id = reply->handle;
    loan->public.offset = value->offset;
    snprintf(loan->device, sizeof loan->device, "%s", reply->text);
    return array_type_init(&loan->type, value->dtype, value->n_shape, value->shape, error);
}

static void deliver_loan(gpuops_job *job) {
    if (job->status != GPUOPS_OK)
        return;
    struct error error;
    struct loan *loan = calloc(1, sizeof *loan);
    if (!loan) {
        job->status = GPUOPS_NO_MEMORY;
        return;
    }
    if (!take_loan(job, loan, &error)) {
        close_slabs(loan);
        free(loan);
        job->status = error.status;
        job->message = strdup(error.message);
        return;
    }
    loan->socket = job->request.sockets[0];
    job->request.sockets[0] = -1;
    loan->public.device = loan->device;
    loan->public.slabs = loan->slabs;
    loan->public.slab_sizes = loan->slab_sizes;
    loan->public.view = (gpuops_view){NULL, loan->type.shape, loan->type.rank, loan->type.dtype};
    *(gpuops_loan **)job->outputs[0] = &loan->public;
}

static bool run_with_sockets(gpuops_job *job, void (*deliver)(gpuops_job *job), void *output) {
    if (!job)
        return false;
    job->deliver = deliver;
    job->outputs[0] = output;
    descriptors_begin();
    job->request.has_sockets =
        !socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, job->request.sockets);
    descriptors_end();
    if (job->request.has_sockets)
        return call_run(job);
    error_format(&job->connection->error, GPUOPS_LIMIT, "cannot make a socket pair: %s",
                 strerror(errno));
    job_destroy(job);
    return false;
}

static bool borrow(gpuops_connection *connection, const gpuops_value *value, const char *key,
                   gpuops_loan **loan) {
    gpuops_array *array = value->kind == GPUOPS_ARRAY ? value->as.array : NULL;
    Gpuops__Value source = GPUOPS__VALUE__INIT;
    if (array && array->connection != connection)
        return fail(&connection->error, GPUOPS_INVALID, "the array belongs to another connection");
    if (value->kind == GPUOPS_NAMED || (array && array->place == PLACE_NAMED)) {
        source.place_case = GPUOPS__VALUE__PLACE_NAMED;
        source.named = array ? array->tail : (char *)value->as.named;
    } else if (array && array->place == GPUOPS_DEVICE && !array->is_snapshot) {
        source.place_case = GPUOPS__VALUE__PLACE_ARRAY;
        source.array = array->handle;
    } else {
        return fail(&connection->error, GPUOPS_INVALID,
                    "only a device array or a name can be borrowed");
    }
    Gpuops__Borrow message = GPUOPS__BORROW__INIT;
    message.source = &source;
    if (key)
        message.key = (char *)key;
    return run_with_sockets(call_request(connection, REQUEST(BORROW, borrow, &message), array),
                            deliver_loan, (void *)loan);
}

gpuops_status gpuops_borrow(gpuops_connection *connection, const gpuops_value *array,
                            const char *key, gpuops_loan **loan) {
    call_begin(connection);
    return call_end(connection, borrow(connection, array, key, loan));
}

/* The array becomes a region when a job first uses it. */
static bool accept_shared(gpuops_job *job, struct error *error) {
    CLEANUP(close_slabs) struct loan loan = {.slabs = {-1}};
    return take_loan(job, &loan, error) &&
           (job->array = array_map_shared(job->connection, &loan.type, loan.slabs, error));
}

gpuops_status gpuops_shared_open(gpuops_connection *connection, const char *name,
                                 gpuops_dtype dtype, uint32_t rank, const int64_t *shape,
                                 gpuops_array **array) {
    call_begin(connection);
    struct array_type type = {0};
    if (dtype && !array_type_init(&type, dtype, rank, shape, &connection->error))
        return call_end(connection, false);
    Gpuops__OpenShared message = GPUOPS__OPEN_SHARED__INIT;
    message.named = (char *)name;
    message.dtype = (Gpuops__Dtype)type.dtype;
    message.n_shape = type.rank;
    message.shape = type.shape;
    gpuops_job *job = call_request(connection, REQUEST(OPEN_SHARED, open_shared, &message), NULL);
    if (job) {
        job->request.creates = dtype != 0;
        job->accept = accept_shared;
    }
    return call_end(connection, run_with_sockets(job, call_deliver_array, (void *)array));
}
