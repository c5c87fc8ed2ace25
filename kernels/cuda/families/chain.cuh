/* A running sum across the tiles of one pass: each tile publishes its own sum at once, then adds
 * up its predecessors' until it meets one that already knows its total. */
#pragma once

#include "kernels/cuda/families/tiles.cuh"

/* Leaves every value as it is, -0 too. */
template <typename T> constexpr T EMPTY_SUM = -T(0);

/* Starts zeroed. Each word holds half of a sum beside its state, since only 8 bytes are sure to
 * move as one. */
struct alignas(16) Link {
    enum State : uint32_t {
        PENDING,
        OWN_SUM,
        TOTAL,
    };
    uint64_t low, high;

    template <typename Sum> __device__ void publish(Sum sum, State state) {
        uint64_t bits, tag = (uint64_t)state << 32;
        memcpy(&bits, &sum, sizeof bits);
        asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(this),
                     "l"(tag | (uint32_t)bits), "l"(tag | bits >> 32)
                     : "memory");
    }

    template <typename Sum> __device__ State read(Sum &sum) const {
        uint64_t first, second;
        asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(first), "=l"(second)
                     : "l"(this)
                     : "memory");
        uint64_t bits = second << 32 | (uint32_t)first;
        memcpy(&sum, &bits, sizeof bits);
        return first >> 32 == second >> 32 ? State(first >> 32) : PENDING;
    }
};

/* Called by one whole warp. Gives the sum of the `earlier` tiles before `link`'s. */
template <typename Sum> __device__ Sum chain_sum_before(Link *link, uint64_t earlier, Sum own) {
    static_assert(sizeof(Sum) == 8);
    unsigned lane = threadIdx.x % WARP_LANES;
    if (lane == 0 && earlier)
        link->publish(own, Link::OWN_SUM);
    Sum before = EMPTY_SUM<Sum>;
    for (uint64_t distance = lane + 1;; distance += WARP_LANES) {
        Sum sum = EMPTY_SUM<Sum>;
        unsigned totals, needed;
        Link::State state;
        do {
            state = distance <= earlier ? (link - distance)->read(sum) : Link::TOTAL;
            totals = __ballot_sync(ALL_LANES, state == Link::TOTAL);
            needed = totals ^ (totals - 1); /* the lanes up to the nearest total */
        } while (__ballot_sync(ALL_LANES, state == Link::PENDING) & needed);
        if (needed >> lane & 1)
            before += sum;
        if (totals)
            break;
    }
    before = __shfl_sync(ALL_LANES, warp_running_sum(before), WARP_LANES - 1);
    if (lane == 0)
        link->publish(before + own, Link::TOTAL);
    return before;
}
