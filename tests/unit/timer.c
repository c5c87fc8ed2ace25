/* A timer that libevent has no memory for. */
#include "server/base/timer.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <sys/eventfd.h>

#include <cmocka.h>

enum {
    MOST_FIRINGS = 1000,
    TURNS = 4
};

static bool out_of_memory;
static int firings, firings_before_reading;
static struct event *timer;

static void *scarce_realloc(void *old, size_t size) {
    return out_of_memory ? NULL : realloc(old, size);
}

static void set_again(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what, (void)context;
    if (++firings < MOST_FIRINGS)
        timer_set(timer, SECOND);
}

static void note_reading(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what, (void)context;
    firings_before_reading = firings;
}

static void it_fires_and_leaves_descriptors_their_turn(void **state) {
    (void)state;
    event_set_mem_functions(malloc, scarce_realloc, free);
    struct event_base *events = event_base_new();
    int fd = eventfd(0, EFD_CLOEXEC);
    struct event *reader = event_new(events, fd, EV_READ, note_reading, NULL);
    assert_int_equal(event_add(reader, NULL), 0);
    timer = evtimer_new(events, set_again, NULL);

    out_of_memory = true;
    timer_set(timer, SECOND);
    event_base_loop(events, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    assert_int_equal(eventfd_write(fd, 1), 0);
    for (int turn = 1; turn < TURNS; turn++)
        event_base_loop(events, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    assert_in_range(firings_before_reading, 1, TURNS);

    event_free(timer);
    event_free(reader);
    event_base_free(events);
    close(fd);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_fires_and_leaves_descriptors_their_turn),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
