/* A memo: all that followed from one Run's bytes, kept so that the same bytes skip unpacking,
 * checking, planning and packing. It holds until the connection releases any handle. */
#pragma once

#include "server/plan/plans.h"
#include "server/requests/request.h"

enum {
    MAX_MEMO_BYTES = LANE_MESSAGE_BYTES
};

struct memo {
    struct cached_plan *planned;
    struct executable *executable;
    uint64_t temporary_bytes;
    const uint8_t *request, *reply;
    uint32_t request_size, reply_size, deadline_ms, buffer_count;
    bool batch;
    uint64_t buffers[];
};

struct memo *memo_find(struct client *client, const uint8_t *message, size_t size);
/* For a Run whose arrays are all the client's handles, with its reply filled in. */
void memo_add(struct request *request, struct cached_plan *planned, const uint64_t *buffers,
              size_t buffer_count);
void memos_forget(struct client *client);
/* The only stage of a request that has a memo. */
job_stage memo_run;

/* Gives the request a plan's temporaries, whose address goes in *address. */
bool request_temporaries(struct request *request, uint64_t bytes, uint64_t *address);
