/* Reads a cubin: an ELF file with NVIDIA's attributes. Every offset in it is checked. */
#pragma once

#include "proto/error.h"

#include <elf.h>

struct cubin {
    const uint8_t *bytes;
    size_t size;
    Elf64_Ehdr header;
    Elf64_Shdr symbols;
    size_t symbol_count;
};

struct cubin_symbol {
    const char *name;
    uint64_t size;
    bool is_kernel, is_variable;
    bool is_global; /* in global memory: __device__, and not __constant__ */
};

bool cubin_open(struct cubin *cubin, const void *bytes, size_t size, struct error *error);
struct cubin_symbol cubin_symbol(const struct cubin *cubin, size_t index);
/* Whether the loader writes an address into this variable's first value. */
bool cubin_is_relocated(const struct cubin *cubin, size_t variable);
/* Fills in `sizes`, which starts zeroed, and gives the number of parameters that there are. */
size_t cubin_parameters(const struct cubin *cubin, size_t kernel, uint32_t *sizes, size_t capacity);
uint32_t cubin_stack_bytes(const struct cubin *cubin, size_t kernel);
