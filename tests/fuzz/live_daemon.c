/* A whole daemon inside a fuzz target. */
#include "tests/fuzz/live_daemon.h"

#include "proto/frame.h"
#include "server/base/counters.h"
#include "server/base/log.h"
#include "server/catalog/catalog.h"
#include "server/net/net.h"
#include "server/requests/request.h"
#include "server/service/config.h"
#include "server/service/startup.h"
#include "tests/fuzz/fuzz.h"

#include <fcntl.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

static const uint64_t PATIENCE_NS = 20 * MILLISECOND;

static struct settings settings;
static struct server server;
static struct net net;
static int client = -1;
static uint32_t last_id;
static struct lane *lane;

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    struct error error;
    REQUIRE(config_load(NULL, &settings, &error));
    settings.quota[RESOURCE_DEVICE] = 32 << 20;
    settings.quota[RESOURCE_NAMES] = 4;
    settings.cache_folder[0] = '\0';
    server.settings = &settings;
    log_set_level(LOG_ERR);
    REQUIRE(startup_process(&server.events, &error));
    REQUIRE(backend_open("cpu", NULL, false, &server.backend, &error));
    REQUIRE(server_open(&server, &error));
    REQUIRE(catalog_restore(server.catalog, NULL, 0));
    REQUIRE(net_open(&net, &server, -1, &error));
    return 0;
}

static bool turn(void) {
    static char replies[1 << 16];
    server.engine.now_ns = now_ns();
    event_base_loop(server.events, EVLOOP_NONBLOCK | EVLOOP_ONCE);
    bool worked = net_turn(&net);
    worked |= engine_turn(&server.engine);
    worked |= client >= 0 && recv(client, replies, sizeof replies, MSG_DONTWAIT) > 0;
    if (!worked)
        sched_yield();
    return worked || engine_is_busy(&server.engine);
}

void live_settle(void) {
    uint64_t end = now_ns() + PATIENCE_NS;
    while (turn() && now_ns() < end)
        continue;
}

static void send_all(const uint8_t *bytes, size_t size, int descriptor) {
    while (size) {
        ssize_t sent = frame_send(client, bytes, size, descriptor);
        if (sent <= 0)
            return;
        bytes += sent;
        size -= (size_t)sent;
        descriptor = -1;
    }
}

void live_send(const void *bytes, size_t size) {
    send_all(bytes, size, -1);
}

void live_send_request(uint32_t id, const uint8_t *message, size_t size, int descriptor) {
    struct frame_header header = {(uint32_t)size, id, descriptor >= 0 ? FRAME_DESCRIPTOR : 0};
    send_all((const uint8_t *)&header, sizeof header, descriptor);
    send_all(message, size, -1);
}

static void call(Gpuops__Request__KindCase kind, void *body, int descriptor) {
    uint8_t bytes[256];
    Gpuops__Request request = GPUOPS__REQUEST__INIT;
    request.kind_case = kind;
    request.run = body;
    uint64_t answered = counters.requests, errors = counters.request_errors;
    live_send_request(++last_id, bytes, gpuops__request__pack(&request, bytes), descriptor);
    while (counters.requests == answered)
        turn();
    REQUIRE(counters.request_errors == errors);
}

static int sealed_memory(void) {
    int fd = memfd_create("fuzz", MFD_ALLOW_SEALING);
    REQUIRE(!ftruncate(fd, LIVE_REGION_BYTES));
    REQUIRE(!fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW));
    return fd;
}

uint32_t live_connect(void) {
    int ends[2];
    REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
    client = ends[0];
    last_id = 0;
    net_adopt(&net, ends[1]);

    Gpuops__Hello hello = GPUOPS__HELLO__INIT;
    hello.protocol = PROTOCOL_VERSION;
    call(GPUOPS__REQUEST__KIND_HELLO, &hello, -1);
    CLEANUP(close_fd) int region = sealed_memory();
    call(GPUOPS__REQUEST__KIND_ADD_REGION, &(Gpuops__AddRegion)GPUOPS__ADD_REGION__INIT, region);
    Gpuops__NewArray array = GPUOPS__NEW_ARRAY__INIT;
    array.dtype = GPUOPS__DTYPE__F32;
    array.n_shape = 2;
    array.shape = (int64_t[]){4, 4};
    call(GPUOPS__REQUEST__KIND_NEW_ARRAY, &array, -1);
    Gpuops__Prepare prepare = GPUOPS__PREPARE__INIT;
    prepare.expression = "x + 1";
    call(GPUOPS__REQUEST__KIND_PREPARE, &prepare, -1);
    return last_id + 1;
}

struct lane *live_open_lane(void) {
    CLEANUP(close_fd) int memory = sealed_memory();
    lane = mmap(NULL, sizeof *lane, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    REQUIRE(lane != MAP_FAILED);
    Gpuops__OpenLane open_lane = GPUOPS__OPEN_LANE__INIT;
    open_lane.layout = LANE_LAYOUT;
    call(GPUOPS__REQUEST__KIND_OPEN_LANE, &open_lane, memory);
    return lane;
}

void live_disconnect(void) {
    close_fd(&client);
    if (lane)
        munmap(lane, sizeof *lane);
    lane = NULL;
    while (turn() || !list_is_empty(&server.clients))
        continue;
    const struct allocator *allocator = &server.allocator;
    REQUIRE(!server.engine.fatal_error.status && !server.engine.job_count);
    REQUIRE(!allocator->used[RESOURCE_PINNED] && !allocator->accounts->staged_bytes);
    if (allocator->used[RESOURCE_NAMES]) {
        struct error error;
        catalog_close(server.catalog);
        REQUIRE(catalog_open(&server.allocator, &server.catalog, &error));
        REQUIRE(catalog_restore(server.catalog, NULL, 0));
    }
    REQUIRE(allocator->used[RESOURCE_DEVICE] == allocator->idle_bytes);
}
