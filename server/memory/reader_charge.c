/* Who pays for the old versions of named arrays that others read. */
#include "server/memory/reader_charge.h"

struct reader_charge {
    struct reader_charge *next;
    struct span *span;
    struct account *account;
    uint32_t references;
    bool lasts;
    struct reader_charge *extension; /* held: of the same slabs at another address */
};

/* Only between accounts: the device's total counts the span once. `sign` is 1 or -1. */
static void tally(struct account *account, const struct span *span, int sign) {
    account->used[RESOURCE_DEVICE] += sign * span->size;
    account->used[RESOURCE_DESCRIPTORS] += sign * span_descriptors(span);
}

static void bill(struct reader_charge *charge) {
    tally(charge->account, charge->span, 1);
    charge->account->old_versions++;
    charge->account->old_versions_of_jobs += !charge->lasts;
}

struct reader_charge *reader_charge_hold(struct span *span, struct account *account, bool lasts) {
    struct reader_charge *charge = span->reader_charges;
    while (charge && (charge->account != account || charge->lasts != lasts))
        charge = charge->next;
    if (!charge) {
        if (!(charge = malloc(sizeof *charge)))
            return NULL;
        *charge = (struct reader_charge){
            .next = span->reader_charges, .span = span, .account = account, .lasts = lasts};
        span->reader_charges = charge;
        span->loans++;
        if (span->readers_pay)
            bill(charge);
    }
    charge->references++;
    return charge;
}

void reader_charge_drop(struct reader_charge *charge) {
    while (charge && !--charge->references) {
        struct span *span = charge->span;
        struct reader_charge **place = &span->reader_charges, *extension = charge->extension;
        while (*place != charge)
            place = &(*place)->next;
        *place = charge->next;
        if (span->readers_pay) {
            tally(charge->account, span, -1);
            charge->account->old_versions--;
            charge->account->old_versions_of_jobs -= !charge->lasts;
            wait_queue_wake(&charge->account->allocator->memory_returned);
        }
        if (span->readers_pay && !span->reader_charges) {
            span->readers_pay = false;
            tally(span->owner, span, 1);
        }
        free(charge);
        span_return(span);
        charge = extension;
    }
}

bool reader_charges_extend(struct span *old, struct span *new) {
    for (struct reader_charge *charge = old->reader_charges; charge; charge = charge->next) {
        reader_charge_drop(charge->extension);
        if (!(charge->extension = reader_charge_hold(new, charge->account, charge->lasts)))
            return false;
    }
    return true;
}

void reader_charges_begin(struct span *span) {
    if (!span->reader_charges || span->readers_pay)
        return;
    span->readers_pay = true;
    tally(span->owner, span, -1);
    for (struct reader_charge *charge = span->reader_charges; charge; charge = charge->next)
        bill(charge);
}
