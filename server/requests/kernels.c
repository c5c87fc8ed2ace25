/* The daemon's state for users' kernels. */
#include "server/requests/kernels.h"

#include "server/requests/kernel.h"

bool kernels_open(struct server *server, struct error *error) {
    struct kernels *kernels = calloc(1, sizeof *kernels);
    if (!kernels || !(kernels->executor = sandbox_executor_add(&server->engine, server->events))) {
        free(kernels);
        return fail_no_memory(error);
    }
    kernels->sandboxes = sandbox_executor_sandboxes(kernels->executor);
    server->kernels = kernels;
    return true;
}

void kernels_close(struct server *server) {
    if (!server->kernels)
        return;
    /* A kernel that is stuck would hold this up for ever. */
    if (!server->engine.fatal_error.status)
        kernel_unload_released(server->backend);
    sandbox_executor_remove(server->kernels->executor);
    free(server->kernels);
    server->kernels = NULL;
}

size_t kernels_sandbox_count(const struct server *server) {
    return server->kernels ? sandboxes_count(server->kernels->sandboxes) : 0;
}

void kernels_end_sandboxes(struct server *server) {
    sandboxes_end_all(server->kernels->sandboxes);
}

bool kernel_source_is_permitted(const struct client *client, bool trusted, struct error *error) {
    const struct settings *settings = client->server->settings;
    if (!trusted)
        return settings->user_kernels ||
               fail(error, GPUOPS_DENIED,
                    "the operator has turned users' kernels off (user_kernels in the config)");
    if (!*settings->trusted_folder)
        return fail(error, GPUOPS_DENIED,
                    "there are no trusted kernels: the config names no trusted_folder");
    const struct user_settings *user = settings_user(settings, client->who.uid);
    return (user && user->trusted) ||
           fail(error, GPUOPS_DENIED,
                "uid %u may not use trusted kernels: that takes 'trusted = yes' in its [user] "
                "section of the config",
                client->who.uid);
}

bool kernel_is_permitted(const struct client *client, bool trusted, struct error *error) {
    const struct server *server = client->server;
    if (!kernel_source_is_permitted(client, trusted, error))
        return false;
    if (!server->backend->ops->user_kernel)
        return fail(error, GPUOPS_UNSUPPORTED,
                    "launching a kernel needs a GPU, and this daemon runs on the %s backend",
                    server->backend->ops->name);
    if (!trusted && !server->settings->max_sandboxes)
        return fail(error, GPUOPS_DENIED, "the operator allows no sandbox (max_sandboxes is 0)");
    return server->kernels || fail(error, GPUOPS_UNSUPPORTED, "the daemon is handing over");
}
