/* Staging: pinned host memory of the daemon's own, for data that travels inside messages.
 *
 * A job that finds no room lets go of all that it has here before it waits, so those that hold
 * staging always end. */
#pragma once

#include "server/memory/allocator.h"
#include "server/memory/array.h"

bool staging_open(struct allocator *allocator, struct error *error);
void staging_close(struct allocator *allocator);

/* Sets *buffer to null, and succeeds, if there is no room now. The memory holds other uids' old
 * bytes: whatever is sent from it must have been written first. */
bool staging_alloc(struct account *owner, uint64_t size, struct buffer **buffer,
                   struct error *error);
/* Likewise for a step's report, from a part where data takes no room, and under no uid's limit. */
bool staging_alloc_report(struct account *owner, struct buffer **buffer, struct error *error);

/* The queue in which to wait for room. */
struct wait_queue *staging_queue(struct allocator *allocator);
/* After staging_alloc found no room. If other uids had taken it, the first such waiter gets what
 * they give back, and their large requests wait until it calls staging_leave_line. */
void staging_join_line(struct account *owner, const void *waiter);
void staging_leave_line(struct allocator *allocator, const void *waiter);
