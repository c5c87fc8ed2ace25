/* The binary search of STEP_BISECT, for both backends. */
#pragma once

#include "kernels/scalar.h"

/* The order of a sort: NaN comes last, and -0 equals 0. */
SCALAR_INLINE bool sorts_before(int dtype, union scalar a, union scalar b) {
    switch (class_of(dtype)) {
    case CLASS_I64:
        return a.i < b.i;
    case CLASS_U64:
        return a.u < b.u;
    case CLASS_F32:
        return a.f < b.f || (b.f != b.f && a.f == a.f);
    default:
        return a.d < b.d || (b.d != b.d && a.d == a.d);
    }
}

/* From 0 to `length`, even if the elements are not sorted. */
SCALAR_INLINE int64_t count_before(int dtype, const void *sorted, int64_t length,
                                   union scalar value, bool counts_equal) {
    int64_t low = 0, high = length;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        union scalar element = scalar_load(dtype, sorted, middle);
        if (counts_equal ? !sorts_before(dtype, value, element)
                         : sorts_before(dtype, element, value))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}
