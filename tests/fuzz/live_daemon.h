/* A whole daemon on the CPU backend, inside a fuzz target, with one client at a time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    LIVE_REGION_BYTES = 32 << 10
};

/* A new connection that has said Hello. It holds a region (handle 1), an f32 array of 4 by 4
 * (handle 2) and the expression `x + 1` (handle 3). Its next request has this number. */
uint32_t live_connect(void);
/* Gives the connection a lane, which takes one request number. */
struct lane *live_open_lane(void);
void live_send(const void *bytes, size_t size);
void live_send_request(uint32_t id, const uint8_t *message, size_t size, int descriptor);
/* Messages, each after a byte that gives its length, and numbered from `id`. After a length of 255
 * the rest goes to the socket as it is. A request for a loan gets a socket for it. */
void live_send_requests(uint32_t id, const uint8_t *data, size_t size);
/* Turns the daemon until it has nothing to do, or has been at it for a good while. */
void live_settle(void);
/* Hangs up, and requires that the daemon gives back all that the connection held, and that
 * its names come back from disk as they were. It is then left with none. */
void live_disconnect(void);
/* With no client: loads the state folder that `fill` makes from an empty one. */
void live_load(void (*fill)(const char *folder, void *context), void *context);
