/* Parking: an idle daemon hands over to itself on a backend with no device, and so gives up its
 * CUDA context. The first request that needs the device makes it hand over again, to wake. */
#pragma once

#include "server/service/handover.h"
#include "server/service/parking_record.h"

struct parking {
    struct net *net;
    struct handover *handover;
    char **argv;
    struct parking_record *record; /* during a start that parks or wakes */
    struct event *timer;
    bool is_due; /* the timer has found that the daemon can park */
};

/* The steps of a start. Each needs a `record`, but for parking_watch. */

/* Opens the parked backend, or else the one that was given up. */
bool parking_open_backend(const struct parking *parking, struct server *server,
                          struct error *error);
/* For a wake that fails before anything is restored. Returns only if this fails too. */
void parking_fall_back(struct parking *parking, const struct server *server, struct error *error);
bool parking_watch(struct parking *parking, struct error *error);
/* Once the connections are restored. Frees the record. */
void parking_resume(struct parking *parking);

/* Decides anew when to park, as after a reload. */
void parking_review(struct parking *parking);

static inline bool parking_wants_handover(const struct parking *parking) {
    return parking->is_due || parking->net->server->parked.must_wake;
}

/* With signals blocked. Returns if the daemon is to go on as it is, with nothing lost. */
void parking_hand_over(struct parking *parking);
void parking_close(struct parking *parking);
