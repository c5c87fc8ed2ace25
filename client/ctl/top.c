/* top: what each client did between two samples. Without a terminal, it prints one such frame. */
#include "client/ctl/listing.h"
#include "client/ctl/session.h"
#include "client/ctl/verbs.h"

#include <curses.h>
#include <locale.h>
#include <string.h>

struct sample {
    json_t *topic;
    uint64_t time;
};

static struct sample take_sample(void) {
    json_t *topic = query("clients");
    return (struct sample){topic, now_ns()};
}

static double number_in(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static const json_t *find_client(const json_t *clients, const json_t *wanted) {
    size_t index;
    const json_t *client;
    json_array_foreach (clients, index, client)
        if (number_in(client, "id") == number_in(wanted, "id") &&
            number_in(client, "pid") == number_in(wanted, "pid"))
            return client;
    return NULL;
}

static void add_rates(json_t *client, const json_t *before, double seconds) {
#define GROWTH(key) (number_in(client, key) - number_in(before, key))
    double requests = GROWTH("requests");
    json_object_set_new(client, "rate", json_real(requests / seconds));
    json_object_set_new(client, "gpu_percent", json_real(100 * GROWTH("gpu_seconds") / seconds));
    json_object_set_new(client, "latency_us",
                        requests > 0 ? json_real(1e6 * GROWTH("request_seconds") / requests)
                                     : json_null());
    double batched = GROWTH("batched_jobs");
    json_object_set_new(client, "batch_size",
                        batched > 0 ? json_real(GROWTH("batch_size_sum") / batched) : json_null());
#undef GROWTH
}

static bool is_busier(const json_t *a, const json_t *b) {
    double lead = number_in(a, "gpu_percent") - number_in(b, "gpu_percent");
    return lead > 0 || (lead == 0 && number_in(a, "rate") > number_in(b, "rate"));
}

/* Takes the next sample. Gives its clients with their rates, the busiest first. */
static json_t *advance(struct sample *last) {
    struct sample next = take_sample();
    double seconds = (double)(next.time - last->time) / SECOND;
    json_t *sorted = json_array(), *clients = json_object_get(next.topic, "clients"), *client;
    size_t index;
    json_array_foreach (clients, index, client) {
        add_rates(client, find_client(json_object_get(last->topic, "clients"), client), seconds);
        size_t place = index;
        while (place && is_busier(client, json_array_get(sorted, place - 1)))
            place--;
        if (json_array_insert(sorted, place, client) != 0)
            die(EXIT_FAILURE, "out of memory");
    }
    add_rates(json_object_get(next.topic, "totals"), json_object_get(last->topic, "totals"),
              seconds);
    json_decref(last->topic);
    *last = next;
    return sorted;
}

static void print_frame(FILE *file, const struct sample *sample, const json_t *clients) {
    static const struct column columns[] = {
        {"PID", "pid", STYLE_COUNT},
        {"UID", "uid", STYLE_COUNT},
        {"REQ/S", "rate", STYLE_COUNT},
        {"LATENCY US", "latency_us", STYLE_COUNT},
        {"BATCH", "batch_size", STYLE_COUNT},
        {"GPU%", "gpu_percent", STYLE_COUNT},
        {"GPU S", "gpu_seconds", STYLE_REAL},
        {"DEVICE", "device_bytes", STYLE_BYTES},
        {"PINNED", "pinned_bytes", STYLE_BYTES},
        {"JOBS", "jobs", STYLE_COUNT},
        {"LABEL", "label", STYLE_TEXT},
        {0},
    };
    const json_t *totals = json_object_get(sample->topic, "totals");
    json_auto_t *status = query("status");
    const json_t *memory = json_object_get(status, "memory");
    fprintf(file, "%s: %s\n%.0f clients, %.0f requests/s, GPU %.0f%%, memory %s of %s\n\n",
            field_text(status, "device", STYLE_TEXT).text,
            field_text(status, "health", STYLE_TEXT).text, number_in(totals, "connections"),
            number_in(totals, "rate"), number_in(totals, "gpu_percent"),
            field_text(memory, "used", STYLE_BYTES).text,
            field_text(memory, "total", STYLE_BYTES).text);
    listing_print(file, columns, clients);
}

static void draw_frame(const struct sample *sample, const json_t *clients) {
    CLEANUP(free_pointer) char *frame = NULL;
    size_t size;
    FILE *file = open_memstream(&frame, &size);
    if (!file)
        die(EXIT_FAILURE, "out of memory");
    print_frame(file, sample, clients);
    fclose(file);
    erase();
    char *rest = frame;
    for (int line = 0; rest && line < LINES - 1; line++)
        mvaddnstr(line, 0, strsep(&rest, "\n"), COLS);
    mvaddstr(LINES - 1, 0, "q quits");
    refresh();
}

static void leave_screen(void) {
    endwin();
}

static void watch(struct sample *last, int interval_ms) {
    setlocale(LC_CTYPE, "");
    SCREEN *screen = newterm(NULL, stdout, stdin);
    if (!screen)
        die(EXIT_FAILURE, "cannot use this terminal: set TERM, or pipe the output for one frame");
    before_dying(leave_screen);
    cbreak();
    noecho();
    curs_set(0);
    for (timeout(MIN(interval_ms, 200)); getch() != 'q'; timeout(interval_ms)) {
        json_auto_t *clients = advance(last);
        draw_frame(last, clients);
    }
    before_dying(NULL);
    endwin();
    delscreen(screen);
}

void verb_top(struct words operands) {
    (void)operands;
    int interval_ms = (int)(1000 * option_real(OPTION_INTERVAL, 0.05, 3600, 1));
    struct sample last = take_sample();
    bool json = option_text(OPTION_JSON);
    if (isatty(STDOUT_FILENO) && isatty(STDIN_FILENO) && !json) {
        watch(&last, interval_ms);
    } else {
        napms(interval_ms);
        json_auto_t *clients = advance(&last);
        json ? print_json(clients) : print_frame(stdout, &last, clients);
    }
    json_decref(last.topic);
}
