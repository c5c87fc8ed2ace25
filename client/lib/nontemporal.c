/* One core's copy is bound by the cache misses that it can have in flight. Non-temporal stores need
 * no miss for the target, and each page that is read in turn keeps a prefetcher busy. memcpy does
 * this only for far more than a chunk. */
#include "client/lib/nontemporal.h"

#include "proto/lane.h"
#include "proto/util.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>

enum {
    PAGE_BYTES = 4096,
    STRIDE_BYTES = 4 * PAGE_BYTES,
};

static void copy_line(char *target, const char *source) {
    for (size_t i = 0; i < CACHE_LINE / sizeof(__m128i); i++)
        _mm_stream_si128((__m128i *)target + i, _mm_loadu_si128((const __m128i_u *)source + i));
}

void copy_nontemporal(void *target, const void *source, size_t size) {
    char *to = target;
    const char *from = source;
    size_t done = MIN(size, -(uintptr_t)to % CACHE_LINE);
    memcpy(to, from, done);
    for (; size - done >= STRIDE_BYTES; done += STRIDE_BYTES)
        for (size_t line = done; line < done + PAGE_BYTES; line += CACHE_LINE)
            for (size_t at = line; at < done + STRIDE_BYTES; at += PAGE_BYTES) {
                _mm_prefetch(from + MIN(at + STRIDE_BYTES, size), _MM_HINT_T1);
                copy_line(to + at, from + at);
            }
    /* Not even a release store orders non-temporal ones. */
    _mm_sfence();
    memcpy(to + done, from + done, size - done);
}
#else
void copy_nontemporal(void *target, const void *source, size_t size) {
    memcpy(target, source, size);
}
#endif
