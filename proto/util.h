/* Small things that every part uses: arithmetic, the clock, cleanup at the end of a scope. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define CLEANUP(function) __attribute__((cleanup(function)))
/* Saving registers for a call takes as long as most functions on a request's path do. So those are
 * inlined, into other files too when the daemon is linked, and their rare branches are kept out. */
#define INLINE inline __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))

#define MICROSECOND 1000ULL
#define MILLISECOND 1000000ULL
#define SECOND 1000000000ULL

static inline uint64_t divide_up(uint64_t amount, uint64_t unit) {
    return (amount + unit - 1) / unit;
}

static inline uint64_t round_up(uint64_t amount, uint64_t unit) {
    return divide_up(amount, unit) * unit;
}

static inline uint64_t hash_word(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash ^ (hash >> 32);
}

/* For tables on a request's path, where uthash's own hash would take most of a look-up's time. */
static inline unsigned hash_bytes(const void *key, size_t size) {
    const uint8_t *bytes = (const uint8_t *)key;
    uint64_t hash = size, word;
    for (; size >= sizeof word; bytes += sizeof word, size -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        hash = hash_word(hash, word);
    }
    while (size)
        hash = hash_word(hash, bytes[--size]);
    return (unsigned)hash;
}

/* For the size of a short memcpy or memset on a request's path. Where GCC knows a bound of some
 * hundred bytes it uses `rep`, which takes several times as long as the call. */
static inline size_t opaque_size(size_t size) {
    __asm__("" : "+r"(size));
    return size;
}

/* For a struct on a request's path. In one piece, GCC would clear more than 80 bytes with `rep`. */
#define ZERO(pointer) zero_in_pieces(pointer, sizeof *(pointer))

static INLINE void zero_in_pieces(void *memory, size_t size) {
    for (size_t done = 0; done < size; done += 64)
        memset((char *)memory + done, 0, MIN(size - done, 64));
}

static inline uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline void spin_pause(void) {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* For x86-64 in general, GCC's own would fetch the line only for reading. */
static inline void prefetch_for_write(const void *address) {
#if defined(__x86_64__)
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)address));
#else
    __builtin_prefetch(address, 1);
#endif
}

static inline void close_fd(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static inline void free_pointer(void *address_of_pointer) {
    free(*(void **)address_of_pointer);
}
