/* The worker threads and the queues that they serve. */
#pragma once

#include "kernels/cpu/cpu.h"

struct workers;

bool workers_start(struct workers **workers, struct error *error);
/* Waits for the parts that are running, and drops the rest. */
void workers_stop(struct workers *workers);
uint32_t workers_count(const struct workers *workers);
bool workers_submit(struct workers *workers, enum queue queue, part_function *function,
                    uint64_t part_count, const void *arguments, size_t size, struct error *error);
bool workers_queue_is_empty(struct workers *workers, enum queue queue);
uint64_t workers_mark(struct workers *workers, enum queue which);
uint64_t workers_passed(struct workers *workers, enum queue queue);
