/* The arithmetic of a bound: what is certain about a row, given the tensor cores' rounded sums. */
#pragma once

#include "kernels/cuda/search/search.cuh"

/* The first two are of the row less the center, and the inverses of the row itself. With no center,
 * all are 0 for a zero row. For bits, `square_below` is the count of ones. */
struct alignas(16) norm_range {
    float above, square_below, inverse_above, inverse_below;
};

/* Of the angle between a row and the center. */
struct alignas(8) cosine_range {
    float above, below;
};

template <int FORMAT>
__device__ norm_range range_of_norm(const rows_layout &rows, const sample_findings &findings,
                                    float square) {
    /* Both operands are truncated here. Subnormal ones lose more, but only in absolute terms. */
    float kept = fmaxf(1 - 2 * findings.error, 0);
    float underflow = (float)rows.width * (FORMAT == GPUOPS_F16 ? 0x1p-48F : 0x1p-120F);
    bool overflow = square > 0x1p120F;
    float above = overflow ? INFINITY : __fdividef(square + underflow, kept);
    float below = overflow ? 0 : fmaxf(square * kept - underflow, 0);
    return {.above = __fdividef(1, rsqrtf(above)) + (FORMAT == GPUOPS_F16 ? 0x1p-14F : 0),
            .square_below = below,
            .inverse_above = rsqrtf(below),
            .inverse_below = rsqrtf(above)};
}

/* From `product`, that of the center with the row less the center, it finds the row's parts along
 * the center and across it. So the errors stay in proportion to the row's distance from the center.
 * Sets the inverses of `norm`. */
__device__ inline cosine_range range_beside_center(const sample_findings &findings, float product,
                                                   norm_range &norm) {
    constexpr float ROUNDING = 0x1p-20F;
    float shift = __fdividef(product, findings.center_norm), error = findings.error * norm.above;
    float least_shift = fmaxf(fabsf(shift) - error, 0), most_shift = fabsf(shift) + error;
    float across_above = norm.above * norm.above - least_shift * least_shift;
    float across_below = fmaxf(norm.square_below - most_shift * most_shift, 0);
    float along = findings.center_norm + shift, margin = error + findings.center_norm * ROUNDING;
    float least = fmaxf(fabsf(along) - margin, 0), most = fabsf(along) + margin;
    norm.inverse_above = rsqrtf(least * least + across_below) * (1 + ROUNDING);
    norm.inverse_below = rsqrtf(most * most + across_above) * (1 - ROUNDING);
    auto cosine = [](float adjacent, float opposite_square) {
        return adjacent * rsqrtf(adjacent * adjacent + opposite_square);
    };
    float high = along + margin, low = along - margin;
    return {cosine(high, high > 0 ? across_below : across_above) + ROUNDING,
            cosine(low, low > 0 ? across_above : across_below) - ROUNDING};
}

/* NaN where nothing is known. With a center, cosine's is for the query's part across it. */
template <int METRIC>
__device__ float bound_merit(const bounding &terms, const norm_range &norm, float product) {
    if (METRIC == GPUOPS_HAMMING)
        return fmaf(2, product, -terms.offset) - norm.square_below;
    float reach = fmaf(terms.slack, norm.above, product);
    if (METRIC == GPUOPS_DOT)
        return __fmaf_ru(reach, terms.factor, terms.offset);
    if (METRIC == GPUOPS_COSINE)
        return reach * terms.factor * (reach > 0 ? norm.inverse_above : norm.inverse_below);
    float square = __fmaf_rd(terms.factor, reach, __fadd_rd(terms.offset, norm.square_below));
    float distance;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(distance) : "f"(fmaxf(square, 0)));
    return distance * (0x1p-20F - 1);
}
