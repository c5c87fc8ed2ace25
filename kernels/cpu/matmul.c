/* Matmul, by BLAS for floats. A unit is a tile of the output, and a round a range of k. Between
 * rounds the tiles' sums stay in the scratch, so that f16 and bf16 are rounded once. */
#include "kernels/cpu/block.h"
#include "kernels/cpu/family.h"

#include <cblas.h>
#include <limits.h>

enum {
    A,
    B,
    OUTPUT,
    FLOAT_TILE = 256,
    INTEGER_TILE = 64,
    /* Of both factors together, for one tile and one round. */
    PANEL_VALUES = 1 << 18,
    INTEGER_PRODUCTS = 1 << 21,
};

_Static_assert((PANEL_VALUES + FLOAT_TILE * FLOAT_TILE) * 8 <= WORKSPACE_BYTES, "panels and sums");

struct tiling {
    int64_t rows, columns, depth; /* of a whole tile */
    int64_t down, across, rounds;
};

/* Part of a factor, as values of its dtype's class. */
struct panel {
    const void *values;
    int lead;
    bool transposed;
};

static struct tiling tile(const struct matmul_step *matmul) {
    bool is_float = dtype_is_float(matmul->output.dtype);
    int64_t side = is_float ? FLOAT_TILE : INTEGER_TILE;
    int64_t rows = MIN(matmul->m, side), columns = MIN(matmul->n, side);
    int64_t depth = MIN(matmul->k, PANEL_VALUES / (rows + columns));
    if (!is_float)
        depth = MIN(depth, INTEGER_PRODUCTS / (rows * columns));
    return (struct tiling){rows,
                           columns,
                           depth,
                           piece_count(matmul->m, rows),
                           piece_count(matmul->n, columns),
                           piece_count(matmul->k, depth)};
}

/* In place where BLAS can read it so, and otherwise copied to `space`. */
static struct panel find_panel(const struct matrix *matrix, const char *array, int64_t batch,
                               int64_t row, int64_t rows, int64_t column, int64_t columns,
                               char *space) {
    gpuops_dtype dtype = matrix->at.dtype;
    int64_t size = (int64_t)dtype_size(dtype), value_size = (int64_t)block_value_size(dtype);
    int64_t lead = matrix->lead, lines = matrix->transposed ? columns : rows;
    int64_t line_length = matrix->transposed ? rows : columns;
    array += size * (batch * matrix->batch_stride +
                     (matrix->transposed ? column * lead + row : row * lead + column));
    if (size == value_size && lead >= line_length && lead <= INT_MAX)
        return (struct panel){array, (int)lead, matrix->transposed};
    for (int64_t line = 0; line < lines; line++)
        block_load(dtype, space + line * line_length * value_size, array + line * lead * size, 1,
                   line_length);
    return (struct panel){space, (int)line_length, matrix->transposed};
}

VECTORISED static void multiply_integers(struct panel a, struct panel b, int64_t rows,
                                         int64_t columns, int64_t depth, uint64_t *restrict sums) {
    const uint64_t *left = a.values, *right = b.values;
    int64_t a_row = a.transposed ? 1 : a.lead, a_step = a.transposed ? a.lead : 1;
    int64_t b_step = b.transposed ? 1 : b.lead, b_column = b.transposed ? b.lead : 1;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t k = 0; k < depth; k++) {
            uint64_t factor = left[row * a_row + k * a_step];
            for (int64_t column = 0; column < columns; column++)
                sums[row * columns + column] += factor * right[k * b_step + column * b_column];
        }
}

static void add_product(gpuops_dtype dtype, struct panel a, struct panel b, int rows, int columns,
                        int depth, void *sums) {
    enum CBLAS_TRANSPOSE a_order = a.transposed ? CblasTrans : CblasNoTrans;
    enum CBLAS_TRANSPOSE b_order = b.transposed ? CblasTrans : CblasNoTrans;
    if (class_of(dtype) == CLASS_F32)
        cblas_sgemm(CblasRowMajor, a_order, b_order, rows, columns, depth, 1, a.values, a.lead,
                    b.values, b.lead, 1, sums, columns);
    else if (class_of(dtype) == CLASS_F64)
        cblas_dgemm(CblasRowMajor, a_order, b_order, rows, columns, depth, 1, a.values, a.lead,
                    b.values, b.lead, 1, sums, columns);
    else
        multiply_integers(a, b, rows, columns, depth, sums);
}

static void multiply_tiles(const struct run *run, int64_t first, int64_t end, void *workspace) {
    const struct matmul_step *matmul = &run->step->matmul;
    gpuops_dtype dtype = matmul->output.dtype;
    int64_t size = (int64_t)dtype_size(dtype), value_size = (int64_t)block_value_size(dtype);
    struct tiling t = tile(matmul);
    int64_t k = run->round * t.depth, depth = piece_size(matmul->k, t.depth, run->round);
    char *a_space = workspace, *b_space = a_space + t.rows * t.depth * value_size;
    for (int64_t unit = first; unit < end; unit++) {
        int64_t batch = unit / t.across / t.down, row = unit / t.across % t.down * t.rows;
        int64_t column = unit % t.across * t.columns;
        int64_t rows = MIN(t.rows, matmul->m - row), columns = MIN(t.columns, matmul->n - column);
        char *sums = t.rounds > 1 ? (char *)run->scratch + unit * t.rows * t.columns * value_size
                                  : a_space + PANEL_VALUES * value_size;
        if (run->round == 0)
            block_fill(dtype, sums, scalar_u64(0), rows * columns);
        add_product(dtype, find_panel(&matmul->a, run->at[A], batch, row, rows, k, depth, a_space),
                    find_panel(&matmul->b, run->at[B], batch, k, depth, column, columns, b_space),
                    (int)rows, (int)columns, (int)depth, sums);
        if (run->round < t.rounds - 1)
            continue;
        char *output =
            (char *)run->at[OUTPUT] + ((batch * matmul->m + row) * matmul->n + column) * size;
        for (int64_t i = 0; i < rows; i++)
            block_store(dtype, output + i * matmul->n * size, 1, sums + i * columns * value_size,
                        columns);
    }
}

struct recipe matmul_recipe(const struct step *step) {
    const struct matmul_step *matmul = &step->matmul;
    gpuops_dtype dtype = matmul->output.dtype;
    struct recipe recipe = {0};
    struct tiling t = tile(matmul);
    int64_t tiles = matmul->batch * t.down * t.across;
    double product_ns = dtype_is_float(dtype) ? 0.008 * (double)block_value_size(dtype) : 0.6;
    double touched = (double)((t.rows + t.columns) * t.depth + t.rows * t.columns);
    add_rounds(&recipe, multiply_tiles, t.rounds, tiles,
               product_ns * (double)(t.rows * t.columns * t.depth) + touched + 200);
    if (t.rounds > 1)
        recipe.scratch_bytes = (uint64_t)(tiles * t.rows * t.columns) * block_value_size(dtype);
    return recipe;
}
