/* CUDA graphs, captured from a queue's stream. */
#include "kernels/cuda/runtime/core.h"

#include <pthread.h>

struct launch_graph {
    cudaGraph_t captured;
    cudaGraphExec_t executable;
    uint64_t epoch;
};

/* A graph points to its kernels, so none of an earlier epoch is used once a module is unloaded.
 * Only the loop's thread changes the epoch. The lock makes it wait for graph_finish. */
static uint64_t epoch;
static pthread_rwlock_t epoch_lock = PTHREAD_RWLOCK_INITIALIZER;

/* Without a graph the steps are launched one by one, so the reason is of no use. */
static bool worked(cudaError_t result) {
    struct error unused;
    return runtime_ok(result, "use a graph", &unused);
}

void graphs_invalidate(void) {
    pthread_rwlock_wrlock(&epoch_lock);
    epoch++;
    pthread_rwlock_unlock(&epoch_lock);
}

bool graph_begin(struct backend *backend, enum queue queue) {
    /* The other modes would refuse some calls of the workers, or of a library, meanwhile. */
    return worked(
        cudaStreamBeginCapture(cuda_of(backend)->streams[queue], cudaStreamCaptureModeRelaxed));
}

struct launch_graph *graph_end(struct backend *backend, enum queue queue) {
    cudaGraph_t captured;
    if (!worked(cudaStreamEndCapture(cuda_of(backend)->streams[queue], &captured)))
        return NULL;
    struct launch_graph *graph = malloc(sizeof *graph);
    if (graph)
        *graph = (struct launch_graph){.captured = captured, .epoch = epoch};
    else
        cudaGraphDestroy(captured);
    return graph;
}

bool graph_finish(struct backend *backend, struct launch_graph *graph) {
    (void)backend;
    pthread_rwlock_rdlock(&epoch_lock);
    bool finished = graph->epoch == epoch &&
                    worked(cudaGraphInstantiate(&graph->executable, graph->captured, 0));
    pthread_rwlock_unlock(&epoch_lock);
    cudaGraphDestroy(graph->captured);
    graph->captured = NULL;
    return finished;
}

bool graph_launch(struct backend *backend, struct launch_graph *graph, enum queue queue) {
    return graph->epoch == epoch &&
           worked(cudaGraphLaunch(graph->executable, cuda_of(backend)->streams[queue]));
}

void graph_free(struct backend *backend, struct launch_graph *graph) {
    (void)backend;
    if (graph->captured)
        cudaGraphDestroy(graph->captured);
    if (graph->executable)
        cudaGraphExecDestroy(graph->executable);
    free(graph);
}
