/* Borrow and OpenShared: give a client the descriptors of an array's memory, through a socket of
 * its own. The memory stays charged until the client closes that socket. */
#include "server/base/closer.h"
#include "server/plan/plans.h"
#include "server/requests/bundles.h"
#include "server/requests/named.h"

#include <errno.h>
#include <linux/sockios.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

struct client_loan {
    struct link link;
    struct span *span;
    int socket;
    uint64_t descriptors; /* as charged */
    struct event *event;
    struct server *server;
    struct name_key key;
    uint64_t slab_id; /* the first of a plain named array, or else 0 */
};

/* Null unless the loan is of memory that a name still has. */
static struct entry *lent_entry(const struct client_loan *loan) {
    struct entry *entry = loan->slab_id ? catalog_look_up(loan->server->catalog, &loan->key) : NULL;
    return entry && entry->contents.version && entry->contents.version->ids[0] == loan->slab_id
               ? entry
               : NULL;
}

/* The daemon cannot see a borrower's writes, so it has the whole array saved again. */
static void note_writes(const struct client_loan *loan) {
    struct entry *entry = lent_entry(loan);
    if (entry)
        catalog_touch(loan->server->catalog, entry, true);
}

static void note_start(const struct client_loan *loan) {
    struct entry *entry = lent_entry(loan);
    if (!entry || entry->contents.version->is_lent)
        return;
    entry->contents.version->is_lent = true;
    catalog_touch(loan->server->catalog, entry, false);
}

static void note_end(const struct client_loan *loan) {
    struct entry *entry = lent_entry(loan);
    if (!entry)
        return;
    bool has_other = false;
    LIST_FOR_EACH (struct client_loan, other, &loan->server->loans, link)
        has_other |= other != loan && other->slab_id == loan->slab_id;
    entry->contents.version->is_lent = has_other;
    catalog_touch(loan->server->catalog, entry, true);
}

void loans_note_writes(struct server *server, const struct account *owner) {
    LIST_FOR_EACH (struct client_loan, loan, &server->loans, link)
        if (!owner || loan->span->owner == owner)
            note_writes(loan);
}

bool loans_hold_device_memory(const struct server *server) {
    LIST_FOR_EACH (struct client_loan, loan, &server->loans, link)
        if (!loan->span->is_file)
            return true;
    return false;
}

static void end_loan(struct client_loan *loan) {
    list_remove(&loan->link);
    if (loan->event)
        event_free(loan->event);
    close_later(&loan->socket);
    account_refund(loan->span->owner, RESOURCE_DESCRIPTORS, loan->descriptors);
    wait_queue_wake(&loan->span->owner->allocator->memory_returned);
    span_drop(loan->span);
    free(loan);
}

void loans_close(struct server *server) {
    LIST_FOR_EACH (struct client_loan, loan, &server->loans, link)
        end_loan(loan);
}

/* Descriptors that nobody has received count against the daemon's own limit, so a client that
 * shuts its socket down without reading goes on paying for them. */
static void on_hang_up(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct client_loan *loan = context;
    int unread;
    if (ioctl(loan->socket, SIOCOUTQ, &unread) || !unread) {
        note_end(loan);
        end_loan(loan);
        return;
    }
    event_assign(loan->event, event_get_base(loan->event), -1, 0, on_hang_up, loan);
    event_add(loan->event, &(struct timeval){.tv_sec = 1});
}

static bool check_socket(int socket, struct error *error) {
    int type = 0, domain = 0;
    getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    return (type == SOCK_SEQPACKET && domain == AF_UNIX) ||
           fail(error, GPUOPS_INVALID, "the request needs one end of a SOCK_SEQPACKET socket pair");
}

static bool send_slabs(int socket, struct span *span, struct error *error) {
    int slabs[MAX_ARRAY_SLABS];
    for (size_t i = 0; i < span->slab_count; i++)
        if (!span_export(span, i, &slabs[i], error))
            return false;
    size_t size = span->slab_count * sizeof(int);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof slabs)] = {0};
    struct cmsghdr *rights = (struct cmsghdr *)control;
    *rights = (struct cmsghdr){CMSG_LEN(size), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), slabs, size);
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = size ? CMSG_SPACE(size) : 0};
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == 1 ||
           fail(error, GPUOPS_LIMIT, "cannot send the array's descriptors: %s", strerror(errno));
}

static bool describe_loan(struct request *request, const struct array *array) {
    const struct server *server = request->client->server;
    const struct span *span = array->buffer->span;
    Gpuops__Reply *reply = &request->reply;
    Gpuops__Value *value = request_reply_value(request, &array->type);
    if (!value || !(reply->slab_sizes = request_alloc(request, MAX_ARRAY_SLABS, sizeof(uint64_t))))
        return false;
    value->offset = array_address(array) - span->address;
    for (; reply->n_slab_sizes < span->slab_count; reply->n_slab_sizes++)
        reply->slab_sizes[reply->n_slab_sizes] = span->slabs[reply->n_slab_sizes].size;
    /* Making a span takes more than a nanosecond, so no later daemon repeats this number. */
    reply->handle = server->started_ns + span->id;
    if (server->backend->device.arch[0] && !span->is_file)
        reply->text = server->backend->device.uuid;
    return true;
}

/* `entry` is that of a plain named array, or null. */
static bool lend(struct request *request, const struct array *array, const struct entry *entry) {
    struct server *server = request->client->server;
    struct error *error = &request->job.error;
    struct span *span = array->buffer->span;
    uint64_t descriptors = 1 + span->slab_count;
    if (!describe_loan(request, array) ||
        !account_charge(span->owner, RESOURCE_DESCRIPTORS, descriptors, error))
        return false;
    struct client_loan *loan = malloc(sizeof *loan);
    if (!loan) {
        account_refund(span->owner, RESOURCE_DESCRIPTORS, descriptors);
        return fail_no_memory(error);
    }
    *loan = (struct client_loan){
        .span = span_hold(span), .socket = request->descriptor, .descriptors = descriptors};
    if (entry) {
        loan->server = server;
        loan->key = entry->key;
        loan->slab_id = entry->contents.version->ids[0];
    }
    request->descriptor = -1;
    list_append(&server->loans, &loan->link);
    span->exposed = span->was_lent = true;
    loan->event = event_new(server->events, loan->socket, EV_READ, on_hang_up, loan);
    if (loan->event && !event_add(loan->event, NULL) ? send_slabs(loan->socket, span, error)
                                                     : fail_no_memory(error)) {
        note_start(loan);
        return true;
    }
    end_loan(loan);
    return false;
}

static enum job_state lend_member(struct request *request, struct array *array, uint64_t serial) {
    struct bundle_header *header = plans_find_header(request->client->server->plans, serial);
    if (!header)
        return bundle_find_header(request, array, serial);
    const struct member *member =
        bundle_find(&header->bundle, request->message->borrow->key, &request->job.error);
    if (member)
        lend(request, &(struct array){array->buffer, member->offset, member->type}, NULL);
    cached_drop(header);
    return JOB_DONE;
}

enum job_state handle_borrow(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__Borrow *borrow = request->message->borrow;
    const Gpuops__Value *source = borrow->source;
    const struct contents *contents = NULL;
    struct array *array = request_alloc(request, 1, sizeof *array);
    if (!array || !check_socket(request->descriptor, &job->error))
        return JOB_DONE;
    bool is_named = source && source->place_case == GPUOPS__VALUE__PLACE_NAMED;
    if (!is_named && (!source || source->place_case != GPUOPS__VALUE__PLACE_ARRAY))
        return job_fail(job, GPUOPS_INVALID, "only a device array or a name can be borrowed");
    if (is_named ? !request_named(request, source, array, &contents)
                 : !request_array(request, source, array))
        return request_restart_or_fail(request);
    if (array->buffer->span->owner != request->client->account)
        return job_fail(job, GPUOPS_DENIED,
                        "only its owner can borrow an array, since a borrower can write to it");
    if (contents && name_kind_is_bundle(contents->kind))
        return lend_member(request, array, contents->version->serial);
    if (borrow->key[0])
        return job_fail(job, GPUOPS_INVALID, "only a bundle has keys, such as '%.200s'",
                        borrow->key);
    lend(request, array, contents ? CONTAINER_OF(contents, struct entry, contents) : NULL);
    return JOB_DONE;
}

/* Named shared arrays */

static enum job_state give_shared(struct job *job) {
    const struct contents *contents = &job->transaction->updates[0].entry->contents;
    lend(request_of(job),
         &(struct array){.buffer = &contents->version->buffer, .type = contents->type}, NULL);
    return JOB_DONE;
}

static enum job_state commit_shared(struct job *job) {
    transaction_commit(job->transaction);
    /* Opening it again does no harm, so a failure from here on has a known outcome. */
    job->committed = false;
    return give_shared(job);
}

static enum job_state open_shared(struct job *job) {
    const Gpuops__OpenShared *wanted = request_of(job)->message->open_shared;
    struct transaction *transaction = job->transaction;
    struct contents *next = &transaction->updates[0].next;
    struct array_type type = {0};
    if ((wanted->dtype &&
         !array_type_init(&type, wanted->dtype, wanted->n_shape, wanted->shape, &job->error)) ||
        !transaction_find(transaction, wanted->dtype))
        return JOB_DONE;
    if (!next->version) {
        next->type = type;
        next->kind = GPUOPS_NAME_SHARED;
        next->temporary = true;
        return version_new_shared(transaction->catalog, job->queue->account,
                                  array_type_bytes(&type), &next->version, &job->error)
                   ? transaction_run(transaction, commit_shared)
                   : JOB_DONE;
    }
    if (next->kind != GPUOPS_NAME_SHARED)
        return job_fail(job, GPUOPS_EXISTS, "@%s exists, and is no shared array", wanted->named);
    if (wanted->dtype && !array_type_equal(&type, &next->type))
        return job_fail(job, GPUOPS_EXISTS, "@%s exists as %s of shape %s", wanted->named,
                        dtype_name(next->type.dtype),
                        shape_text(next->type.rank, next->type.shape).text);
    return give_shared(job);
}

enum job_state handle_open_shared(struct job *job) {
    struct request *request = request_of(job);
    return check_socket(request->descriptor, &job->error) && named_begin(request, 1, 0) &&
                   transaction_add_write(job->transaction, request->message->open_shared->named,
                                         false)
               ? transaction_lock(job->transaction, open_shared)
               : request_restart_or_fail(request);
}
