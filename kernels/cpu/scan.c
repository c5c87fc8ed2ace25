/* Running sums, of floats as doubles. A unit is a tile: a segment of the summed axis, by some
 * columns. With several segments, their totals are found first, and turned into starting values. */
#include "kernels/cpu/family.h"
#include "kernels/scalar.h"

#include <string.h>

enum {
    INPUT,
    OUTPUT,
    TILE_ELEMENTS = 1 << 17,
    TILE_COLUMNS = 512,
};

struct tiling {
    int64_t segment_length, segments, column_groups;
};

static struct tiling tile(const struct scan_step *scan) {
    int64_t segment_length = TILE_ELEMENTS / MIN(scan->inner, TILE_COLUMNS);
    return (struct tiling){segment_length, piece_count(scan->length, segment_length),
                           piece_count(scan->inner, TILE_COLUMNS)};
}

/* Adds `rows` rows to `sums`, and writes each running sum if there is an output. */
#define DEFINE_SWEEP(name, type, member)                                                      \
    VECTORISED static void name(const void *input, void *output, union scalar *restrict sums, \
                                int64_t rows, int64_t columns, int64_t stride) {              \
        typedef type element;                                                                 \
        const element *from = input;                                                          \
        element *to = output;                                                                 \
        if (stride == 1) {                                                                    \
            __typeof__(sums->member) sum = sums->member;                                      \
            for (int64_t row = 0; row < rows; row++) {                                        \
                sum += from[row];                                                             \
                if (to)                                                                       \
                    to[row] = (element)sum;                                                   \
            }                                                                                 \
            sums->member = sum;                                                               \
            return;                                                                           \
        }                                                                                     \
        for (int64_t row = 0; row < rows; row++)                                              \
            for (int64_t column = 0; column < columns; column++) {                            \
                sums[column].member += from[row * stride + column];                           \
                if (to)                                                                       \
                    to[row * stride + column] = (element)sums[column].member;                 \
            }                                                                                 \
    }
DEFINE_SWEEP(sweep_32, uint32_t, u)
DEFINE_SWEEP(sweep_64, uint64_t, u)
DEFINE_SWEEP(sweep_f32, float, d)
DEFINE_SWEEP(sweep_f64, double, d)

static void sweep_tiles(const struct run *run, int64_t first, int64_t end, union scalar *sums,
                        bool writes) {
    const struct scan_step *scan = &run->step->scan;
    gpuops_dtype dtype = scan->input.dtype;
    int64_t size = (int64_t)dtype_size(dtype);
    __typeof__(&sweep_32) sweep = dtype_is_float(dtype) ? (size == 4 ? sweep_f32 : sweep_f64)
                                                        : (size == 4 ? sweep_32 : sweep_64);
    struct tiling tiling = tile(scan);
    union scalar *totals = run->scratch;
    /* Adding to -0 changes nothing, not even a zero's sign. */
    union scalar zero = dtype_is_float(dtype) ? scalar_f64(-0.0) : scalar_u64(0);
    for (int64_t unit = first; unit < end; unit++) {
        int64_t group = unit % tiling.column_groups, band = unit / tiling.column_groups;
        int64_t segment = band % tiling.segments, outer = band / tiling.segments;
        int64_t column = group * TILE_COLUMNS,
                columns = piece_size(scan->inner, TILE_COLUMNS, group);
        int64_t row = outer * scan->length + segment * tiling.segment_length;
        int64_t offset = (row * scan->inner + column) * size;
        size_t sum_bytes = (size_t)columns * sizeof *sums;
        if (writes && segment > 0)
            memcpy(sums, totals + (band - 1) * scan->inner + column, sum_bytes);
        else
            for (int64_t i = 0; i < columns; i++)
                sums[i] = zero;
        sweep((const char *)run->at[INPUT] + offset,
              writes ? (char *)run->at[OUTPUT] + offset : NULL, sums,
              piece_size(scan->length, tiling.segment_length, segment), columns, scan->inner);
        if (!writes)
            memcpy(totals + band * scan->inner + column, sums, sum_bytes);
    }
}

static void total_tiles(const struct run *run, int64_t first, int64_t end, void *workspace) {
    sweep_tiles(run, first, end, workspace, false);
}

static void write_tiles(const struct run *run, int64_t first, int64_t end, void *workspace) {
    sweep_tiles(run, first, end, workspace, true);
}

/* A unit is one column of one outer index. */
static void accumulate_totals(const struct run *run, int64_t first, int64_t end, void *workspace) {
    (void)workspace;
    const struct scan_step *scan = &run->step->scan;
    int64_t segments = tile(scan).segments, inner = scan->inner;
    int dtype = dtype_is_float(scan->input.dtype) ? GPUOPS_F64 : GPUOPS_U64;
    for (int64_t unit = first; unit < end; unit++) {
        union scalar *total =
            (union scalar *)run->scratch + unit / inner * segments * inner + unit % inner;
        for (int64_t segment = 1; segment < segments; segment++, total += inner)
            total[inner] = apply(OP_ADD, dtype, total[0], total[inner]);
    }
}

struct recipe scan_recipe(const struct step *step) {
    const struct scan_step *scan = &step->scan;
    struct recipe recipe = {0};
    struct tiling tiling = tile(scan);
    int64_t tiles = scan->outer * tiling.segments * tiling.column_groups;
    double tile_ns =
        (double)(MIN(scan->length, tiling.segment_length) * MIN(scan->inner, TILE_COLUMNS)) + 20;
    if (tiling.segments > 1) {
        add_phase(&recipe, total_tiles, tiles, tile_ns);
        add_phase(&recipe, accumulate_totals, scan->outer * scan->inner,
                  3 * (double)tiling.segments);
        recipe.scratch_bytes =
            (uint64_t)(scan->outer * tiling.segments * scan->inner) * sizeof(union scalar);
    }
    add_phase(&recipe, write_tiles, tiles, tile_ns);
    return recipe;
}
