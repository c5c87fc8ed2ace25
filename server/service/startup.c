/* The choices made at start. */
#include "server/service/startup.h"

#include "server/base/log.h"
#include "server/base/users.h"
#include "server/service/config.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/prctl.h>
#include <sys/resource.h>

bool startup_settings(const struct daemon_options *options, struct settings *settings,
                      struct error *error) {
    if (!config_load(options->config, settings, error))
        return false;
    log_set_level(settings->log_level);
    return (!options->socket || config_set(settings, "socket", options->socket, error)) &&
           (!options->backend || config_set(settings, "backend", options->backend, error)) &&
           (!options->device || config_set(settings, "device", options->device, error));
}

bool startup_process(struct event_base **events, struct error *error) {
    signal(SIGPIPE, SIG_IGN);
    /* Each connection, region and named slab takes a descriptor. */
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files)) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
        /* Once there are threads, each growth of the table of descriptors takes milliseconds. */
        close(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, MIN(files.rlim_cur, 4096) - 1));
    }
    /* The default of 50 us would double the loop's naps. */
    prctl(PR_SET_TIMERSLACK, 1000);
    users_prepare();

    struct event_config *config = event_config_new();
    if (config) {
        event_config_set_flag(config, EVENT_BASE_FLAG_PRECISE_TIMER | EVENT_BASE_FLAG_NOLOCK |
                                          EVENT_BASE_FLAG_NO_CACHE_TIME);
        *events = event_base_new_with_config(config);
        event_config_free(config);
    }
    return *events || fail(error, GPUOPS_NO_MEMORY, "out of memory or descriptors");
}

bool startup_backend(const struct settings *settings, struct server *server, struct error *error) {
    const char *device = settings->device[0] ? settings->device : NULL;
    char *reason = server->backend_reason;
    size_t size = sizeof server->backend_reason;
    if (strcasecmp(settings->backend, "auto") != 0) {
        snprintf(reason, size, "as asked");
        return backend_open(strcasecmp(settings->backend, "cpu") ? "cuda" : "cpu", device, false,
                            &server->backend, error);
    }
    struct error no_cuda;
    if (backend_open("cuda", device, false, &server->backend, &no_cuda)) {
        snprintf(reason, size, "CUDA works");
        return true;
    }
    snprintf(reason, size, "CUDA does not work: %s", no_cuda.message);
    text_make_plain(reason, "");
    return backend_open("cpu", NULL, false, &server->backend, error);
}
