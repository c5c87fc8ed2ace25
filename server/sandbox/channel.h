/* The channel: memory that the daemon shares with a sandbox, for one command at a time.
 *
 * It is a sealed memfd, which is also the sandbox's standard output and error, so that what the
 * driver prints for a kernel lands in `text`. Both sides spin briefly and then sleep, as on a lane,
 * and a doorbell on the socket wakes them. A command's descriptor goes ahead of it on that socket.
 * The daemon never reads back a command, and trusts nothing in an answer. */
#pragma once

#include "kernels/user_kernel.h"
#include "proto/lane.h"
#include "proto/limits.h"
#include "proto/util.h"

enum {
    MAX_KERNEL_OUTPUT_BYTES = 256 << 10,
    MAX_COPY_BYTES = 1 << 20,
};

enum command_kind {
    COMMAND_OPEN, /* the first, and answered once the backend is open */
    COMMAND_MAP,  /* with a slab's descriptor */
    COMMAND_UNMAP,
    COMMAND_LOAD, /* with a memfd that holds an Outcome */
    COMMAND_UNLOAD,
    COMMAND_RUN,
    COMMAND_READ, /* part of a module's variable, into `copied` */
    COMMAND_WRITE,
};

struct map_command {
    uint64_t reserved; /* of the whole span */
    uint64_t size;     /* of this slab, which follows the last */
    bool on_host, writable;
};

/* Memory that a launch uses: either its address is a parameter, or it is copied to or from a
 * variable. */
struct reference {
    uint64_t span, offset, size;
    uint32_t target; /* a variable's number, or where in the parameters the address goes */
    bool is_setting, is_read;
};

/* One launch of a run. Its references follow it, and then its parameters. */
struct launch_record {
    uint64_t module;
    struct geometry geometry;
    uint32_t reference_count;
};

enum {
    MAX_RECORD_BYTES = sizeof(struct launch_record) + MAX_ARGUMENTS * sizeof(struct reference) +
                       MAX_PARAMETER_BYTES + _Alignof(struct launch_record)
};

/* From the start of one record to the next. */
static inline size_t launch_record_bytes(uint32_t reference_count, uint32_t parameter_bytes) {
    return sizeof(struct launch_record) + reference_count * sizeof(struct reference) +
           round_up(parameter_bytes, _Alignof(struct launch_record));
}

struct copy_command {
    uint32_t variable;
    uint64_t offset, size;
};

struct command {
    enum command_kind kind;
    bool spin;
    uint64_t id; /* of a span or a module */
    union {
        struct map_command map;
        uint32_t launch_count; /* RUN */
        struct copy_command copy;
        uint64_t owner; /* LOAD: the module whose image has this kernel too; or 0 */
    };
};

struct channel {
    _Alignas(CACHE_LINE) _Atomic uint32_t posted; /* counts commands */
    struct command command;
    /* A run's records. */
    _Alignas(struct launch_record) uint8_t payload[MAX_LAUNCHES * MAX_RECORD_BYTES];

    _Alignas(CACHE_LINE) _Atomic uint32_t answered;
    _Atomic uint32_t text_size;
    struct error error;

    _Alignas(CACHE_LINE) _Atomic bool sandbox_asleep;
    _Alignas(CACHE_LINE) _Atomic bool daemon_asleep;

    _Alignas(CACHE_LINE) uint8_t copied[MAX_COPY_BYTES];

    /* With room to spare, since a write that would pass the end is lost whole. */
    _Alignas(CACHE_LINE) char text[2 * MAX_KERNEL_OUTPUT_BYTES];
};
