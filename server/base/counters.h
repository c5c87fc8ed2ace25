/* What the daemon counts, each declared once. The `metrics` topic shows them all. */
#pragma once

#include <stdint.h>

#define COUNTERS(X)                                                                           \
    X(requests, "Requests answered")                                                          \
    X(request_errors, "Requests answered with an error")                                      \
    X(lane_requests, "Requests that came through a lane")                                     \
    X(connections, "Connections accepted")                                                    \
    X(connections_refused, "Connections refused for a limit")                                 \
    X(slices, "Slices launched")                                                              \
    X(express_jobs, "Small jobs served by a merged launch or the resident interpreter")       \
    X(slabs_created, "Slabs taken from the driver")                                           \
    X(slabs_destroyed, "Slabs given back to the driver")                                      \
    X(host_registrations, "Pieces of host memory registered with the driver")                 \
    X(drains, "Times that the device was drained for a call that stops the world")            \
    X(plan_cache_hits, "Runs that found their plan")                                          \
    X(plan_cache_misses, "Runs that had to be planned")                                       \
    X(compiles, "Runs of a compiler")                                                         \
    X(compile_cache_hits, "Compiles answered from the cache")                                 \
    X(fused_kernels_loaded, "Fused kernels loaded")                                           \
    X(kernel_launches, "Launches of users' kernels")                                          \
    X(sandboxes_started, "Sandboxes started")                                                 \
    X(sandbox_faults, "Sandboxes ended by a fault or a crash")                                \
    X(sandbox_deadlines, "Sandboxes ended by a deadline or a cancellation")                   \
    X(thorough_searches, "Searches that started again apart, as few rows could be ruled out") \
    X(disk_commits, "Commits to the state folder, each with one fsync")                       \
    X(disk_bytes_written, "Bytes added to data files")                                        \
    X(disk_failures, "Saves and commits that failed")                                         \
    X(batches_repeated, "Batches whose jobs ran again, each alone, after an error")           \
    X(graphs_recorded, "Graphs recorded for batches")                                         \
    X(graph_launches, "Batches launched as one graph")                                        \
    X(parks, "Times that the daemon gave up the device for being idle")                       \
    X(search_queries, "Search queries answered")

/* Each with the upper bound of its first bucket, and what one count is worth in the name's unit. */
#define HISTOGRAMS(X)                                                             \
    X(request_seconds, 1024, 1e-9, "Time from reading a request to answering it") \
    X(express_batch_jobs, 1, 1, "Small jobs started together")                    \
    X(batch_jobs, 1, 1, "Jobs of one plan that ran as one batch")                 \
    X(scan_batch_queries, 1, 1, "Search queries that shared a slice of a pass")

enum {
    HISTOGRAM_BUCKETS = 25
};

/* Each bucket's bound is twice the last one's, and the last has none. */
struct histogram {
    uint64_t first_bound, sum, buckets[HISTOGRAM_BUCKETS];
};

extern struct counters {
#define DECLARE_COUNTER(name, help) uint64_t name;
#define DECLARE_HISTOGRAM(name, first_bound, scale, help) struct histogram name;
    COUNTERS(DECLARE_COUNTER)
    HISTOGRAMS(DECLARE_HISTOGRAM)
#undef DECLARE_COUNTER
#undef DECLARE_HISTOGRAM
} counters;

/* `first_bound` is a power of two. */
static inline void histogram_add(struct histogram *histogram, uint64_t amount) {
    uint64_t excess = (amount - (amount > 0)) >> __builtin_ctzll(histogram->first_bound);
    int bucket = excess ? 64 - __builtin_clzll(excess) : 0;
    histogram->buckets[bucket < HISTOGRAM_BUCKETS ? bucket : HISTOGRAM_BUCKETS - 1]++;
    histogram->sum += amount;
}
