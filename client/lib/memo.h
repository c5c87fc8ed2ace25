/* Spares a repeated job the packing of its request and the unpacking of its reply. */
#pragma once

#include "gpuops.pb-c.h"
#include "proto/lane.h"

#include <stdbool.h>

enum {
    MEMO_KEY_WORDS = 96
};

/* Zeroed, it is empty. */
struct request_memo {
    size_t key_words, size;
    uint64_t key[MEMO_KEY_WORDS];
    uint8_t message[LANE_MESSAGE_BYTES];
};

struct reply_memo {
    Gpuops__Reply *reply;
    size_t size;
    uint8_t message[LANE_MESSAGE_BYTES];
    _Alignas(16) char unpacked[1024];
};

/* Leaves a Run request packed in the memo. False for one that is long or carries data. */
bool memo_pack(struct request_memo *memo, const Gpuops__Request *request);
/* Null for a reply that is long or malformed. */
Gpuops__Reply *memo_unpack(struct reply_memo *memo, const uint8_t *message, size_t size);
