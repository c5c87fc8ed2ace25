/* Batches: waiting jobs of one plan, run as one. See "Batching" in docs/architecture.md. */
#pragma once

#include "server/engine/executable.h"

enum {
    BATCH_QUEUES = QUEUE_COUNT - QUEUE_BATCH,
    BATCH_SIZE_COUNT = 9,
    MAX_BATCH_JOBS = 64,
    /* A batch's list: its report, its `struct copy_entry`s, and its jobs' numbers. */
    BATCH_LIST_BYTES = 256 << 10,
};

/* A batch is padded to one of these, which bounds the plans and graphs. */
static const uint8_t BATCH_SIZES[BATCH_SIZE_COUNT] = {1, 2, 4, 8, 16, 24, 32, 48, MAX_BATCH_JOBS};

/* A part of one of each job's buffers, which is copied into or out of the batch's arena. */
struct batch_array {
    uint32_t buffer;
    uint64_t start, bytes;
    uint64_t offset, job_stride; /* in the arena */
};

/* A constant of a formula, which each job has among its buffers. */
struct batch_number {
    uint32_t buffer;
    gpuops_dtype dtype;
};

struct batch_graph;

/* A plan's steps for `size` jobs. The first gathers their arrays into one stretch of device memory,
 * the arena, and the last scatters their results. Both read the list. */
struct batch_plan {
    uint32_t size;
    uint32_t job_step_count; /* a job runs any later steps of its plan alone */
    struct step *steps;
    size_t step_count;
    struct executable *executable;
    uint32_t arena_buffer, list_buffer; /* the steps' other buffers are the cohort's */
    uint64_t arena_bytes;               /* without the executable's scratch, which follows */

    struct batch_array *arrays; /* the inputs, and then the outputs */
    uint32_t input_count, output_count;
    struct batch_number *numbers; /* a job has 8 bytes for each */
    uint32_t number_count;
    uint64_t numbers_in_arena, numbers_in_list;

    struct batch_graph *graphs[BATCH_QUEUES];
};

/* The jobs that may share a batch: those of one plan, with the same shared buffers. */
struct batch_cohort {
    uint64_t *buffers;
    struct batch_plan *plans[BATCH_SIZE_COUNT]; /* null until made */
    uint32_t wanted_sizes;                      /* a bit for each that the executor has missed */
    uint32_t runs;                              /* set to 0 after a batch that was far too slow */
};

void batch_plan_free(struct batch_plan *plan);

/* Records the plan's steps as a graph for the launch's queue and addresses, and has a worker finish
 * it. One that was recorded while a fused kernel was missing is replaced once all are loaded. */
void batch_graph_record(struct batch_plan *plan, const struct launch *launch, bool expects_fused);
bool batch_graph_is_final(const struct batch_plan *plan, enum queue queue);
/* False, with nothing launched, unless that graph is ready. */
bool batch_graph_launch(struct batch_plan *plan, const struct launch *launch);

enum launch_outcome {
    LAUNCH_MADE,
    LAUNCH_POSTPONED,
    LAUNCH_FAILED, /* each job meets the cause again when it runs alone */
};

/* Launches all of a step, or of the steps that one kernel runs, and moves *step past that. */
enum launch_outcome batch_launch_step(const struct batch_plan *plan, uint32_t *step,
                                      struct launch launch);
