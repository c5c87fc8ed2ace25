/* A sandbox's mappings of the daemon's spans, by the spans' ids. */
#pragma once

#include "server/sandbox/channel.h"

/* Maps a span's next slab. Leaves `fd` open. */
bool mapping_extend(struct backend *backend, uint64_t id, const struct map_command *map, int fd,
                    struct error *error);
/* There need be no such mapping. */
void mapping_remove(struct backend *backend, uint64_t id);
uint64_t mapping_address(uint64_t id);
