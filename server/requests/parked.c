/* Which requests wake a parked daemon. */
#include "server/requests/parked.h"

#include "proto/util.h"

#include <string.h>

static const uint64_t RETRY_NS = SECOND;

/* Not the lists of names: a collection's length is read from the device. */
static bool query_needs_device(const char *topic) {
    static const char *const answered[] = {"status", "metrics", "clients", "ops"};
    for (size_t i = 0; i < COUNT_OF(answered); i++)
        if (!strcmp(topic, answered[i]))
            return false;
    return true;
}

bool request_needs_device(const Gpuops__Request *message) {
    switch (message ? message->kind_case : GPUOPS__REQUEST__KIND__NOT_SET) {
    case GPUOPS__REQUEST__KIND__NOT_SET:
    case GPUOPS__REQUEST__KIND_HELLO:
    case GPUOPS__REQUEST__KIND_OPEN_LANE:
    case GPUOPS__REQUEST__KIND_CANCEL:
    case GPUOPS__REQUEST__KIND_RELEASE:
    case GPUOPS__REQUEST__KIND_SYNC:
        return false;
    case GPUOPS__REQUEST__KIND_QUERY:
        return query_needs_device(message->query->topic);
    default:
        return true;
    }
}

bool parked_ask_to_wake(struct parked *parked) {
    parked->must_wake |= !parked->wake_failure.status || now_ns() - parked->failed_ns > RETRY_NS;
    return parked->must_wake;
}
