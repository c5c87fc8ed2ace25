/* Elements as 64-bit keys, and hash sets of keys. `isin` and a search's filter use them. */
#pragma once

#include "kernels/scalar.h"
#include "kernels/step.h"

#include <string.h>

/* An integer's key is its register. A float's ascends with its value, whatever its dtype: -0 has
 * the key of 0, and a NaN's lies beyond those of the infinities. */
SCALAR_INLINE uint64_t key_of(int dtype, union scalar value) {
    if (class_of(dtype) <= CLASS_U64)
        return value.u;
    double real = scalar_to_double(class_of(dtype), value) + 0.0;
    uint64_t bits;
    memcpy(&bits, &real, sizeof bits);
    return bits >> 63 ? ~bits : bits | 1ULL << 63;
}

SCALAR_INLINE uint64_t key_load(int dtype, const void *array, int64_t index) {
    return key_of(dtype, scalar_load(dtype, array, index));
}

SCALAR_INLINE bool key_is_nan(int dtype, uint64_t key) {
    const uint64_t infinity = 0xfff0000000000000;
    return class_of(dtype) > CLASS_U64 && (key > infinity || key < ~infinity);
}

/* The table starts with a Bloom filter of a byte for each slot, which answers most look-ups from
 * little memory. Then come the slots, probed in growing steps, where 0 is empty, and a word that
 * says whether 0 is a member. */
struct key_set {
    uint64_t *table;
    uint64_t seed;
    uint32_t bits;
    bool mixes_signs;
};

SCALAR_INLINE struct key_set key_set_at(const struct set_operand *set, void *table) {
    struct key_set placed = {(uint64_t *)table, set->seed, set->bits, set->mixes_signs};
    return placed;
}

SCALAR_INLINE uint64_t set_slot_count(const struct key_set *set) {
    return 1ULL << set->bits;
}

SCALAR_INLINE uint64_t *set_slots(const struct key_set *set) {
    return set->table + set_slot_count(set) / 8;
}

/* The 32-bit word of the Bloom filter, and the two bits in it. */
SCALAR_INLINE uint64_t set_bloom_word(const struct key_set *set, uint64_t key) {
    return key * set->seed >> (66 - set->bits);
}

SCALAR_INLINE uint32_t set_bloom_bits(const struct key_set *set, uint64_t key) {
    uint32_t hash = (uint32_t)(key * set->seed >> 32);
    return 1U << hash % 32 | 1U << hash / 32 % 32;
}

SCALAR_INLINE uint64_t set_first_slot(const struct key_set *set, uint64_t key) {
    key *= set->seed;
    return (key ^ key >> 32) * 0x9e3779b97f4a7c15 >> (64 - set->bits);
}

/* `bloom` is the start of the table, or a copy of that. */
SCALAR_INLINE bool set_may_have(const struct key_set *set, const uint32_t *bloom, uint64_t key) {
    return !(~bloom[set_bloom_word(set, key)] & set_bloom_bits(set, key));
}

SCALAR_INLINE bool set_has(const struct key_set *set, uint64_t key) {
    const uint64_t *slots = set_slots(set), count = set_slot_count(set);
    if (!key)
        return slots[count];
    if (set->mixes_signs && key >> 63)
        return false;
    for (uint64_t place = set_first_slot(set, key), i = 0; i < count; place += ++i) {
        uint64_t held = slots[place & (count - 1)];
        if (held == key || !held)
            return held;
    }
    return false;
}

/* Many threads may add at once, to a table that started zeroed. */
#ifdef __CUDACC__
static __device__ __forceinline__
#else
static inline
#endif
    void
    set_add(const struct key_set *set, uint64_t key) {
    uint64_t *slots = set_slots(set), count = set_slot_count(set);
    uint32_t *word = (uint32_t *)set->table + set_bloom_word(set, key);
    for (uint64_t place = set_first_slot(set, key), i = 0; i < count; place += ++i) {
        uint64_t *slot = slots + (key ? place & (count - 1) : count), wanted = key ? key : 1;
#ifdef __CUDACC__
        uint64_t held = atomicCAS((unsigned long long *)slot, 0, wanted);
        if (!held)
            atomicOr(word, set_bloom_bits(set, key));
#else
        uint64_t held = __atomic_load_n(slot, __ATOMIC_RELAXED);
        if (!held && __atomic_compare_exchange_n(slot, &held, wanted, false, __ATOMIC_RELAXED,
                                                 __ATOMIC_RELAXED))
            __atomic_fetch_or(word, set_bloom_bits(set, key), __ATOMIC_RELAXED);
#endif
        if (!held || held == wanted)
            return;
    }
}
