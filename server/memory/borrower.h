/* Borrowers: the other uids whose jobs, snapshots or sandboxes use a span of a shared array. Once
 * its owner has replaced or removed the array, they pay for the span in the owner's place, each in
 * full. */
#pragma once

#include "server/memory/span.h"

struct borrower;

/* Counts one more use by that account. Null if memory ran out. A use that `lasts` until a client
 * ends it, as a snapshot does, is not memory that a request may wait for. */
struct borrower *borrower_hold(struct span *span, struct account *account, bool lasts);
void borrower_drop(struct borrower *borrower);
/* For a new mapping of the same slabs, which the old one's borrowers keep in use. */
bool borrowers_extend(struct span *old, struct span *new);
/* The owner has no more use for the span. */
void borrowers_take_over(struct span *span);
