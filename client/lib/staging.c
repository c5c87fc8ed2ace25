/* Making shared memory, and offering it to the daemon. */
#include "client/lib/staging.h"

#include "client/lib/connection.h"
#include "client/lib/descriptors.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

enum {
    MIN_STAGING_BYTES = 32 << 10,
};

void *shared_memory_new(size_t size, int *memfd, struct error *error) {
    /* Touching more than the machine has would end in the OOM killer, not in an error. */
    uint64_t installed = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    if (size > installed) {
        error_format(error, GPUOPS_NO_MEMORY, "cannot share %s: this machine has %s of memory",
                     size_text(size).text, size_text(installed).text);
        return NULL;
    }
    void *memory = MAP_FAILED;
    descriptors_begin();
    int descriptor = memfd_create("gpuops", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    descriptors_end();
    if (descriptor >= 0 && !ftruncate(descriptor, (off_t)size) &&
        !fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, descriptor, 0);
    if (memory == MAP_FAILED) {
        error_format(error, errno == EMFILE ? GPUOPS_LIMIT : GPUOPS_NO_MEMORY,
                     "cannot make %s of shared memory: %s", size_text(size).text, strerror(errno));
        close_fd(&descriptor);
        return NULL;
    }
    *memfd = descriptor;
    return memory;
}

static bool can_offer(const gpuops_connection *connection) {
    return channel_has_room(&connection->channel) && channel_is_flushed(&connection->channel);
}

static void *offer(gpuops_connection *connection, const Gpuops__Request *request, size_t size,
                   reply_handler *handler) {
    struct error ignored;
    int memfd;
    void *memory = shared_memory_new(size, &memfd, &ignored);
    if (!memory)
        return NULL;
    madvise(memory, size, MADV_DONTFORK);
    struct pending *pending = channel_post(&connection->channel, request, memfd, &ignored);
    close(memfd);
    if (!pending) {
        munmap(memory, size);
        return NULL;
    }
    pending->handler = handler;
    return memory;
}

static void lane_answered(gpuops_connection *connection, const struct pending *pending,
                          const Gpuops__Reply *reply) {
    (void)pending;
    if (reply->status == GPUOPS__STATUS__OK)
        connection->channel.lane = connection->offered_lane;
    else
        munmap(connection->offered_lane, LANE_MAPPED_BYTES);
    connection->offered_lane = NULL;
}

void lane_offer(gpuops_connection *connection) {
    if (connection->lane_tried || !can_offer(connection))
        return;
    Gpuops__OpenLane open_lane = GPUOPS__OPEN_LANE__INIT;
    open_lane.layout = LANE_LAYOUT;
    connection->lane_tried = true;
    connection->offered_lane = offer(connection, REQUEST(OPEN_LANE, open_lane, &open_lane),
                                     LANE_MAPPED_BYTES, lane_answered);
}

static void staging_answered(gpuops_connection *connection, const struct pending *pending,
                             const Gpuops__Reply *reply) {
    (void)pending;
    struct staging *staging = &connection->staging;
    if (reply->status == GPUOPS__STATUS__OK) {
        if (staging->memory) {
            connection_release(connection, staging->region);
            munmap(staging->memory, staging->size);
        }
        staging->memory = staging->offered;
        staging->size = staging->offered_size;
        staging->region = reply->handle;
    } else {
        munmap(staging->offered, staging->offered_size);
        staging->refused = true;
    }
    staging->offered = NULL;
}

void staging_grow(gpuops_connection *connection, size_t size) {
    struct staging *staging = &connection->staging;
    staging->wanted = MIN(MAX(staging->wanted, size), (size_t)MAX_STAGING_BYTES);
    if (staging->wanted <= staging->size || staging->refused || staging->offered || staging->head ||
        !can_offer(connection))
        return;
    for (size = MIN_STAGING_BYTES; size < staging->wanted;)
        size *= 2;
    Gpuops__AddRegion add_region = GPUOPS__ADD_REGION__INIT;
    staging->offered_size = size;
    staging->offered =
        offer(connection, REQUEST(ADD_REGION, add_region, &add_region), size, staging_answered);
    staging->refused = !staging->offered;
}

bool staging_find(const struct staging *staging, size_t size, struct staging_block *block) {
    if (size > staging->size || staging->offered)
        return false;
    uint64_t start = staging->head;
    block->offset = start & (staging->size - 1);
    if (block->offset + size > staging->size) {
        start += staging->size - block->offset;
        block->offset = 0;
    }
    block->end = start + size;
    return block->end - staging->tail <= staging->size;
}

void staging_release(struct staging *staging, uint64_t end) {
    staging->tail = end;
    if (staging->tail == staging->head)
        staging->tail = staging->head = 0;
}

void staging_free(struct staging *staging) {
    if (staging->memory)
        munmap(staging->memory, staging->size);
    if (staging->offered)
        munmap(staging->offered, staging->offered_size);
    *staging = (struct staging){0};
}
