/* Refusals for the parts that are not built yet. */
#include "server/requests/kernels.h"
#include "server/requests/named.h"
#include "server/service/handover.h"
#include "server/store/catalog.h"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define WEAK __attribute__((weak))
#define REFUSE(name)                                                         \
    WEAK enum job_state name(struct job *job) {                              \
        return job_fail(job, GPUOPS_UNSUPPORTED, #name " is not built yet"); \
    }
REFUSE(handle_store)
REFUSE(handle_share) REFUSE(handle_remove) REFUSE(handle_describe) REFUSE(handle_load_kernel)
    REFUSE(handle_launch) REFUSE(handle_compile) WEAK
    bool catalog_open(struct store *store, struct catalog **catalog, struct error *error) {
    return true;
}
WEAK void catalog_close(struct catalog *catalog) {}
WEAK bool catalog_is_held(const struct catalog *catalog, const struct identity *who,
                          const char *name) {
    return false;
}
WEAK bool catalog_read(struct catalog *catalog, const struct identity *who, const char *name,
                       struct array *array, uint64_t *revision, struct error *error) {
    return fail(error, GPUOPS_UNSUPPORTED, "names are not built yet");
}
WEAK bool named_may_put(struct request *request, const char *name) {
    return fail(&request->job.error, GPUOPS_UNSUPPORTED, "names are not built yet");
}
WEAK enum job_state named_put_results(struct request *request, const char *const *names,
                                      const struct array *arrays, size_t count) {
    return JOB_DONE;
}
WEAK json_t *named_list(const struct client *client, bool all) {
    return json_array();
}
WEAK bool kernels_open(struct server *server, struct error *error) {
    return true;
}
WEAK void kernels_close(struct server *server) {}
WEAK size_t kernels_sandbox_count(const struct server *server) {
    return 0;
}
WEAK bool handover_receive(struct handover *handover, struct error *error) {
    return true;
}
WEAK bool handover_restore(struct handover *handover, struct server *server, struct error *error) {
    return true;
}
WEAK void handover_exec(struct handover *handover, struct server *server, char **argv,
                        struct error *error) {
    error_format(error, GPUOPS_UNSUPPORTED, "handover is not built yet");
}
WEAK void handover_free(struct handover *handover) {}
