/* A wait queue: jobs that sleep until whoever changes what they wait for wakes them. They join it
 * with job_wait. A zeroed one is empty, and one that has been woken may be freed. */
#pragma once

#include "proto/list.h"

struct wait_queue {
    struct link *ready; /* where its jobs go when woken; null if none has joined since then */
    struct link waiting;
};

static inline void wait_queue_add(struct wait_queue *queue, struct link *link, struct link *ready) {
    if (!queue->ready)
        list_init(&queue->waiting);
    queue->ready = ready;
    list_append(&queue->waiting, link);
}

static inline bool wait_queue_is_empty(const struct wait_queue *queue) {
    return !queue->ready || list_is_empty(&queue->waiting);
}

/* All of its jobs go on in the next turn, in the order in which they joined. None runs inside this
 * call, so it is safe anywhere. */
static inline void wait_queue_wake(struct wait_queue *queue) {
    while (!wait_queue_is_empty(queue)) {
        struct link *first = queue->waiting.next;
        list_remove(first);
        list_append(queue->ready, first);
    }
    queue->ready = NULL;
}
