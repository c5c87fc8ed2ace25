/* When to park, and the two handovers. */
#include "server/service/parking.h"

#include "server/base/log.h"
#include "server/base/timer.h"
#include "server/base/workers.h"
#include "server/catalog/saver.h"
#include "server/compiler/compiler.h"
#include "server/requests/kernel.h"
#include "server/requests/kernels.h"
#include "server/service/handover_connections.h"

#include <string.h>
#include <systemd/sd-daemon.h>

static const uint64_t REVIEW_EVERY_NS = 250 * MILLISECOND;

/* When */

/* Its variables are in the daemon's context, and not all of them can be saved. */
static bool has_trusted_kernel(const struct client *client) {
    for (const struct kernel *owner = client->owners; owner; owner = owner->next_owner)
        if (owner->trusted)
            return true;
    for (const struct handle *handle = client->handles; handle; handle = handle->hh.next)
        if (handle->kind == HANDLE_KERNEL && ((const struct kernel *)handle->object)->trusted)
            return true;
    return false;
}

/* A parked daemon can neither save nor load. */
static const char *disk_obstacle(const struct catalog *catalog) {
    struct disk_summary disk = saver_summary(catalog);
    if (catalog->trouble.status || disk.unavailable_names)
        return "a named array is not loaded";
    if (disk.unsaved_names || disk.trouble[0] || saver_is_busy(catalog))
        return "a named array is not saved yet";
    return NULL;
}

/* What would be lost by parking now, or null. */
static const char *obstacle(const struct server *server) {
    const char *on_disk = disk_obstacle(server->catalog);
    if (on_disk)
        return on_disk;
    if (server->engine.job_count || workers_are_busy() || compiler_is_busy(server->compiler))
        return "work is under way";
    if (kernels_sandbox_count(server))
        return "a sandbox is running";
    if (loans_hold_device_memory(server))
        return "an array is on loan";
    LIST_FOR_EACH (struct client, client, &server->clients, link)
        if (has_trusted_kernel(client))
            return "a trusted kernel is loaded";
    return NULL;
}

void parking_review(struct parking *parking) {
    struct server *server = parking->net->server;
    struct parked *parked = &server->parked;
    uint64_t wanted_ns = server->settings->park_seconds * SECOND;
    uint64_t idle_ns = now_ns() - parked->needed_ns;
    parking->is_due = false;
    parked->obstacle = NULL;
    parked->must_wake |= parked->is_parked && !wanted_ns && !parked->wake_failure.status;
    if (parked->is_parked || !wanted_ns)
        return;
    if (idle_ns >= wanted_ns)
        parking->is_due = !(parked->obstacle = obstacle(server));
    timer_set(parking->timer, idle_ns < wanted_ns ? wanted_ns - idle_ns : REVIEW_EVERY_NS);
}

static void on_timer(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    parking_review(context);
}

/* The way out */

static void execute(struct parking *parking, const struct server *server,
                    struct parking_record *record, struct error *error) {
    struct handover *handover = parking->handover;
    if (!parking_record_write(record, &handover->parking, error))
        return;
    /* The next process has a whole period in which to start. */
    sd_notify(0, "WATCHDOG=1");
    handover_exec(handover, server, parking->argv, error);
    close_fd(&handover->parking);
}

/* No job of a parked daemon has done anything that the next cannot do again, so none is awaited. */
static void pass_everything_on(struct parking *parking, struct error *error) {
    struct server *server = parking->net->server;
    static struct parking_record the_record; /* too large for the stack */
    struct parking_record *record = &the_record;
    record->is_parked = !server->parked.is_parked;
    record->backend = backend_summarize(server->backend);
    memcpy(record->backend_reason, server->backend_reason, sizeof record->backend_reason);
    record->started_ns = server->started_ns - server->parked.earlier_uptime_ns;
    record->counters = counters;
    record->counters.parks += record->is_parked;
    record->settings = *server->settings;
    if (!connections_pack(parking->net, true, &parking->handover->connections, error))
        return;
    compiler_end_process(server->compiler);
    execute(parking, server, record, error);
    close_fd(&parking->handover->connections);
}

static void note_wake_failure(struct parked *parked, const struct error *cause) {
    error_format(&parked->wake_failure, cause->status,
                 "the daemon is parked, and cannot wake: %.400s", cause->message);
    text_make_plain(parked->wake_failure.message, "");
    log_message(LOG_ERR, "%s", parked->wake_failure.message);
    parked->failed_ns = now_ns();
    parked->must_wake = false;
}

void parking_hand_over(struct parking *parking) {
    struct parked *parked = &parking->net->server->parked;
    struct error error;
    /* Requests may have come since the timer. */
    parking_review(parking);
    if (!parking_wants_handover(parking))
        return;
    pass_everything_on(parking, &error);
    if (parked->is_parked) {
        note_wake_failure(parked, &error);
        net_hold_jobs(parking->net, HOLDING_NONE);
    } else {
        log_message(LOG_WARNING, "cannot park: %s", error.message);
        parked->needed_ns = now_ns();
        parking_review(parking);
    }
}

/* The way in */

bool parking_open_backend(const struct parking *parking, struct server *server,
                          struct error *error) {
    const struct parking_record *record = parking->record;
    const struct backend_summary *earlier = &record->backend;
    memcpy(server->backend_reason, record->backend_reason, sizeof server->backend_reason);
    server->parked.is_parked = record->is_parked;
    if (record->is_parked)
        return parked_backend_open(earlier, &server->backend, error);
    const char *device = server->settings->device;
    return backend_open(earlier->name, *device ? device : NULL, false, &server->backend, error) &&
           (!strcmp(server->backend->device.uuid, earlier->device.uuid) ||
            fail(error, GPUOPS_DEVICE_FAILED, "its arrays are on %s, and the device is now %s",
                 earlier->device.uuid, server->backend->device.uuid));
}

/* In a new process, since this one may have a context by now. */
void parking_fall_back(struct parking *parking, const struct server *server, struct error *error) {
    struct parking_record *record = parking->record;
    if (record->is_parked)
        return;
    record->is_parked = true;
    record->wake_failure = *error;
    execute(parking, server, record, error);
}

bool parking_watch(struct parking *parking, struct error *error) {
    struct server *server = parking->net->server;
    server->parked.needed_ns = now_ns();
    parking->timer = evtimer_new(server->events, on_timer, parking);
    if (!parking->timer)
        return fail_no_memory(error);
    timer_set(parking->timer, 0);
    return true;
}

void parking_resume(struct parking *parking) {
    struct server *server = parking->net->server;
    struct parked *parked = &server->parked;
    counters = parking->record->counters;
    parked->earlier_uptime_ns = server->started_ns - parking->record->started_ns;
    if (parking->record->wake_failure.status)
        note_wake_failure(parked, &parking->record->wake_failure);
    else if (parked->is_parked && disk_obstacle(server->catalog))
        parked->must_wake = true; /* the state folder is not as it was left */
    free(parking->record);
    parking->record = NULL;
    log_message(LOG_INFO, "%s", parked->is_parked ? "parked" : "woke");
}

void parking_close(struct parking *parking) {
    if (parking->timer)
        event_free(parking->timer);
    free(parking->record);
}
