/* Attention, in doubles. A unit is one query. */
#include "kernels/cpu/block.h"
#include "kernels/cpu/family.h"

enum {
    QUERIES,
    KEYS,
    VALUES,
    MASK,
    OUTPUT,
};

/* Where a row of one of the operand's matrices starts, in elements. */
static int64_t row_start(const struct attention_step *step, const struct strided *operand,
                         int64_t matrix, int64_t row) {
    int64_t start = row * operand->stride[step->rank];
    for (uint32_t axis = step->rank; axis--; matrix /= step->shape[axis])
        start += matrix % step->shape[axis] * operand->stride[axis];
    return start;
}

/* Gives the largest score. */
static double score_keys(const struct run *run, int64_t matrix, int64_t row, int64_t count,
                         double *scores) {
    const struct attention_step *step = &run->step->attention;
    const uint16_t *queries = run->at[QUERIES], *keys = run->at[KEYS];
    const float *mask = run->at[MASK];
    int64_t first_key = row_start(step, &step->keys, matrix, 0);
    int64_t first_mask = row_start(step, &step->mask, matrix, row);
    double query[ATTENTION_MAX_WIDTH], key[ATTENTION_MAX_WIDTH], largest = -__DBL_MAX__;
    doubles_load(GPUOPS_F16, query, queries + row_start(step, &step->queries, matrix, row),
                 step->key_width);
    for (int64_t i = 0; i < count; i++) {
        doubles_load(GPUOPS_F16, key, keys + first_key + i * step->keys.stride[step->rank],
                     step->key_width);
        double dot = 0;
        for (int64_t column = 0; column < step->key_width; column++)
            dot += query[column] * key[column];
        scores[i] = (float)(dot * step->scale) +
                    (mask ? mask[first_mask + i * step->mask.stride[step->rank + 1]] : 0);
        largest = MAX(scores[i], largest);
    }
    return largest;
}

static void attend(const struct run *run, int64_t first, int64_t end, void *workspace) {
    const struct attention_step *step = &run->step->attention;
    const uint16_t *values = run->at[VALUES];
    double *scores = workspace;
    for (int64_t unit = first; unit < end; unit++) {
        int64_t matrix = unit / step->query_count, row = unit % step->query_count;
        int64_t count = step->is_causal ? MIN(row + 1, step->key_count) : step->key_count;
        int64_t first_value = row_start(step, &step->values, matrix, 0);
        double largest = score_keys(run, matrix, row, count, scores), total = 0;
        double value[ATTENTION_MAX_WIDTH], sums[ATTENTION_MAX_WIDTH] = {0};
        for (int64_t i = 0; i < count; i++) {
            double weight = exp(scores[i] - largest);
            doubles_load(GPUOPS_F16, value,
                         values + first_value + i * step->values.stride[step->rank],
                         step->value_width);
            total += weight;
            for (int64_t column = 0; column < step->value_width; column++)
                sums[column] += weight * value[column];
        }
        for (int64_t column = 0; column < step->value_width; column++)
            sums[column] = total == 0 ? 0 : sums[column] / total;
        doubles_store(GPUOPS_F16,
                      (uint16_t *)run->at[OUTPUT] + row_start(step, &step->output, matrix, row),
                      sums, step->value_width);
    }
}

struct recipe attention_recipe(const struct step *whole) {
    const struct attention_step *step = &whole->attention;
    int64_t units = step->query_count;
    for (uint32_t axis = 0; axis < step->rank; axis++)
        units *= step->shape[axis];
    struct recipe recipe = {0};
    add_phase(&recipe, attend, units,
              (double)step->key_count * (double)(2 * (step->key_width + step->value_width) + 20));
    return recipe;
}
