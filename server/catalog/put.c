/* Put: a new version, in memory that no reader sees before the commit. */
#include "server/catalog/transaction.h"
#include "server/memory/pool.h"

/* A slab goes to one name at most, and to none while a borrower could change the name unseen. */
static bool may_adopt(const struct transaction *transaction, size_t index) {
    const struct array *source = &transaction->targets[index].source;
    for (size_t i = 0; i < index; i++)
        if (transaction->targets[i].source.buffer == source->buffer)
            return false;
    const struct span *span = source->buffer->span;
    return pool_is_whole(source->buffer) && !source->offset &&
           !(span->was_lent && span->references > 1);
}

void transaction_fill(struct transaction *transaction, const struct array *source,
                      const struct version *version, uint64_t bytes) {
    if (source)
        transaction_copy(transaction, source, version, 0, bytes);
    /* Other users' kernels map whole slabs, and the rest of this one holds earlier arrays. */
    if (version->buffer.span->is_recycled)
        transaction_copy(transaction, NULL, version, bytes, version->buffer.size - bytes);
}

bool transaction_put(struct transaction *transaction, size_t index, bool given_up) {
    struct target *target = &transaction->targets[index];
    const struct array *source = &target->source;
    struct contents *next = &transaction->updates[index].next;
    struct error *error = &transaction->job->error;
    struct account *owner = transaction->job->queue->account;
    uint64_t bytes = array_type_bytes(&source->type);
    bool exists = next->version;
    target->adopted = given_up && may_adopt(transaction, index);
    job_begin_allocating(transaction->job);
    bool made = target->adopted
                    ? version_adopt(transaction->catalog, span_hold(source->buffer->span),
                                    &next->version, error)
                    : version_new(transaction->catalog, owner, bytes, &next->version, error);
    job_end_allocating(transaction->job);
    if (!made)
        return false;
    next->version->buffer.span->is_recycled |= target->adopted;
    transaction_fill(transaction, source->buffer && !target->adopted ? source : NULL, next->version,
                     bytes);
    next->type = source->type;
    next->kind = target->kind;
    next->temporary |= target->temporary;
    transaction->updates[index].rows = NULL;
    next->redo = NULL;
    next->revision = 0;
    next->generation = exists ? next->generation + 1 : 0;
    return true;
}
