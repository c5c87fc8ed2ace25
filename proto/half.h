/* f16 and bf16 on the host, as their bits. Narrowing rounds once, to nearest even.
 * There is no branch, so that loops over these vectorise. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

static inline uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t select_bits(int condition, uint32_t if_true, uint32_t if_false) {
    uint32_t mask = 0U - (uint32_t)condition;
    return (if_true & mask) | (if_false & ~mask);
}

static inline float f16_to_float(uint16_t half) {
    uint32_t magnitude = half & 0x7fffU;
    uint32_t rebias = select_bits(magnitude >= 0x7c00, 255 - 31, 127 - 15) << 23;
    uint32_t subnormal = float_to_bits((float)(int32_t)magnitude / (1 << 24));
    uint32_t bits = select_bits(magnitude < 0x400, subnormal, (magnitude << 13) + rebias);
    return float_from_bits(bits | (half & 0x8000U) << 16);
}

static inline uint16_t f16_from_float(float value) {
    uint32_t bits = float_to_bits(value), magnitude = bits & 0x7fffffffU;
    uint32_t normal = (magnitude - ((127U - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* The last place of 0.5f is that of a subnormal f16, so the addition does the rounding. */
    uint32_t subnormal = float_to_bits(float_from_bits(magnitude) + 0.5F) - float_to_bits(0.5F);
    uint32_t half = select_bits(magnitude < (127U - 14) << 23, subnormal, normal);
    half = select_bits(magnitude >= (127U + 16) << 23, 0x7c00, half);
    half = select_bits(magnitude > 0x7f800000, 0x7e00 | (magnitude >> 13 & 0x1ff), half);
    return (uint16_t)(half | (bits >> 16 & 0x8000));
}

static inline float bf16_to_float(uint16_t half) {
    return float_from_bits((uint32_t)half << 16);
}

static inline uint16_t bf16_from_float(float value) {
    uint32_t bits = float_to_bits(value), rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uint16_t)(select_bits((bits & 0x7fffffff) > 0x7f800000, bits | 0x400000, rounded) >>
                      16);
}

/* Towards zero, with the last bit set if anything was lost. Rounding that again, to a narrower
 * format, gives what rounding `value` directly would. */
static inline float float_rounded_to_odd(double value) {
    float nearest = (float)value;
    uint32_t bits = float_to_bits(nearest) - (fabs((double)nearest) > fabs(value));
    return float_from_bits(bits | ((double)nearest != value));
}

static inline uint16_t f16_from_double(double value) {
    return f16_from_float(float_rounded_to_odd(value));
}

static inline uint16_t bf16_from_double(double value) {
    return bf16_from_float(float_rounded_to_odd(value));
}

static inline double f16_to_double(uint16_t half) {
    return f16_to_float(half);
}

static inline double bf16_to_double(uint16_t half) {
    return bf16_to_float(half);
}
