/* The fixed limits of the protocol. docs/trust.md states each of them. */
#pragma once

enum {
    PROTOCOL_VERSION = 1,
    MAX_FRAME_BYTES = 16 << 20,
    /* Array data inside one request, and inside one reply. */
    MAX_INLINE_BYTES = 4 << 20,
    /* Results that the daemon puts in a reply unasked. Sending more would keep others waiting. */
    MAX_REPLIED_RESULT_BYTES = 1 << 20,
    MAX_ARRAY_SLABS = 96,
    /* The daemon reads no further request of a connection while this many are unanswered. */
    MAX_JOBS_IN_FLIGHT = 64,
    MAX_HANDLES = 1 << 16,
    MAX_PROGRAMS = 1024,
    MAX_REGIONS = 1024,
    MAX_SNAPSHOTS = 4096,
    MAX_ARGUMENTS = 64,
    MAX_VARIABLES = 1024, /* of a kernel's source */
    MAX_LAUNCHES = 64,    /* of a sequence */
    MAX_RESULTS = 16,
    MAX_COLUMNS = 32,    /* of a collection */
    SCHEMA_BYTES = 4096, /* before the numbers of its dead rows */
    MAX_TEXT_BYTES = 1 << 16,
    MAX_EXPRESSION_BYTES = 16 << 10,
    MAX_EXPRESSION_DEPTH = 64,
    MAX_NAME_LENGTH = 64,
    MAX_LABEL_LENGTH = 64,
    /* Every array starts on such a boundary, so that kernels can use their widest loads. */
    ARRAY_ALIGNMENT = 16,
};

#define MAX_ARRAY_BYTES (1ULL << 46)

/* In a Run, "NAME:COLUMN" is a collection's stored column, dead rows included. These two stand for
 * its key column, and for a bool that is true for each live row. */
#define KEY_COLUMN "=key"
#define LIVE_COLUMN "=live"
