/* A whole daemon inside a fuzz target. */
#include "tests/fuzz/live_daemon.h"

#include "proto/frame.h"
#include "server/base/counters.h"
#include "server/base/log.h"
#include "server/base/workers.h"
#include "server/catalog/saver.h"
#include "server/net/net.h"
#include "server/requests/request.h"
#include "server/service/config.h"
#include "server/service/startup.h"
#include "server/service/startup_arrays.h"
#include "server/service/startup_saved.h"
#include "tests/fuzz/fuzz.h"

#include <dirent.h>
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
/* In memory, where an fsync is quick. */
static char state_folder[] = "/dev/shm/gpuops-fuzz-XXXXXX";
/* The ends of loans' sockets that a borrower has. */
static int loans[4];
static size_t loan_count;

static void empty_state_folder(void) {
    DIR *listing = opendir(state_folder);
    REQUIRE(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
}

static void remove_state_folder(void) {
    empty_state_folder();
    rmdir(state_folder);
}

static void load_names(void) {
    struct error error, failure = {0};
    REQUIRE(open_state_folder(&server, &failure) && !failure.status);
    REQUIRE(catalog_restore(server.catalog, NULL, 0));
    REQUIRE(load_saved_names(&server, &failure, &error) && !failure.status);
    open_collections(&server);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    struct error error;
    REQUIRE(config_load(NULL, &settings, &error));
    settings.quota[RESOURCE_DEVICE] = 32 << 20;
    settings.quota[RESOURCE_NAMES] = 8;
    REQUIRE(mkdtemp(state_folder) && !atexit(remove_state_folder));
    memcpy(settings.state_folder, state_folder, sizeof state_folder);
    settings.cache_folder[0] = '\0';
    server.settings = &settings;
    log_set_level(LOG_CRIT);
    REQUIRE(startup_process(&server.events, &error));
    REQUIRE(backend_open("cpu", NULL, false, &server.backend, &error));
    REQUIRE(server_open(&server, &error));
    load_names();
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
    return worked || engine_is_busy(&server.engine) || workers_are_busy();
}

/* So that a busy machine gets as far into each input. */
static uint64_t cpu_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

void live_settle(void) {
    uint64_t end = cpu_ns() + PATIENCE_NS;
    while (turn() && cpu_ns() < end)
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

static bool asks_for_loan(const uint8_t *message, size_t size) {
    Gpuops__Request *request = gpuops__request__unpack(NULL, size, message);
    bool asks = request && (request->kind_case == GPUOPS__REQUEST__KIND_BORROW ||
                            request->kind_case == GPUOPS__REQUEST__KIND_OPEN_SHARED);
    gpuops__request__free_unpacked(request, NULL);
    return asks;
}

static void end_loans(void) {
    while (loan_count)
        close(loans[--loan_count]);
}

void live_send_requests(uint32_t id, const uint8_t *data, size_t size) {
    for (const uint8_t *end = data + size; data < end;) {
        size_t length = *data++, rest = (size_t)(end - data);
        if (length == UINT8_MAX) {
            live_send(data, rest);
            break;
        }
        length = MIN(length, rest);
        int ends[2] = {-1, -1};
        if (asks_for_loan(data, length)) {
            if (loan_count == COUNT_OF(loans))
                end_loans();
            REQUIRE(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
            loans[loan_count++] = ends[0];
        }
        live_send_request(id++, data, length, ends[1]);
        close_fd(&ends[1]);
        data += length;
        /* Some requests arrive while others run, and some find the connection idle. */
        if (length % 2)
            live_settle();
    }
    live_settle();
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

/* Of all that the disk should have. The CPU backend's arrays are in host memory. */
static uint64_t digest_of_names(void) {
    uint64_t sum = 0;
    for (const struct entry *entry = server.catalog->entries; entry; entry = entry->hh.next) {
        const struct contents *it = &entry->contents;
        if (it->temporary || !it->version)
            continue;
        uint64_t seed = disk_checksum(entry->key.name, strlen(entry->key.name),
                                      it->kind << 16 | it->type.dtype << 8 | it->audience.kind);
        seed = disk_checksum(it->type.shape, it->type.rank * sizeof *it->type.shape, seed);
        sum += disk_checksum((const void *)(uintptr_t)it->version->buffer.address,
                             array_type_bytes(&it->type), seed);
    }
    return sum;
}

static void save_and_forget_names(void) {
    struct error error;
    saver_hurry(server.catalog, false);
    while (turn() || saver_is_busy(server.catalog))
        continue;
    REQUIRE(saver_finish(server.catalog, &error));
    saver_close(server.catalog);
    catalog_close(server.catalog);
    REQUIRE(catalog_open(&server.allocator, &server.catalog, &error));
}

void live_load(void (*fill)(const char *folder, void *context), void *context) {
    save_and_forget_names();
    empty_state_folder();
    if (fill)
        fill(state_folder, context);
    load_names();
}

void live_disconnect(void) {
    close_fd(&client);
    end_loans();
    if (lane)
        munmap(lane, sizeof *lane);
    lane = NULL;
    while (turn() || !list_is_empty(&server.clients) || !list_is_empty(&server.loans))
        continue;
    REQUIRE(!server.engine.fatal_error.status);
    if (server.catalog->disk.names) {
        uint64_t digest = digest_of_names();
        save_and_forget_names();
        load_names();
        REQUIRE(digest_of_names() == digest);
        live_load(NULL, NULL);
    }
    while (turn())
        continue;
    const struct allocator *allocator = &server.allocator;
    REQUIRE(!server.engine.job_count && !allocator->used[RESOURCE_NAMES]);
    REQUIRE(!allocator->used[RESOURCE_PINNED] && !allocator->accounts->staged_bytes);
    REQUIRE(allocator->used[RESOURCE_DEVICE] == allocator->idle_bytes);
    REQUIRE(!allocator->used[RESOURCE_DISK]);
}
