/* Who pays for the old versions of shared arrays. */
#include "server/memory/borrower.h"

struct borrower {
    struct borrower *next;
    struct span *span;
    struct account *account;
    uint32_t references;
    bool lasts;
    struct borrower *extension; /* held: of the same slabs at another address */
};

/* Only between accounts: the device's total counts the span once. `sign` is 1 or -1. */
static void tally(struct account *account, const struct span *span, int sign) {
    account->used[RESOURCE_DEVICE] += sign * span->size;
    account->used[RESOURCE_DESCRIPTORS] += sign * span_descriptors(span);
}

static void bill(struct borrower *borrower) {
    tally(borrower->account, borrower->span, 1);
    borrower->account->borrowed++;
    borrower->account->borrowed_for_jobs += !borrower->lasts;
}

struct borrower *borrower_hold(struct span *span, struct account *account, bool lasts) {
    struct borrower *borrower = span->borrowers;
    while (borrower && (borrower->account != account || borrower->lasts != lasts))
        borrower = borrower->next;
    if (!borrower) {
        if (!(borrower = malloc(sizeof *borrower)))
            return NULL;
        *borrower = (struct borrower){
            .next = span->borrowers, .span = span, .account = account, .lasts = lasts};
        span->borrowers = borrower;
        span->loans++;
        if (span->borrowers_pay)
            bill(borrower);
    }
    borrower->references++;
    return borrower;
}

void borrower_drop(struct borrower *borrower) {
    while (borrower && !--borrower->references) {
        struct span *span = borrower->span;
        struct borrower **place = &span->borrowers, *extension = borrower->extension;
        while (*place != borrower)
            place = &(*place)->next;
        *place = borrower->next;
        if (span->borrowers_pay) {
            tally(borrower->account, span, -1);
            borrower->account->borrowed--;
            borrower->account->borrowed_for_jobs -= !borrower->lasts;
            wait_queue_wake(&borrower->account->allocator->memory_returned);
        }
        if (span->borrowers_pay && !span->borrowers) {
            span->borrowers_pay = false;
            tally(span->owner, span, 1);
        }
        free(borrower);
        span_return(span);
        borrower = extension;
    }
}

bool borrowers_extend(struct span *old, struct span *new) {
    for (struct borrower *borrower = old->borrowers; borrower; borrower = borrower->next) {
        borrower_drop(borrower->extension);
        if (!(borrower->extension = borrower_hold(new, borrower->account, borrower->lasts)))
            return false;
    }
    return true;
}

void borrowers_take_over(struct span *span) {
    if (!span->borrowers || span->borrowers_pay)
        return;
    span->borrowers_pay = true;
    tally(span->owner, span, -1);
    for (struct borrower *borrower = span->borrowers; borrower; borrower = borrower->next)
        bill(borrower);
}
