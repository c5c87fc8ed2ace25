/* The search workload. Each client has a few random queries of its own. It checks their first
 * answers against scores computed here, and every later answer against the first. */
#include "client/ctl/evaluate.h"
#include "client/ctl/input.h"
#include "client/ctl/number.h"
#include "client/ctl/session.h"
#include "client/ctl/workload.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum {
    QUERY_COUNT = 4,
    CHECKED_RANKS = 16,
    RIVAL_ROWS = 64,
    MAX_K = 1 << 20,
};

/* Of the largest score that vectors of those norms can have. */
#define TOLERANCE 1e-3

struct query {
    char *elements;
    gpuops_value value;
    float *scores;
    double tolerance;
};

static const char *name;
static struct words variables;
static gpuops_search_options options;
static gpuops_array *matrix;
static gpuops_dtype dtype;
static int64_t row_count, width, k;
static struct query queries[QUERY_COUNT];
static gpuops_value rows_value, results[2];
static float *scores;
static int64_t *found;
static char *row_elements;
static const bool *allowed;

static void configure(struct words operands) {
    if (!operands.count)
        die(EXIT_USAGE, "bench search needs the NAME of a matrix");
    name = input_name(operands.items[0]);
    variables = (struct words){operands.items + 1, operands.count - 1};
    k = (int64_t)option_count(OPTION_K, 1, MAX_K, 10);
}

/* Gives the score, and widens the query's tolerance to what this row needs. */
static double score_on_host(struct query *query, int64_t row) {
    size_t size = dtype_size(dtype);
    check(gpuops_array_read(matrix, row * width * size, row_elements, width * size));
    double dot = 0, row_square = 0, query_square = 0;
    for (int64_t i = 0; i < width; i++) {
        double x = number_real(number_load(dtype, row_elements + i * size));
        double q = number_real(number_load(dtype, query->elements + i * size));
        dot += x * q;
        row_square += x * x;
        query_square += q * q;
    }
    double norms = sqrt(row_square * query_square), score = dot, scale = norms;
    if (options.metric == GPUOPS_COSINE) {
        score = norms > 0 ? dot / norms : 0;
        scale = 1;
    } else if (options.metric == GPUOPS_L2) {
        score = sqrt(fmax(0, row_square + query_square - 2 * dot));
        scale = sqrt(row_square) + sqrt(query_square);
    }
    if (isfinite(scale))
        query->tolerance = fmax(query->tolerance, TOLERANCE * scale);
    return score;
}

static double lead(double score, double other) {
    return options.metric == GPUOPS_L2 ? other - score : score - other;
}

static bool is_candidate(int64_t row) {
    return row >= 0 && row < row_count && (!allowed || allowed[row]);
}

static bool was_found(int64_t row) {
    for (int64_t rank = 0; rank < k; rank++)
        if (found[rank] == row)
            return true;
    return false;
}

static bool is_close(double score, double expected, double tolerance) {
    return score == expected || fabs(score - expected) <= tolerance;
}

static void check_first_answer(struct query *query) {
    for (int64_t rank = 0; rank < k && found[rank] != -1; rank++) {
        if (!is_candidate(found[rank]) || (rank && lead(scores[rank], scores[rank - 1]) > 0))
            die(EXIT_FAILURE, "search gave row %" PRId64 " out of place", found[rank]);
        double expected = rank < CHECKED_RANKS ? score_on_host(query, found[rank]) : scores[rank];
        if (!is_close(scores[rank], expected, query->tolerance))
            die(EXIT_FAILURE, "search scored row %" PRId64 " %g, not %g", found[rank], scores[rank],
                expected);
    }
    for (int i = 0; i < RIVAL_ROWS && row_count; i++) {
        int64_t row = lrand48() % row_count;
        if (!is_candidate(row) || was_found(row))
            continue;
        double score = score_on_host(query, row);
        if (found[k - 1] == -1 ? !isnan(score) : lead(score, scores[k - 1]) > query->tolerance)
            die(EXIT_FAILURE, "search missed row %" PRId64 ", which scores %g", row, score);
    }
    query->scores = memcpy(allocate(k, sizeof(float)), scores, k * sizeof(float));
}

static void search(const struct query *query) {
    check(gpuops_search(connection(), &rows_value, &query->value, (uint32_t)k, results, &options));
}

static bool filter_mentions(const char *variable) {
    char *rest = text_of("%s", options.where);
    for (char *word; (word = strsep(&rest, " \t\n()[],:;+-*/%@&|^~<>=!"));)
        if (!strcmp(word, variable))
            return true;
    return false;
}

static void prepare_filter(unsigned client) {
    if (filter_mentions("client"))
        ((gpuops_value *)options.where_args)[options.where_arg_count++] =
            gpuops_int("client", client);
    allowed = allocate(row_count, sizeof(bool));
    gpuops_value mask = gpuops_memory(NULL, allowed, GPUOPS_BOOL, 1, &row_count);
    check(gpuops_eval(connection(), options.where, options.where_args, options.where_arg_count,
                      &mask, 1, NULL));
}

static void prepare(unsigned client) {
    options = search_options(variables);
    gpuops_view view;
    check(gpuops_array_open(connection(), name, &matrix));
    check(gpuops_array_view(matrix, &view));
    if (view.rank != 2 || !dtype_is_float(view.dtype))
        die(EXIT_FAILURE, "@%s is not a matrix of floats", name);
    dtype = view.dtype;
    row_count = view.shape[0];
    width = view.shape[1];
    row_elements = allocate(width, dtype_size(dtype));
    scores = allocate(k, sizeof *scores);
    found = allocate(k, sizeof *found);
    rows_value = gpuops_named(NULL, name);
    results[0] = gpuops_memory(NULL, scores, GPUOPS_F32, 1, &k);
    results[1] = gpuops_memory(NULL, found, GPUOPS_I64, 1, &k);
    if (options.where)
        prepare_filter(client);

    srand48(client);
    for (struct query *query = queries; query < queries + QUERY_COUNT; query++) {
        query->elements = allocate(width, dtype_size(dtype));
        for (int64_t i = 0; i < width; i++)
            number_store((struct number){NUMBER_REAL, .real = 2 * drand48() - 1}, dtype,
                         query->elements + i * dtype_size(dtype));
        query->value = gpuops_memory(NULL, query->elements, dtype, 1, &width);
        search(query);
        check_first_answer(query);
    }
}

static void request(uint64_t number) {
    const struct query *query = &queries[number % QUERY_COUNT];
    search(query);
    for (int64_t rank = 0; rank < k; rank++) {
        bool right = found[rank] == -1
                         ? !isfinite(query->scores[rank])
                         : is_candidate(found[rank]) &&
                               is_close(scores[rank], query->scores[rank], query->tolerance);
        if (!right)
            die(EXIT_FAILURE, "search gave another answer than before: did @%s change?", name);
    }
}

const struct workload search_workload = {"search", configure, prepare, request, NULL};
