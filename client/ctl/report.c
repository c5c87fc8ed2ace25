/* The verbs that show one of the daemon's topics: status, ops, ls, clients and metrics. */
#include "client/ctl/listing.h"
#include "client/ctl/session.h"
#include "client/ctl/verbs.h"

#include <string.h>

static void report(const json_t *topic, void (*print)(const json_t *)) {
    (option_text(OPTION_JSON) ? print_json : print)(topic);
}

static void print_status(const json_t *status) {
    const json_t *memory = json_object_get(status, "memory");
#define TEXT(key) field_text(status, key, STYLE_TEXT).text
#define BYTES(key) field_text(memory, key, STYLE_BYTES).text
    printf("socket   %s\n", TEXT("socket"));
    printf("daemon   release %s, pid %s, up %s s\n", TEXT("release"), TEXT("pid"),
           TEXT("uptime_seconds"));
    printf("backend  %s (%s)\n", TEXT("backend"), TEXT("backend_reason"));
    printf("device   %s (%s)\n", TEXT("device"), TEXT("uuid"));
    printf("memory   %s used of a pool of %s; %s free of %s; %s pinned\n", BYTES("used"),
           BYTES("pool"), BYTES("free"), BYTES("total"), BYTES("pinned"));
    const json_t *disk = json_object_get(status, "disk");
    if (json_string_length(json_object_get(disk, "folder")))
        printf("disk     %s for %s; %s of %s names unsaved; %s names not loaded\n",
               field_text(disk, "used", STYLE_BYTES).text,
               field_text(disk, "folder", STYLE_TEXT).text,
               field_text(disk, "unsaved_bytes", STYLE_BYTES).text,
               field_text(disk, "unsaved_names", STYLE_COUNT).text,
               field_text(disk, "unloaded_names", STYLE_COUNT).text);
    else
        printf("disk     nothing is saved\n");
    printf("clients  %s, with %s named arrays and %s sandboxes\n", TEXT("clients"),
           TEXT("named_arrays"), TEXT("sandboxes"));
    if (json_is_true(json_object_get(status, "parked")))
        printf("parked   yes, until a request needs the device\n");
    else if (json_string_length(json_object_get(status, "parking_obstacle")))
        printf("parked   no, because %s\n", TEXT("parking_obstacle"));
    printf("health   %s\n", TEXT("health"));
#undef TEXT
#undef BYTES
}

void verb_status(struct words operands) {
    (void)operands;
    json_auto_t *status = query("status");
    json_object_set_new(status, "socket", json_string(gpuops_socket_path(connection())));
    report(status, print_status);
    if (!json_is_true(json_object_get(status, "healthy")))
        die(EXIT_FAILURE, "the daemon is unhealthy: %s",
            field_text(status, "health", STYLE_TEXT).text);
}

static void print_ops(const json_t *ops) {
    size_t index;
    const json_t *op;
    json_array_foreach (ops, index, op)
        printf("%-40s  %s\n", field_text(op, "signature", STYLE_TEXT).text,
               field_text(op, "summary", STYLE_TEXT).text);
}

void verb_ops(struct words operands) {
    (void)operands;
    json_auto_t *ops = query("ops");
    report(ops, print_ops);
}

static void print_arrays(const json_t *arrays) {
    static const struct column columns[] = {
        {"NAME", "name", STYLE_TEXT},
        {"DTYPE", "dtype", STYLE_TEXT},
        {"SHAPE", "shape", STYLE_SHAPE},
        {"SIZE", "bytes", STYLE_BYTES},
        {"OWNER", "owner", STYLE_TEXT},
        {"SHARING", "sharing", STYLE_TEXT},
        {"GENERATION", "generation", STYLE_COUNT},
        {"KIND", "kind", STYLE_TEXT},
        {"STATE", "state", STYLE_TEXT},
        {0},
    };
    listing_print(stdout, columns, arrays);
}

void verb_ls(struct words operands) {
    (void)operands;
    json_auto_t *arrays = query(option_text(OPTION_ALL) ? "all-arrays" : "arrays");
    report(arrays, print_arrays);
}

static void print_clients(const json_t *topic) {
    static const struct column users[] = {
        {"USER", "user", STYLE_TEXT},
        {"UID", "uid", STYLE_COUNT},
        {"CONNECTIONS", "connections", STYLE_COUNT},
        {"DEVICE", "device_bytes", STYLE_BYTES},
        {"PINNED", "pinned_bytes", STYLE_BYTES},
        {"NAMES", "names", STYLE_COUNT},
        {"GPU SECONDS", "gpu_seconds", STYLE_REAL},
        {0},
    };
    static const struct column clients[] = {
        {"PID", "pid", STYLE_COUNT},
        {"UID", "uid", STYLE_COUNT},
        {"LANE", "lane", STYLE_TEXT},
        {"JOBS", "jobs", STYLE_COUNT},
        {"WAITING FOR", "waiting_for", STYLE_TEXT},
        {"REQUESTS", "requests", STYLE_COUNT},
        {"DEVICE", "device_bytes", STYLE_BYTES},
        {"PINNED", "pinned_bytes", STYLE_BYTES},
        {"GPU SECONDS", "gpu_seconds", STYLE_REAL},
        {"LABEL", "label", STYLE_TEXT},
        {0},
    };
    listing_print(stdout, users, json_object_get(topic, "users"));
    const json_t *totals = json_object_get(topic, "totals");
    printf("all users: %s connections, %s device, %s pinned, %s names, %s GPU seconds\n",
           field_text(totals, "connections", STYLE_COUNT).text,
           field_text(totals, "device_bytes", STYLE_BYTES).text,
           field_text(totals, "pinned_bytes", STYLE_BYTES).text,
           field_text(totals, "names", STYLE_COUNT).text,
           field_text(totals, "gpu_seconds", STYLE_REAL).text);
    putchar('\n');
    listing_print(stdout, clients, json_object_get(topic, "clients"));
}

void verb_clients(struct words operands) {
    (void)operands;
    json_auto_t *clients = query("clients");
    report(clients, print_clients);
}

static void print_metric_heading(const char *name, const json_t *metric, const char *type) {
    printf("# HELP %s %s\n# TYPE %s %s\n", name, field_text(metric, "help", STYLE_TEXT).text, name,
           type);
}

static void print_values(json_t *metrics, const char *label, const char *type, const char *suffix) {
    const char *key;
    json_t *metric;
    json_object_foreach (metrics, key, metric) {
        const char *name = text_of("gpuops_%s%s", key, suffix);
        print_metric_heading(name, metric, type);
        printf("%s{%s} %.15g\n", name, label, json_number_value(json_object_get(metric, "value")));
    }
}

static void print_histogram(const char *name, const char *label, const json_t *histogram) {
    print_metric_heading(name, histogram, "histogram");
    const json_t *counts = json_object_get(histogram, "counts"), *count;
    json_int_t total = 0;
    size_t index;
    json_array_foreach (counts, index, count) {
        const json_t *bound = json_array_get(json_object_get(histogram, "bounds"), index);
        total += (json_int_t)json_number_value(count);
        printf("%s_bucket{%s,le=\"%s\"} %lld\n", name, label,
               bound ? text_of("%.12g", json_number_value(bound)) : "+Inf", total);
    }
    printf("%s_sum{%s} %.15g\n%s_count{%s} %lld\n", name, label,
           json_number_value(json_object_get(histogram, "sum")), name, label, total);
}

static void print_metrics(const json_t *metrics) {
    /* So that several daemons' metrics can go to one collector. */
    const char *label = text_of("device=\"%s\"", field_text(metrics, "device", STYLE_TEXT).text);
    print_values(json_object_get(metrics, "counters"), label, "counter", "_total");
    print_values(json_object_get(metrics, "gauges"), label, "gauge", "");
    const char *key;
    json_t *histograms = json_object_get(metrics, "histograms"), *histogram;
    json_object_foreach (histograms, key, histogram)
        print_histogram(text_of("gpuops_%s", key), label, histogram);
}

void verb_metrics(struct words operands) {
    (void)operands;
    json_auto_t *metrics = query("metrics");
    report(metrics, print_metrics);
}
