/* Speaks to the descriptor store. */
#include "server/catalog/descriptor_store.h"

#include "proto/util.h"
#include "server/base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <systemd/sd-daemon.h>

struct stored_fd_name stored_fd_name(uint64_t id) {
    struct stored_fd_name name = {"catalog"};
    if (id != CATALOG_ID)
        snprintf(name.text, sizeof name.text, "slab-%" PRIu64, id);
    return name;
}

bool stored_fd_name_parse(const char *name, uint64_t *id) {
    const char *dash = strchr(name, '-');
    *id = dash ? strtoull(dash + 1, NULL, 10) : CATALOG_ID;
    return !strcmp(name, stored_fd_name(*id).text);
}

static bool was_sent(int result, struct error *error) {
    return result >= 0 || fail(error, GPUOPS_NO_MEMORY, "cannot reach the descriptor store: %s",
                               strerror(-result));
}

bool descriptor_store_add(uint64_t id, int fd, struct error *error) {
    char message[80];
    /* Polled, a GPU's descriptor reports an error, and systemd would drop it. */
    snprintf(message, sizeof message, "FDSTORE=1\nFDPOLL=0\nFDNAME=%s", stored_fd_name(id).text);
    return was_sent(sd_pid_notify_with_fds(0, false, message, &fd, 1), error);
}

void descriptor_store_remove(uint64_t id) {
    struct error error;
    if (!was_sent(sd_notifyf(false, "FDSTOREREMOVE=1\nFDNAME=%s", stored_fd_name(id).text), &error))
        log_message(LOG_WARNING, "%s stays until the next restart: %s", stored_fd_name(id).text,
                    error.message);
}

/* Not sd_notify_barrier, which would keep every other client waiting too. */
bool descriptor_store_barrier(int *fd, struct error *error) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return was_sent(-errno, error);
    int result = sd_pid_notify_with_fds(0, false, "BARRIER=1", &ends[1], 1);
    close(ends[1]);
    if (result <= 0)
        close_fd(&ends[0]);
    *fd = ends[0];
    return was_sent(result, error);
}

void descriptor_store_explain_silence(struct error *error) {
    error_format(error, GPUOPS_DEVICE_FAILED,
                 "the descriptor store did not answer within %d s, so nothing was changed",
                 BARRIER_SECONDS);
}
