/* Conversions, where rounding twice or C's undefined cases would give a wrong result. */
#include "kernels/scalar.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

struct format {
    float (*widen)(uint16_t);
    uint16_t (*narrow)(double);
    int fraction_bits, least_exponent;
    uint16_t infinity;
};

static const struct format formats[] = {
    {f16_to_float, f16_from_double, 10, -24, 0x7c00},
    {bf16_to_float, bf16_from_double, 7, -133, 0x7f80},
};

/* By the definition; for infinity's bits, the power of two that would come next. */
static double value_of(const struct format *format, int bits) {
    int one = 1 << format->fraction_bits, exponent = bits / one, fraction = bits % one;
    return ldexp(exponent ? one + fraction : fraction,
                 format->least_exponent + exponent - !!exponent);
}

static void every_half_and_every_midpoint(void **state) {
    (void)state;
    for (const struct format *format = formats; format < formats + 2; format++) {
        for (uint16_t bits = 0; bits < format->infinity; bits++) {
            double value = value_of(format, bits),
                   middle = (value + value_of(format, bits + 1)) / 2;
            assert_true(format->widen(bits) == value && format->widen(bits | 0x8000) == -value);
            assert_int_equal(format->narrow(-value), bits | 0x8000);
            assert_int_equal(format->narrow(nextafter(middle, 0)), bits);
            assert_int_equal(format->narrow(middle), bits + bits % 2);
            assert_int_equal(format->narrow(nextafter(middle, INFINITY)), bits + 1);
        }
        assert_int_equal(format->narrow(1e300), format->infinity);
        assert_true(isinf(format->widen(format->infinity)));
        assert_true(isnan(format->widen(format->narrow(NAN))));
    }
}

static void large_integers_round_once(void **state) {
    (void)state;
    int64_t past_a_tie = (1LL << 62) + (1LL << 54) + 1;
    assert_true(scalar_cast(GPUOPS_BF16, GPUOPS_I64, scalar_i64(past_a_tie)).f == 0x1.02p62F);
    assert_true(scalar_cast(GPUOPS_BF16, GPUOPS_I64, scalar_i64(1 - past_a_tie)).f == -0x1p62F);
    assert_true(scalar_cast(GPUOPS_BF16, GPUOPS_U64, scalar_u64(UINT64_MAX)).f == 0x1p64F);
    past_a_tie = (1LL << 62) + (1LL << 38) + 1;
    assert_true(scalar_cast(GPUOPS_F32, GPUOPS_I64, scalar_i64(past_a_tie)).f == 0x1.000002p62F);
}

static void floats_become_integers_whatever_their_value(void **state) {
    (void)state;
    static const struct {
        double from;
        int dtype;
        uint64_t expected;
    } cases[] = {
        {NAN, GPUOPS_I64, 0},
        {NAN, GPUOPS_BOOL, 1},
        {0.5, GPUOPS_BOOL, 1},
        {-1.9, GPUOPS_U8, 255},
        {300, GPUOPS_I8, 44},
        {0x1p63, GPUOPS_I64, INT64_MAX},
        {0x1p63, GPUOPS_U64, 1ULL << 63},
        {INFINITY, GPUOPS_U64, UINT64_MAX},
        {-INFINITY, GPUOPS_I64, 1ULL << 63},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_int_equal(scalar_cast(cases[i].dtype, GPUOPS_F64, scalar_f64(cases[i].from)).u,
                         cases[i].expected);
}

static void integer_division_never_traps(void **state) {
    (void)state;
    for (volatile int64_t divisor = -1; divisor <= 0; divisor++) {
        assert_int_equal(apply_i64(OP_FLOOR_DIVIDE, INT64_MIN, divisor), divisor ? INT64_MIN : 0);
        assert_int_equal(apply_i64(OP_REMAINDER, INT64_MIN, divisor), 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_and_every_midpoint),
        cmocka_unit_test(large_integers_round_once),
        cmocka_unit_test(floats_become_integers_whatever_their_value),
        cmocka_unit_test(integer_division_never_traps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
