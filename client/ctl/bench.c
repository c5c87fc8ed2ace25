/* bench: client processes that start together, each with one request at a time. */
#include "client/ctl/listing.h"
#include "client/ctl/session.h"
#include "client/ctl/verbs.h"
#include "client/ctl/workload.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum {
    MAX_CLIENTS = 1024,
    /* Each power of two of nanoseconds has 128 buckets, so a percentile is right to 0.4%. */
    FINE_BITS = 7,
    BUCKET_COUNT = (64 - FINE_BITS + 1) << FINE_BITS,
    SPIN_NS = 60 * MICROSECOND,
};

struct tally {
    uint64_t requests, unsent, slowest;
    uint64_t buckets[BUCKET_COUNT];
};

/* In memory that all the processes share. */
struct run {
    const struct workload *workload;
    pid_t parent;
    unsigned clients;
    double gap; /* nanoseconds between arrivals; 0 for no fixed rate */
    uint64_t begin, start, end;
    atomic_uint ready;
    atomic_flag failed;
    struct tally tallies[];
};

static struct run *run;

static size_t bucket_of(uint64_t latency) {
    int shift = MAX(0, 63 - FINE_BITS - __builtin_clzll(latency | 1));
    return ((size_t)shift << FINE_BITS) + (latency >> shift);
}

static double bucket_middle(size_t bucket) {
    int shift = MAX(0, (int)(bucket >> FINE_BITS) - 1);
    return ldexp((double)(bucket - ((size_t)shift << FINE_BITS)) + 0.5, shift);
}

/* Waking is slow, and would count as latency, so the last stretch is spun. */
static void wait_until(uint64_t due, uint64_t spin) {
    struct timespec wake = {(time_t)((due - spin) / SECOND), (long)((due - spin) % SECOND)};
    for (uint64_t now; (now = now_ns()) < due;)
        if (now + spin < due)
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake, NULL);
}

static uint64_t due_time(unsigned client, uint64_t number) {
    return run->begin + (uint64_t)(run->gap * (double)(number * run->clients + client));
}

/* The request that outlasts the run counts for latency, though not for the rate. */
static void send_requests(unsigned client) {
    struct tally *tally = &run->tallies[client];
    void (*request)(uint64_t) = run->workload->request;
    const uint64_t start = run->start, end = run->end;
    const uint64_t spin = option_text(OPTION_NO_SPIN) ? 0 : SPIN_NS;
    const bool paced = run->gap > 0;
    wait_until(run->begin, 0);
    uint64_t number = 0;
    for (uint64_t now = now_ns(); now < end; number++) {
        uint64_t due = paced ? due_time(client, number) : now;
        if (due >= end)
            break;
        if (due > now)
            wait_until(due, spin);
        request(number + 1);
        now = now_ns();
        if (now >= start) {
            tally->requests += now < end;
            tally->buckets[bucket_of(now - due)]++;
            tally->slowest = MAX(tally->slowest, now - due);
        }
    }
    if (paced && due_time(client, number) < end)
        tally->unsent = (uint64_t)ceil((end - due_time(client, number)) / run->gap / run->clients);
}

/* Clients tend to fail alike, so only the first says why. The parent then ends the others. */
static void let_first_failure_speak(void) {
    while (atomic_flag_test_and_set(&run->failed))
        pause();
}

static _Noreturn void be_client(unsigned client, int gate) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != run->parent)
        _exit(EXIT_FAILURE);
    prctl(PR_SET_TIMERSLACK, 1);
    before_dying(let_first_failure_speak);
    run->workload->prepare(client);
    run->workload->request(0);
    run->ready++;
    char nothing;
    if (read(gate, &nothing, 1) < 0)
        die(EXIT_FAILURE, "cannot wait for the start: %s", strerror(errno));
    send_requests(client);
    if (run->workload->finish) {
        wait_until(run->end, 0);
        run->workload->finish();
    }
    _exit(EXIT_SUCCESS);
}

static void reap_client(int flags) {
    int status;
    if (waitpid(-1, &status, flags) <= 0)
        return;
    if (WIFSIGNALED(status))
        die(EXIT_FAILURE, "a client process ended: %s", strsignal(WTERMSIG(status)));
    if (WEXITSTATUS(status))
        _exit(WEXITSTATUS(status));
}

static void run_clients(double warmup, double seconds) {
    int gate[2];
    signal(SIGCHLD, SIG_DFL);
    if (pipe(gate) != 0)
        die(EXIT_FAILURE, "cannot make a pipe: %s", strerror(errno));
    for (unsigned client = 0; client < run->clients; client++) {
        pid_t pid = fork();
        if (pid < 0)
            die(EXIT_FAILURE, "cannot start client process %u: %s", client, strerror(errno));
        if (pid == 0) {
            close(gate[1]);
            be_client(client, gate[0]);
        }
    }
    for (; run->ready < run->clients; usleep(1000))
        reap_client(WNOHANG);
    run->begin = now_ns() + 5 * MILLISECOND + run->clients * 50 * MICROSECOND;
    run->start = run->begin + (uint64_t)(warmup * SECOND);
    run->end = run->start + (uint64_t)(seconds * SECOND);
    close(gate[1]);
    for (unsigned client = 0; client < run->clients; client++)
        reap_client(0);
    close(gate[0]);
}

static double percentile_us(const struct tally *tally, double share) {
    uint64_t total = 0, seen = 0;
    for (size_t bucket = 0; bucket < BUCKET_COUNT; bucket++)
        total += tally->buckets[bucket];
    size_t bucket = 0;
    while ((double)(seen += tally->buckets[bucket]) < share * (double)total)
        bucket++;
    return round(fmin(bucket_middle(bucket), (double)tally->slowest)) / MICROSECOND;
}

static json_t *summarise(double seconds) {
    struct tally *all = allocate(1, sizeof *all);
    uint64_t least = UINT64_MAX, most = 0;
    for (const struct tally *tally = run->tallies; tally < run->tallies + run->clients; tally++) {
        all->requests += tally->requests;
        all->unsent += tally->unsent;
        all->slowest = MAX(all->slowest, tally->slowest);
        least = MIN(least, tally->requests);
        most = MAX(most, tally->requests);
        for (size_t bucket = 0; bucket <= bucket_of(tally->slowest); bucket++)
            all->buckets[bucket] += tally->buckets[bucket];
    }
    return json_pack("{ss si sf sI sf sf sf sf sI sI sI}", "operation", run->workload->name,
                     "clients", (int)run->clients, "seconds", seconds, "requests",
                     (json_int_t)all->requests, "rate", (double)all->requests / seconds, "p50_us",
                     percentile_us(all, 0.5), "p99_us", percentile_us(all, 0.99), "max_us",
                     (double)all->slowest / MICROSECOND, "least_requests", (json_int_t)least,
                     "most_requests", (json_int_t)most, "unsent", (json_int_t)all->unsent);
}

static void print_summary(json_t *summary) {
    static const struct column columns[] = {
        {"OPERATION", "operation", STYLE_TEXT},   {"CLIENTS", "clients", STYLE_COUNT},
        {"REQ/S", "rate", STYLE_COUNT},           {"P50 US", "p50_us", STYLE_REAL},
        {"P99 US", "p99_us", STYLE_REAL},         {"MAX US", "max_us", STYLE_REAL},
        {"LEAST", "least_requests", STYLE_COUNT}, {"MOST", "most_requests", STYLE_COUNT},
        {"UNSENT", "unsent", STYLE_COUNT},        {0},
    };
    json_auto_t *rows = json_pack("[O]", summary);
    listing_print(stdout, columns, rows);
}

static const struct workload *find_workload(const char *name) {
    static const struct workload *const workloads[] = {
        &add_workload,    &scale_workload,   &connect_workload, &elementwise_workload,
        &search_workload, &records_workload, &eval_workload};
    for (size_t i = 0; i < COUNT_OF(workloads); i++)
        if (!strcmp(workloads[i]->name, name))
            return workloads[i];
    die(EXIT_USAGE,
        "bench runs add, scale, connect, elementwise, search, records or eval, not \"%s\"", name);
}

void verb_bench(struct words operands) {
    size_t named = operands.count > 0;
    const struct workload *workload = named ? find_workload(operands.items[0]) : &add_workload;
    workload->configure((struct words){operands.items + named, operands.count - named});
    unsigned clients = (unsigned)option_count(OPTION_CLIENTS, 1, MAX_CLIENTS, 1);
    double seconds = option_real(OPTION_DURATION, 0.001, 1e6, 3);
    double warmup = option_real(OPTION_WARMUP, 0, 1e6, 0.3);
    double gap = SECOND / option_real(OPTION_RATE, 0.001, 1e9, INFINITY);

    size_t size = sizeof *run + clients * sizeof(struct tally);
    run = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (run == MAP_FAILED)
        die(EXIT_FAILURE, "out of memory");
    run->workload = workload;
    run->parent = getpid();
    run->clients = clients;
    run->gap = gap;
    run_clients(warmup, seconds);

    json_auto_t *summary = summarise(seconds);
    if (!summary)
        die(EXIT_FAILURE, "out of memory");
    option_text(OPTION_JSON) ? print_json(summary) : print_summary(summary);
    munmap(run, size);
}
