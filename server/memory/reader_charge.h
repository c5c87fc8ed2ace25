/* A reader's charge: another uid's jobs, snapshots or sandboxes use a span of a named array. Once
 * its owner has replaced or removed the array, each such uid pays for the span in full, in
 * the owner's place. */
#pragma once

#include "server/memory/span.h"

struct reader_charge;

/* Counts one more use by that account. Null if memory ran out. A use that `lasts` until a client
 * ends it, as a snapshot does, is not memory that a request may wait for. */
struct reader_charge *reader_charge_hold(struct span *span, struct account *account, bool lasts);
void reader_charge_drop(struct reader_charge *charge);
/* For a new mapping of the same slabs, which the old one's readers keep in use. */
bool reader_charges_extend(struct span *old, struct span *new);
/* The owner has no more use for the span. */
void reader_charges_begin(struct span *span);
