/* Gather and scatter, which move rows by index. A unit is an element or a byte of those rows. */
#include "kernels/cpu/family.h"
#include "kernels/scalar.h"

#include <string.h>

enum {
    SOURCE,
    INDICES,
    TARGET,
};

/* Read exactly once, since the client may change it between the check and the use. */
static int64_t read_index(const struct run *run, gpuops_dtype dtype, int64_t position) {
    volatile int64_t index = scalar_load(dtype, run->at[INDICES], position).i;
    return index;
}

/* The usual sizes become one move each. */
static inline void copy_bytes(char *to, const char *from, int64_t size) {
    if (size == 4)
        memcpy(to, from, 4);
    else if (size == 8)
        memcpy(to, from, 8);
    else
        memcpy(to, from, (size_t)size);
}

static void gather_elements(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    const struct gather_step *gather = &run->step->gather;
    int64_t size = (int64_t)dtype_size(gather->table.dtype), column = first % gather->inner;
    int64_t position = first / gather->inner % gather->count;
    int64_t outer = first / gather->inner / gather->count;
    for (int64_t count; first < end; first += count, column = 0) {
        count = MIN(gather->inner - column, end - first);
        char *to = (char *)run->at[TARGET] + first * size;
        int64_t index = read_index(run, gather->indices.dtype, position);
        int64_t row = index < 0 && !gather->refuses_negative ? index + gather->length : index;
        if (row >= 0 && row < gather->length) {
            int64_t element = (outer * gather->length + row) * gather->inner + column;
            copy_bytes(to, (const char *)run->at[SOURCE] + element * size, count * size);
        } else {
            memset(to, 0, (size_t)(count * size));
            step_report_once(run->report, index, gather->length);
        }
        if (++position == gather->count) {
            position = 0;
            outer++;
        }
    }
}

static void scatter_bytes(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    const struct scatter_step *scatter = &run->step->scatter;
    int64_t position = first / scatter->row_bytes, column = first % scatter->row_bytes;
    for (int64_t count; first < end; first += count, column = 0) {
        count = MIN(scatter->row_bytes - column, end - first);
        int64_t row = read_index(run, GPUOPS_I64, position++);
        if (row >= 0 && row < scatter->length)
            copy_bytes((char *)run->at[TARGET] + row * scatter->row_bytes + column,
                       (const char *)run->at[SOURCE] + first, count);
    }
}

struct recipe gather_recipe(const struct step *step) {
    const struct gather_step *gather = &step->gather;
    struct recipe recipe = {0};
    add_phase(&recipe, gather_elements, gather->outer * gather->count * gather->inner,
              0.2 * (double)dtype_size(gather->table.dtype) + 8 / (double)gather->inner);
    return recipe;
}

struct recipe scatter_recipe(const struct step *step) {
    const struct scatter_step *scatter = &step->scatter;
    struct recipe recipe = {0};
    add_phase(&recipe, scatter_bytes, scatter->count * scatter->row_bytes,
              0.2 + 8 / (double)scatter->row_bytes);
    return recipe;
}
