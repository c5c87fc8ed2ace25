/* The daemon's life. */
#include "server/service/daemon.h"

#include "server/base/log.h"
#include "server/base/timer.h"
#include "server/base/workers.h"
#include "server/catalog/saver.h"
#include "server/compiler/compiler.h"
#include "server/requests/client.h"
#include "server/requests/kernels.h"
#include "server/service/config.h"
#include "server/service/handover.h"
#include "server/service/loop.h"
#include "server/service/parking.h"
#include "server/service/startup.h"

#include <signal.h>
#include <stdio.h>
#include <systemd/sd-daemon.h>

/* After the drain's time is up: for cancelled jobs to end, and for replies to be taken. */
static const uint64_t GRACE_NS = 2 * SECOND;
static const uint64_t UNSENT_GRACE_NS = 200 * MILLISECOND;

/* How long a handover holds everyone back for jobs to end, before it lets others go on. The bound
 * rises with each attempt, so that clients who keep bringing long jobs cannot put it off for ever.
 */
static const uint64_t FIRST_PAUSE_NS = MILLISECOND;
static const uint64_t LAST_PAUSE_NS = SECOND;
static const uint64_t WORKERS_NS = 200 * MILLISECOND;

/* For small saves before a handover. What is left, the next daemon has to write whole. */
static const uint64_t SMALL_SAVES_NS = SECOND;

static const int SAVE_ATTEMPTS_AT_STOP = 3;

/* For sandboxes to save their kernels' variables and exit. */
static const uint64_t SANDBOX_EXIT_NS = 10 * SECOND;

static const int signal_numbers[] = {SIGTERM, SIGINT, SIGHUP, SIGUSR2};

enum state {
    STATE_SERVING,
    STATE_HANDING_OVER, /* to the program that this process executes */
    STATE_RESTARTING,   /* hand over to the process that the service manager starts next */
    STATE_STOPPING,
};

struct daemon {
    const struct daemon_options *options;
    struct settings settings;
    struct handover handover;
    struct server server;
    struct net net;
    struct loop loop;
    struct parking parking;
    struct event *signals[COUNT_OF(signal_numbers)], *watchdog, *alarm;
    uint64_t watchdog_ns;
    enum state state;
    struct reload *reload;
    bool hands_over_once_awake;
    bool is_leaving; /* a reload that ends now finds parts closed */
};

/* The config is read on a worker, since it may name users. */
struct reload {
    struct task task;
    struct daemon *daemon;
    const char *path;
    bool hands_over;
    bool is_outdated; /* by a later signal, so the file is read again */
    struct settings fresh;
    struct error error;
};

static void announce_ready(const struct daemon *daemon) {
    const struct backend *backend = daemon->server.backend;
    sd_notifyf(0, "READY=1\nSTATUS=%s with the %s backend on %s",
               daemon->server.parked.is_parked ? "Parked" : "Serving", backend->ops->name,
               backend->device.name);
}

static void refuse_config(struct error *error, bool hands_over) {
    log_message(LOG_ERR, "%s; the running config stays in force", error->message);
    text_make_plain(error->message, "");
    sd_notifyf(0, "READY=1\nSTATUS=Serving with the earlier config: %s", error->message);
    /* The next daemon may be a release that cannot read even the last good config. */
    if (hands_over)
        log_message(LOG_ERR, "no handover until the config is mended");
}

static void read_config(struct task *task) {
    struct reload *reload = CONTAINER_OF(task, struct reload, task);
    config_load(reload->path, &reload->fresh, &reload->error);
}

static void follow_config(struct daemon *daemon) {
    sockets_follow_config(&daemon->handover.sockets, &daemon->net);
    net_review_tenants(&daemon->net);
    parking_review(&daemon->parking);
}

static void start_reload(struct daemon *daemon, bool hands_over);

static void end_reload(struct task *task) {
    CLEANUP(free_pointer) struct reload *reload = CONTAINER_OF(task, struct reload, task);
    struct daemon *daemon = reload->daemon;
    daemon->reload = NULL;
    if (reload->is_outdated) {
        start_reload(daemon, reload->hands_over);
    } else if (reload->error.status) {
        refuse_config(&reload->error, reload->hands_over);
    } else {
        config_reload(&daemon->settings, &reload->fresh);
        handover_keep_config(&daemon->handover, reload->path);
        log_set_level(daemon->settings.log_level);
        if (!daemon->is_leaving)
            follow_config(daemon);
        log_message(LOG_INFO, "reloaded the config");
        announce_ready(daemon);
        if (reload->hands_over)
            daemon->state = MAX(daemon->state, STATE_HANDING_OVER);
    }
}

static void start_reload(struct daemon *daemon, bool hands_over) {
    sd_notifyf(0, "RELOADING=1\nMONOTONIC_USEC=%llu", now_ns() / MICROSECOND);
    if (daemon->reload) {
        daemon->reload->is_outdated = true;
        daemon->reload->hands_over |= hands_over;
        return;
    }
    struct reload *reload = daemon->reload = calloc(1, sizeof *reload);
    if (!reload) {
        struct error error;
        (void)fail_no_memory(&error);
        refuse_config(&error, hands_over);
        return;
    }
    reload->task = (struct task){.run = read_config, .destroy = end_reload};
    reload->daemon = daemon;
    reload->path = daemon->options->config;
    reload->hands_over = hands_over;
    task_start(TASK_NAMES, &reload->task);
    task_release(&reload->task);
}

/* A wake can fall back to being parked where the device fails, and another handover cannot. */
static void wake_for_handover(struct daemon *daemon) {
    struct parked *parked = &daemon->server.parked;
    daemon->hands_over_once_awake = parked_ask_to_wake(parked);
    if (!daemon->hands_over_once_awake)
        log_message(LOG_ERR, "no handover: %s", parked->wake_failure.message);
}

static void on_signal(evutil_socket_t number, short what, void *context) {
    (void)what;
    struct daemon *daemon = context;
    struct error error;
    if (number == SIGHUP)
        sockets_renew_main(&daemon->handover.sockets, &daemon->net);
    if (number == SIGHUP)
        start_reload(daemon, false);
    else if (number == SIGINT && handover_has_store())
        daemon->state = MAX(daemon->state, STATE_RESTARTING);
    else if (number != SIGUSR2)
        daemon->state = STATE_STOPPING;
    else if (!handover_is_possible(&daemon->handover, &error))
        log_message(LOG_ERR, "no handover: %s", error.message);
    else if (daemon->server.parked.is_parked)
        wake_for_handover(daemon);
    else
        start_reload(daemon, true);
}

/* Silence brings a restart, which is the remedy for a stuck device that even a handover left so. */
static void on_watchdog(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct daemon *daemon = context;
    if (!daemon->server.engine.fatal_error.status)
        sd_notify(0, "WATCHDOG=1");
    timer_set(daemon->watchdog, daemon->watchdog_ns / 4);
}

static void on_alarm(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what, (void)context;
}

static void mask_signals(int how) {
    sigset_t handled;
    sigemptyset(&handled);
    for (size_t i = 0; i < COUNT_OF(signal_numbers); i++)
        sigaddset(&handled, signal_numbers[i]);
    sigprocmask(how, &handled, NULL);
}

static bool watch_events(struct daemon *daemon, struct error *error) {
    struct event_base *events = daemon->server.events;
    for (size_t i = 0; i < COUNT_OF(signal_numbers); i++) {
        daemon->signals[i] = evsignal_new(events, signal_numbers[i], on_signal, daemon);
        if (!daemon->signals[i] || event_add(daemon->signals[i], NULL))
            return fail_no_memory(error);
    }
    daemon->alarm = evtimer_new(events, on_alarm, NULL);
    daemon->watchdog = evtimer_new(events, on_watchdog, daemon);
    if (!daemon->alarm || !daemon->watchdog)
        return fail_no_memory(error);
    uint64_t microseconds;
    if (sd_watchdog_enabled(0, &microseconds) > 0) {
        daemon->watchdog_ns = microseconds * MICROSECOND;
        timer_set(daemon->watchdog, 0);
    }
    return true;
}

/* A fatal error causes a handover whatever the config file holds, and an exit would lose the
 * arrays. */
static bool read_settings(struct daemon *daemon, struct error *error) {
    struct daemon_options options = *daemon->options;
    if (daemon->parking.record) {
        daemon->settings = daemon->parking.record->settings;
        log_set_level(daemon->settings.log_level);
        return true;
    }
    if (startup_settings(&options, &daemon->settings, error)) {
        handover_keep_config(&daemon->handover, options.config);
        return true;
    }
    if (daemon->handover.config < 0)
        return false;
    log_message(LOG_ERR, "%s; the last good config stays in force", error->message);
    char copy[32];
    snprintf(copy, sizeof copy, "/proc/self/fd/%d", daemon->handover.config);
    options.config = copy;
    return startup_settings(&options, &daemon->settings, error);
}

/* All that can fail for want of the device. It changes nothing that was passed in. */
static bool open_parts(struct daemon *daemon, struct error *error) {
    struct server *server = &daemon->server;
    struct sockets *sockets = &daemon->handover.sockets;
    int listener;
    return read_settings(daemon, error) && startup_process(&server->events, error) &&
           sockets_find_main(sockets, server, &listener, error) &&
           (daemon->parking.record ? parking_open_backend(&daemon->parking, server, error)
                                   : startup_backend(&daemon->settings, server, error)) &&
           server_open(server, error) && net_open(&daemon->net, server, listener, error) &&
           sockets_watch_tenants(sockets, &daemon->net, error) &&
           loop_open(&daemon->loop, server, &daemon->net, error);
}

static bool start(struct daemon *daemon, struct error *error) {
    struct server *server = &daemon->server;
    struct handover *handover = &daemon->handover;
    struct parking *parking = &daemon->parking;
    server->settings = &daemon->settings;
    if (!handover_receive(handover, error))
        return false;
    *parking = (struct parking){.net = &daemon->net,
                                .handover = handover,
                                .argv = daemon->options->argv,
                                .record = parking_record_read(handover->parking)};
    close_fd(&handover->parking);
    if (!open_parts(daemon, error)) {
        if (parking->record)
            parking_fall_back(parking, server, error);
        return false;
    }
    if (!handover_restore(handover, server, !parking->record, error) ||
        !watch_events(daemon, error) || !parking_watch(parking, error))
        return false;
    sockets_follow_config(&handover->sockets, &daemon->net);
    handover_restore_connections(handover, &daemon->net);
    if (parking->record)
        parking_resume(parking);
    else
        log_message(LOG_INFO, "%s serves %s with the %s backend on %s (%s)", GPUOPS_RELEASE,
                    server->socket, server->backend->ops->name, server->backend->device.name,
                    server->backend_reason);
    announce_ready(daemon);
    return true;
}

/* After a fatal error no further job starts, so only those that run are waited for. */
static bool has_jobs(const struct daemon *daemon) {
    const struct engine *engine = &daemon->server.engine;
    return engine->running_count > daemon->server.catalog->disk.job_count;
}

static bool has_unsent(const struct daemon *daemon) {
    return has_jobs(daemon) || net_has_unsent(&daemon->net);
}

static void serve_while(struct daemon *daemon, bool (*condition)(const struct daemon *daemon),
                        uint64_t limit_ns) {
    uint64_t end_ns = now_ns() + limit_ns;
    while (condition(daemon) && now_ns() < end_ns) {
        /* The turn that ends the last job must not go on to sleep for long. */
        if (!evtimer_pending(daemon->alarm, NULL))
            timer_set(daemon->alarm, MILLISECOND);
        loop_turn(&daemon->loop);
    }
}

/* Asks the service manager for that time first, and for more to go on in. */
static void serve_patiently(struct daemon *daemon, bool (*condition)(const struct daemon *daemon),
                            uint64_t limit_ns) {
    sd_notifyf(0, "EXTEND_TIMEOUT_USEC=%llu", (limit_ns + 90 * SECOND) / MICROSECOND);
    serve_while(daemon, condition, limit_ns);
}

/* Lets accepted jobs finish, for a time, and then closes every connection. */
static void drain(struct daemon *daemon, const char *why) {
    struct server *server = &daemon->server;
    net_pause(&daemon->net, true);
    net_hold_jobs(&daemon->net, HOLDING_NONE);
    if (!server->engine.fatal_error.status)
        serve_patiently(daemon, has_jobs, daemon->settings.drain_seconds * SECOND);
    LIST_FOR_EACH (struct client, client, &server->clients, link)
        client_stop_jobs(client);
    serve_while(daemon, has_jobs, GRACE_NS);
    serve_while(daemon, has_unsent, UNSENT_GRACE_NS);
    net_dismiss(&daemon->net, why);
}

static bool may_keep_connections(const struct daemon *daemon) {
    return daemon->state != STATE_STOPPING && !daemon->server.engine.fatal_error.status;
}

static bool awaits_jobs(const struct daemon *daemon) {
    return may_keep_connections(daemon) && has_jobs(daemon);
}

static bool awaits_workers(const struct daemon *daemon) {
    return may_keep_connections(daemon) && workers_are_busy();
}

static bool awaits_long_jobs(const struct daemon *daemon) {
    return may_keep_connections(daemon) && net_has_long_jobs(&daemon->net);
}

/* A connection whose job has ended goes on while a longer one still runs. */
static void await_long_jobs(struct daemon *daemon, uint64_t period_ns) {
    for (; awaits_long_jobs(daemon); period_ns = MIN(2 * period_ns, SECOND)) {
        net_release_idle(&daemon->net);
        serve_patiently(daemon, awaits_long_jobs, period_ns);
    }
}

/* Waits for a moment at which no job runs, and cancels none. Those that have not started stay in
 * their queues. */
static void await_running_jobs(struct daemon *daemon) {
    struct net *net = &daemon->net;
    for (uint64_t pause_ns = FIRST_PAUSE_NS; pause_ns < LAST_PAUSE_NS; pause_ns *= 4) {
        net_hold_jobs(net, HOLDING_LONG);
        await_long_jobs(daemon, pause_ns);
        net_hold_jobs(net, HOLDING_ALL);
        serve_while(daemon, awaits_jobs, pause_ns);
        if (!awaits_jobs(daemon))
            return;
    }
    while (awaits_jobs(daemon))
        serve_patiently(daemon, awaits_jobs, SECOND);
}

static bool awaits_sandboxes(const struct daemon *daemon) {
    return may_keep_connections(daemon) && kernels_sandbox_count(&daemon->server);
}

static bool is_saving(const struct daemon *daemon) {
    return saver_is_busy(daemon->server.catalog);
}

static void save_what_is_small(struct daemon *daemon) {
    saver_hurry(daemon->server.catalog, true);
    serve_while(daemon, is_saving, SMALL_SAVES_NS);
    saver_halt(daemon->server.catalog);
    serve_while(daemon, is_saving, SMALL_SAVES_NS);
}

/* It takes as long as it takes, but does not wait for ever for names that a stuck job has locked.
 */
static bool save_everything(struct daemon *daemon, struct error *error) {
    struct catalog *catalog = daemon->server.catalog;
    sd_notify(0, "STATUS=Saving named arrays");
    loans_note_writes(&daemon->server, NULL);
    uint64_t idle_ns = 0;
    /* A failure may pass, and the changes would be lost for good. */
    for (int attempt = 0; attempt < SAVE_ATTEMPTS_AT_STOP; attempt++) {
        saver_hurry(catalog, false);
        while (is_saving(daemon) && idle_ns < GRACE_NS) {
            serve_patiently(daemon, is_saving, SECOND);
            idle_ns = has_jobs(daemon) && !saver_is_writing(catalog) ? idle_ns + SECOND : 0;
        }
    }
    saver_halt(catalog);
    serve_while(daemon, is_saving, GRACE_NS);
    /* For those that waited for the disk. */
    serve_while(daemon, has_jobs, GRACE_NS);
    return saver_finish(catalog, error);
}

/* A signal that was caught is handled here, and a later one by the next daemon. */
static void take_last_signals(struct daemon *daemon) {
    mask_signals(SIG_BLOCK);
    event_base_loop(daemon->server.events, EVLOOP_NONBLOCK | EVLOOP_ONCE);
}

static void park_or_wake(struct daemon *daemon) {
    take_last_signals(daemon);
    /* These stay pending for the next process, so that a wake waits for nothing. */
    if (daemon->reload && daemon->server.parked.is_parked)
        raise(SIGHUP);
    if (daemon->hands_over_once_awake)
        raise(SIGUSR2);
    daemon->hands_over_once_awake = false;
    if (daemon->state == STATE_SERVING && !daemon->server.engine.fatal_error.status)
        parking_hand_over(&daemon->parking);
    mask_signals(SIG_UNBLOCK);
}

/* Packs the connections, or else closes them, unless the handover turns into a stop. */
static void prepare_handover(struct daemon *daemon) {
    log_message(LOG_INFO, "handing over to a new daemon");
    if (daemon->state == STATE_RESTARTING)
        sd_notify(0, "STOPPING=1\nSTATUS=Handing over");
    else
        sd_notifyf(0, "RELOADING=1\nSTATUS=Handing over\nMONOTONIC_USEC=%llu",
                   now_ns() / MICROSECOND);
    /* What no job waits for, such as freeing a slab, mostly ends while clients are still served. */
    serve_while(daemon, awaits_workers, WORKERS_NS);
    await_running_jobs(daemon);
    if (awaits_sandboxes(daemon)) {
        kernels_end_sandboxes(&daemon->server);
        serve_while(daemon, awaits_sandboxes, SANDBOX_EXIT_NS);
    }
    if (may_keep_connections(daemon))
        save_what_is_small(daemon);
    take_last_signals(daemon);
    if (daemon->state == STATE_STOPPING ||
        (may_keep_connections(daemon) &&
         handover_pack_connections(&daemon->handover, &daemon->net)))
        return;
    mask_signals(SIG_UNBLOCK);
    saver_hurry(daemon->server.catalog, false);
    drain(daemon, "the daemon is restarting");
    save_what_is_small(daemon);
    take_last_signals(daemon);
}

/* After a fatal error, a worker may be waiting for the device for ever. */
static void stop_helpers(struct server *server) {
    kernels_close(server);
    compiler_free(server->compiler);
    if (!server->engine.fatal_error.status)
        workers_close();
}

static void hand_over(struct daemon *daemon, struct error *error) {
    struct server *server = &daemon->server;
    stop_helpers(server);
    handover_exec(&daemon->handover, server, daemon->options->argv, error);
}

static bool finish(struct daemon *daemon) {
    struct server *server = &daemon->server;
    mask_signals(SIG_BLOCK);
    struct event *events[] = {daemon->watchdog, daemon->alarm};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            event_free(events[i]);
    for (size_t i = 0; i < COUNT_OF(daemon->signals); i++)
        if (daemon->signals[i])
            event_free(daemon->signals[i]);
    parking_close(&daemon->parking);
    loop_close(&daemon->loop);
    net_close(&daemon->net);
    bool clean = server_close(server);
    handover_free(&daemon->handover);
    if (server->backend)
        server->backend->ops->close(server->backend);
    if (server->events)
        event_base_free(server->events);
    return clean;
}

static void stop_listening(struct daemon *daemon) {
    sockets_remove_files(&daemon->handover.sockets);
}

/* Frees no connection, since that would close it for the next daemon too. */
static bool leave_for_restart(struct daemon *daemon, struct error *error) {
    struct handover *handover = &daemon->handover;
    stop_helpers(&daemon->server);
    stop_listening(daemon);
    return handover->connections < 0 || handover_store_connections(handover, error);
}

/* With the backend still open. The libraries' exit handlers would crash the threads that use them.
 */
static _Noreturn void exit_at_once(bool succeeded, const struct error *error) {
    if (!succeeded)
        log_message(LOG_ERR, "%s", error->message);
    _exit(succeeded ? EXIT_SUCCESS : EXIT_FAILURE);
}

bool daemon_run(const struct daemon_options *options, struct error *error) {
    static struct daemon the_daemon; /* too large for the stack */
    struct daemon *daemon = &the_daemon;
    const struct engine *engine = &daemon->server.engine;
    daemon->options = options;
    /* A signal during start-up, or during the exec before it, waits for its handler. */
    mask_signals(SIG_BLOCK);
    if (!start(daemon, error)) {
        text_make_plain(error->message, "");
        sd_notifyf(0, "STATUS=%s", error->message);
        stop_listening(daemon);
        finish(daemon);
        return false;
    }
    mask_signals(SIG_UNBLOCK);

    while (daemon->state == STATE_SERVING && !engine->fatal_error.status)
        if (parking_wants_handover(&daemon->parking))
            park_or_wake(daemon);
        else
            loop_turn(&daemon->loop);

    if (daemon->state != STATE_STOPPING)
        prepare_handover(daemon);
    daemon->is_leaving = true;
    if (daemon->state == STATE_RESTARTING)
        exit_at_once(leave_for_restart(daemon, error), error);
    if (daemon->state != STATE_STOPPING) {
        hand_over(daemon, error);
        exit_at_once(false, error);
    }
    sd_notify(0, "STOPPING=1\nSTATUS=Finishing jobs");
    stop_listening(daemon);
    saver_hurry(daemon->server.catalog, false);
    drain(daemon, "the daemon is stopping");
    if (!save_everything(daemon, error))
        exit_at_once(false, error);
    if (has_jobs(daemon) || engine->fatal_error.status)
        exit_at_once(fail(error, GPUOPS_DEVICE_FAILED, "stopped with work stuck on the device"),
                     error);
    log_message(LOG_INFO, "stopped");
    return finish(daemon) || fail(error, GPUOPS_NO_MEMORY, "memory was leaked");
}
