/* Opens and closes the parts that handlers use, in order. */
#include "server/requests/server.h"

#include "server/base/workers.h"
#include "server/catalog/saver.h"
#include "server/compiler/compiler.h"
#include "server/engine/executors/builtin.h"
#include "server/plan/plans.h"
#include "server/requests/kernels.h"
#include "server/requests/request.h"

static bool add_executors(struct engine *engine, struct error *error) {
    /* A step goes to the first that takes it. */
    static const struct executor_ops *const executors[] = {&batch_executor,   &express_executor,
                                                           &quick_executor,   &bulk_executor,
                                                           &library_executor, &search_executor};
    for (size_t i = 0; i < COUNT_OF(executors); i++)
        if (!executor_add(engine, executors[i]))
            return fail_no_memory(error);
    return true;
}

bool server_open(struct server *server, struct error *error) {
    const struct settings *settings = server->settings;
    server->started_ns = now_ns();
    list_init(&server->clients);
    list_init(&server->loans);
    list_init(&server->spare_requests);
    struct compiler_settings compiling = {.cache_folder = settings->cache_folder,
                                          .cache_bytes = settings->cache_bytes,
                                          .time_limit_ns = settings->compile_seconds * SECOND,
                                          .memory_bytes = settings->compile_bytes};
    server->compiler = compiler_new(server->events, &compiling);
    server->plans = plans_new(server->backend);
    if (!server->compiler || !server->plans || !workers_open(server->events))
        return fail_no_memory(error);
    return allocator_open(&server->allocator, settings, server->backend, server->events, error) &&
           engine_open(&server->engine, &server->allocator, server->compiler, server->events,
                       error) &&
           add_executors(&server->engine, error) &&
           catalog_open(&server->allocator, &server->catalog, error) && kernels_open(server, error);
}

bool server_close(struct server *server) {
    if (!server->started_ns)
        return true;
    loans_close(server);
    workers_close();
    users_forget();
    if (server->kernels)
        kernels_close(server);
    /* Unloading and unregistering would otherwise wait for a resident kernel to time out. */
    while (server->engine.may_be_resident && !engine_is_drained(&server->engine))
        spin_pause();
    if (server->catalog)
        saver_close(server->catalog);
    catalog_close(server->catalog);
    engine_close(&server->engine);
    plans_free(server->plans);
    if (server->compiler)
        compiler_free(server->compiler);
    requests_free_spares(server);
    return allocator_close(&server->allocator);
}
