/* The parts of the backend's table that backend.c does not define itself. */
#pragma once

#include "kernels/cuda/runtime/device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* card.c */
/* Makes the GPU's context current, and fills in all that describes the GPU. */
bool card_open(struct cuda_backend *cuda, const char *wanted, struct error *error);
/* Corrects host_bytes_per_ns. It needs the queues, and waits for the device. */
void card_measure_bus(struct cuda_backend *cuda);

/* memory.c */
bool memory_check_grain(struct backend *backend, struct error *error);
uint64_t memory_free_bytes(struct backend *backend);
bool memory_reserve(struct backend *backend, uint64_t size, uint64_t *address, struct error *error);
void memory_unreserve(struct backend *backend, uint64_t address, uint64_t size);
bool memory_slab_create(struct backend *backend, uint64_t size, uint64_t *slab,
                        struct error *error);
bool memory_slab_export(struct backend *backend, uint64_t slab, int *fd, struct error *error);
bool memory_slab_import(struct backend *backend, int fd, uint64_t *slab, struct error *error);
void memory_slab_destroy(struct backend *backend, uint64_t slab);
bool memory_map(struct backend *backend, uint64_t address, uint64_t size, uint64_t slab,
                bool writable, struct error *error);
void memory_unmap(struct backend *backend, uint64_t address, uint64_t size);
bool memory_clear(struct backend *backend, uint64_t slab, uint64_t address, uint64_t size,
                  struct error *error);
void memory_enter_thread(struct backend *backend);
bool memory_host_register(struct backend *backend, void *memory, size_t size, struct error *error);
void memory_host_unregister(struct backend *backend, void *memory);

/* queues.c */
enum urgency {
    URGENCY_EXPRESS,
    URGENCY_QUICK,
    URGENCY_BATCH,
    URGENCY_LOW,
};
bool stream_create(enum urgency urgency, cudaStream_t *stream, struct error *error);
bool queues_open(struct cuda_backend *cuda, struct error *error);
bool queues_try_marks(struct cuda_backend *cuda, struct error *error);
void queues_close(struct cuda_backend *cuda);
uint64_t queues_mark(struct backend *backend, enum queue queue);
uint64_t queues_passed(struct backend *backend, enum queue queue);
bool queues_check(struct backend *backend, struct error *error);

/* graphs.c */
bool graph_begin(struct backend *backend, enum queue queue);
struct launch_graph *graph_end(struct backend *backend, enum queue queue);
bool graph_finish(struct backend *backend, struct launch_graph *graph);
bool graph_launch(struct backend *backend, struct launch_graph *graph, enum queue queue);
void graph_free(struct backend *backend, struct launch_graph *graph);
/* Before a module is unloaded. */
void graphs_invalidate(void);

/* copy.cu */
void launch_zeroing(uint64_t address, uint64_t size, cudaStream_t stream);

/* express.c */
bool express_open(struct cuda_backend *cuda, struct error *error);
void express_close(struct cuda_backend *cuda);
bool express_post(struct backend *backend, const struct express_plan *plan, const uint64_t *buffers,
                  void *cookie);
size_t express_poll(struct backend *backend, bool may_stay, void **cookies, size_t capacity);
bool express_stop(struct backend *backend);

/* packet.c */
struct express_plan *express_prepare(struct backend *backend, struct prepared *const *steps,
                                     size_t count, struct temporary_buffer temporaries,
                                     const char **obstacle);

/* fused.c */
void fused_close(struct cuda_backend *cuda);
bool fused_is_loaded(struct backend *backend, const struct prepared *prepared);
char *fused_source(struct backend *backend, const struct prepared *prepared);
bool fused_load(struct backend *backend, const char *source, const void *cubin, size_t size,
                struct error *error);

#ifdef __cplusplus
}
#endif
