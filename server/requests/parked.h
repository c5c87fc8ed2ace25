/* What requests have to do with parking: which of them need the device, and so wake the daemon. */
#pragma once

#include "gpuops.pb-c.h"
#include "proto/error.h"

struct parked {
    bool is_parked;
    bool must_wake;             /* and no job starts until then */
    uint64_t needed_ns;         /* when the last request that needs the device ended */
    uint64_t earlier_uptime_ns; /* of the processes that this one goes on from */
    const char *obstacle;       /* why it has not parked in time, or null */
    struct error wake_failure;  /* has a status if the last attempt failed */
    uint64_t failed_ns;
};

/* `message` is null for one that could not be unpacked. */
bool request_needs_device(const Gpuops__Request *message);
/* For a request that needs the device. False soon after a failure, which is then its answer. */
bool parked_ask_to_wake(struct parked *parked);
