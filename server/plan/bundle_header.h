/* A bundle's header, checked and parsed. It never changes, and any thread may make one. */
#pragma once

#include "server/plan/cache.h"
#include "server/plan/language/bundle.h"

struct bundle_header {
    struct cached cached;
    struct bundle bundle;
    uint64_t header_bytes;
    uint64_t file_bytes, aligned_bytes; /* where these are equal, so are the two layouts */
    char *names;                        /* holds the keys and the parameters */
};

/* From the first 8 bytes of a bundle of `total` bytes, the size of its header with those. */
bool bundle_header_bytes(const void *start, uint64_t total, uint64_t *bytes, struct error *error);
/* Gives a reference. `total` may be the size of the file or that of the aligned form. */
bool bundle_header_parse(const void *text, size_t bytes, uint64_t total,
                         struct bundle_header **header, struct error *error);

static inline struct bundle_header *bundle_header_of(const struct bundle *bundle) {
    return bundle ? CONTAINER_OF(bundle, struct bundle_header, bundle) : NULL;
}

static inline gpuops_name_kind bundle_header_kind(const struct bundle_header *header) {
    return header->bundle.body ? GPUOPS_NAME_FUNCTION : GPUOPS_NAME_BUNDLE;
}
