/* The shares' windows for sandboxes, on a made-up clock and a model of a device with two contexts.
 */
#include "server/engine/shares.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum {
    /* In microseconds, as an H100 has shown them. */
    SWITCH = 140,
    SMALL_JOB = 12,
    ROUND_TRIP = 14,
    DURATION = 200000,
};

/* A client that has one job at a time. */
struct party {
    struct account account;
    struct job_queue connection;
    struct run_queue queue;
    struct job job;
    enum {
        AWAY,
        QUEUED,
        LAUNCHED
    } state;
    uint64_t length, pause, due, arrived;
    uint64_t jobs, quick_jobs, longest_queued;
};

static void advance(struct party *party, uint64_t now) {
    if (party->state == AWAY && now >= party->due) {
        shares_enter(&party->queue, &party->job);
        shares_enqueue(&party->job);
        party->state = QUEUED;
        party->arrived = now;
    }
    shares_update(party->queue.shares);
    if (party->state != QUEUED || !shares_next(&party->queue))
        return;
    shares_dequeue(&party->job);
    if (party->queue.class == JOBS_ISOLATED)
        shares_launched(&party->job, 0);
    party->state = LAUNCHED;
    party->longest_queued = MAX(party->longest_queued, now - party->arrived);
}

static void finish(struct party *party, uint64_t now) {
    if (party->queue.class == JOBS_ISOLATED)
        shares_completed(&party->job, 0);
    shares_record(&party->job, party->length * MICROSECOND);
    shares_leave(&party->job);
    party->state = AWAY;
    party->due = now + party->pause;
    party->jobs++;
    party->quick_jobs += now - party->arrived < 200;
}

/* parties[0] launches kernels of 100 us, and parties[1] sends small jobs. */
static void simulate(struct party parties[2], uint64_t small_jobs_pause) {
    uint64_t now_ns = 0, ends = 0;
    struct shares shares;
    shares_init(&shares, &now_ns);
    parties[0] = (struct party){.queue.class = JOBS_ISOLATED, .length = 100, .pause = ROUND_TRIP};
    parties[1] = (struct party){.length = SMALL_JOB, .pause = small_jobs_pause};
    for (uid_t uid = 0; uid < 2; uid++) {
        struct party *party = &parties[uid];
        party->connection.account = &party->account;
        party->connection.share = share_of(&shares, uid);
        party->job.queue = &party->connection;
        party->queue.shares = &shares;
        list_init(&party->queue.admitted);
    }
    struct party *running = NULL, *last = parties;
    for (uint64_t now = 0; now < DURATION; now++) {
        now_ns = SECOND + now * MICROSECOND;
        if (running && now >= ends) {
            finish(running, now);
            running = NULL;
        }
        for (struct party *party = parties; party < parties + 2; party++) {
            advance(party, now);
            if (running || party->state != LAUNCHED)
                continue;
            ends = now + party->length + (party == last ? 0 : SWITCH);
            running = last = party;
        }
    }
    shares_free(&shares);
}

static void steady_small_jobs_alternate_with_a_sandbox(void **state) {
    (void)state;
    struct party parties[2];
    simulate(parties, 2);
    assert_in_range(parties[0].jobs * parties[0].length, DURATION * 45 / 100, DURATION * 75 / 100);
    assert_true(parties[1].quick_jobs > parties[1].jobs * 9 / 10);
    assert_in_range(parties[1].longest_queued, 1, 2500);
}

static void an_occasional_small_job_is_not_held(void **state) {
    (void)state;
    struct party parties[2];
    simulate(parties, 1000);
    assert_true(parties[1].jobs > 100);
    assert_int_equal(parties[0].longest_queued + parties[1].longest_queued, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steady_small_jobs_alternate_with_a_sandbox),
        cmocka_unit_test(an_occasional_small_job_is_not_held),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
