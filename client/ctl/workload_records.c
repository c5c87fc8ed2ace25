/* The workload that searches a collection by dot product. Each client has a few random queries. It
 * checks their first scores against the records that it gets by key, and later ones against those.
 */
#include "client/ctl/collections.h"
#include "client/ctl/evaluate.h"
#include "client/ctl/input.h"
#include "client/ctl/number.h"
#include "client/ctl/records.h"
#include "client/ctl/session.h"
#include "client/ctl/workload.h"

#include <math.h>

enum {
    QUERY_COUNT = 4,
    MAX_K = 1 << 20,
};

static const char *name;
static struct words variables;
static gpuops_search_options options;
static const gpuops_column *column;
static int64_t k;
static gpuops_value queries[QUERY_COUNT], results[2];
static float *scores, *first_scores[QUERY_COUNT];

static void configure(struct words operands) {
    if (!operands.count)
        die(EXIT_USAGE, "bench records needs the NAME of a collection");
    if (option_text(OPTION_METRIC) || option_text(OPTION_BIAS) || option_text(OPTION_PREFIX))
        die(EXIT_USAGE, "bench records measures plain dot products");
    name = input_name(operands.items[0]);
    variables = (struct words){operands.items + 1, operands.count - 1};
    k = (int64_t)option_count(OPTION_K, 1, MAX_K, 10);
}

static void search(const gpuops_value *query) {
    check(gpuops_collection_search(connection(), name, column->name, query, (uint32_t)k, results, 2,
                                   &options));
}

static void check_best(const char *query) {
    gpuops_view key = results[1].as.memory;
    key.rank--;
    key.shape++;
    gpuops_array *array;
    size_t size = dtype_size(column->dtype), width = column_element_count(column);
    char *vector = allocate(width, size);
    check(gpuops_collection_get(connection(), name, &key, &column->name, 1, NULL, &array));
    check(gpuops_array_read(array, 0, vector, width * size));
    gpuops_array_free(array);
    double dot = 0;
    for (size_t at = 0; at < width * size; at += size)
        dot += number_real(number_load(column->dtype, vector + at)) *
               number_real(number_load(column->dtype, query + at));
    if (!(fabs(scores[0] - dot) <= 1e-6 * fabs(dot)))
        die(EXIT_FAILURE, "search scored its best record %g, not %g", scores[0], dot);
}

static void prepare(unsigned client) {
    options = search_options(variables);
    gpuops_collection_info info = describe_collection(name);
    column = searched_column(name, &info);
    if (!dtype_is_float(column->dtype) || !info.length)
        die(EXIT_FAILURE, "@%s has no vectors of floats", name);
    scores = allocate(k, sizeof *scores);
    results[0] = gpuops_memory(NULL, scores, GPUOPS_F32, 1, &k);
    size_t key_bytes = column_element_count(info.columns) * dtype_size(info.columns->dtype);
    results[1] = column_value(info.columns, allocate(k, key_bytes), k);
    srand48(client);
    for (size_t i = 0; i < QUERY_COUNT; i++) {
        size_t size = dtype_size(column->dtype);
        char *elements = allocate(column->shape[0], size);
        for (int64_t at = 0; at < column->shape[0]; at++)
            number_store((struct number){NUMBER_REAL, .real = 2 * drand48() - 1}, column->dtype,
                         elements + at * size);
        queries[i] = gpuops_memory(NULL, elements, column->dtype, 1, column->shape);
        search(&queries[i]);
        if (scores[0] != -INFINITY)
            check_best(elements);
        first_scores[i] = memcpy(allocate(k, sizeof *scores), scores, k * sizeof *scores);
    }
}

static void request(uint64_t number) {
    search(&queries[number % QUERY_COUNT]);
    for (int64_t rank = 0; rank < k; rank++)
        if (scores[rank] != first_scores[number % QUERY_COUNT][rank])
            die(EXIT_FAILURE, "search gave another answer than before: did @%s change?", name);
}

const struct workload records_workload = {"records", configure, prepare, request, NULL};
