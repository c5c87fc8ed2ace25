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
    int64_t *found;
    double tolerance;
};

static const char *name;
static struct words variables;
static gpuops_search_options options;
static gpuops_array *matrix;
static gpuops_dtype dtype;
static int64_t row_count, row_length, width, k;
static struct query queries[QUERY_COUNT];
static gpuops_value rows_value, results[2];
static float *scores;
static int64_t *found;
static char *row_elements;
static const bool *allowed;
static const float *biases;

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
    check(gpuops_array_read(matrix, row * row_length * size, row_elements, width * size));
    double dot = 0, row_square = 0, query_square = 0, unequal_bits = 0;
    for (int64_t i = 0; i < width; i++) {
        double x = number_real(number_load(dtype, row_elements + i * size));
        double q = number_real(number_load(dtype, query->elements + i * size));
        unequal_bits += __builtin_popcount((uint8_t)(row_elements[i] ^ query->elements[i]));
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
    } else if (options.metric == GPUOPS_HAMMING) {
        score = unequal_bits;
        scale = 1;
    }
    if (biases) {
        score += biases[row];
        scale += fabsf(biases[row]);
    }
    if (isfinite(scale))
        query->tolerance = fmax(query->tolerance, TOLERANCE * scale);
    return score;
}

static double lead(double score, double other) {
    return options.metric == GPUOPS_L2 || options.metric == GPUOPS_HAMMING ? other - score
                                                                           : score - other;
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

/* Of a variable called client_NAME, each client sends a row of its own. */
static void take_own_row(gpuops_value *value, unsigned client) {
    if (strncmp(value->name, "client_", strlen("client_")) != 0)
        return;
    gpuops_view *view = &value->as.memory;
    if (value->kind != GPUOPS_MEMORY || view->rank != 2 || view->shape[0] <= client)
        die(EXIT_USAGE, "%s must be a file with a row for each client", value->name);
    size_t row_bytes = (size_t)view->shape[1] * dtype_size(view->dtype);
    *value = gpuops_memory(value->name, (char *)view->data + client * row_bytes, view->dtype, 1,
                           &view->shape[1]);
}

static void prepare_biases(void) {
    gpuops_value given = *options.bias;
    given.name = "x";
    biases = allocate(row_count, sizeof(float));
    gpuops_value copy = gpuops_memory(NULL, biases, GPUOPS_F32, 1, &row_count);
    check(gpuops_eval(connection(), "astype(x, f32)", &given, 1, &copy, 1, NULL));
}

/* Replaces the row numbers of the first answer. */
static void look_up_ids(const gpuops_value *ids) {
    gpuops_value args[] = {*ids, results[1]};
    args[0].name = "ids";
    args[1].name = "rows";
    check(gpuops_eval(connection(), "where(rows < 0, -1, ids[maximum(rows, 0)])", args, 2,
                      &results[1], 1, NULL));
}

static double random_element(void) {
    return dtype_is_float(dtype) ? 2 * drand48() - 1
                                 : floor(256 * drand48()) - (dtype == GPUOPS_I8 ? 128 : 0);
}

static void prepare_filter(unsigned client) {
    for (size_t i = 0; i < options.where_arg_count; i++)
        take_own_row((gpuops_value *)&options.where_args[i], client);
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
    if (view.rank != 2 || !(dtype_is_float(view.dtype) || dtype_size(view.dtype) == 1))
        die(EXIT_FAILURE, "@%s is not a matrix of floats or bytes", name);
    dtype = view.dtype;
    row_count = view.shape[0];
    row_length = view.shape[1];
    width = options.columns ? MIN((int64_t)options.columns, row_length) : row_length;
    row_elements = allocate(width, dtype_size(dtype));
    scores = allocate(k, sizeof *scores);
    found = allocate(k, sizeof *found);
    rows_value = gpuops_named(NULL, name);
    results[0] = gpuops_memory(NULL, scores, GPUOPS_F32, 1, &k);
    results[1] = gpuops_memory(NULL, found, GPUOPS_I64, 1, &k);
    if (options.where)
        prepare_filter(client);
    if (options.bias)
        prepare_biases();

    /* The check needs row numbers. */
    const gpuops_value *ids = options.ids;
    options.ids = NULL;
    srand48(client);
    for (struct query *query = queries; query < queries + QUERY_COUNT; query++) {
        query->elements = allocate(width, dtype_size(dtype));
        for (int64_t i = 0; i < width; i++)
            number_store((struct number){NUMBER_REAL, .real = random_element()}, dtype,
                         query->elements + i * dtype_size(dtype));
        query->value = gpuops_memory(NULL, query->elements, dtype, 1, &width);
        search(query);
        check_first_answer(query);
        if (ids)
            look_up_ids(ids);
        query->found = memcpy(allocate(k, sizeof *found), found, k * sizeof *found);
    }
    options.ids = ids;
}

static void request(uint64_t number) {
    const struct query *query = &queries[number % QUERY_COUNT];
    search(query);
    if (memcmp(found, query->found, k * sizeof *found) != 0 ||
        memcmp((void *)scores, query->scores, k * sizeof *scores) != 0)
        die(EXIT_FAILURE, "search gave another answer than before: did @%s change?", name);
}

const struct workload search_workload = {"search", configure, prepare, request, NULL};
