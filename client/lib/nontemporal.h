/* Copying data that is too large to be worth keeping in the caches. */
#pragma once

#include <stddef.h>

/* Like memcpy. On return the bytes are visible to whoever is told of them afterwards. */
void copy_nontemporal(void *target, const void *source, size_t size);
