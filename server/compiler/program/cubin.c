/* Reads a cubin's symbols, and what its .nv.info sections say of a kernel. */
#include "server/compiler/program/cubin.h"

#include "proto/util.h"

#include <string.h>

enum {
    SYMBOL_IS_KERNEL = 0x10,   /* in st_other */
    SYMBOL_TYPE_VARIABLE = 13, /* where older toolkits do not say STT_OBJECT */
    FORMAT_SIZED = 4,          /* the only format with bytes after the attribute's header */
    ATTRIBUTE_STACK = 0x12,
    ATTRIBUTE_PARAMETER = 0x17,
    ATTRIBUTE_LARGE_PARAMETER = 0x45,
    PARAMETER_SIZE_SHIFT = 18,
};

struct attribute {
    uint8_t format, kind;
    uint16_t size;
    uint32_t words[3];
};

static bool is_inside(const struct cubin *cubin, uint64_t offset, uint64_t size) {
    return offset <= cubin->size && size <= cubin->size - offset;
}

static Elf64_Shdr section_header(const struct cubin *cubin, size_t index) {
    Elf64_Shdr section = {0};
    if (index < cubin->header.e_shnum)
        memcpy(&section, cubin->bytes + cubin->header.e_shoff + index * sizeof section,
               sizeof section);
    return section;
}

/* Empty if there is no such section, or its bytes are not in the file. */
static Elf64_Shdr section_at(const struct cubin *cubin, size_t index) {
    Elf64_Shdr section = section_header(cubin, index);
    return is_inside(cubin, section.sh_offset, section.sh_size) ? section : (Elf64_Shdr){0};
}

static const char *string_at(const struct cubin *cubin, size_t table, uint64_t offset) {
    Elf64_Shdr strings = section_at(cubin, table);
    const char *start = (const char *)cubin->bytes + strings.sh_offset;
    return offset < strings.sh_size && memchr(start + offset, 0, strings.sh_size - offset)
               ? start + offset
               : "";
}

static Elf64_Shdr section_named(const struct cubin *cubin, const char *prefix, const char *rest) {
    for (size_t i = 0; i < cubin->header.e_shnum; i++) {
        Elf64_Shdr section = section_at(cubin, i);
        const char *name = string_at(cubin, cubin->header.e_shstrndx, section.sh_name);
        if (!strncmp(name, prefix, strlen(prefix)) && !strcmp(name + strlen(prefix), rest))
            return section;
    }
    return (Elf64_Shdr){0};
}

bool cubin_open(struct cubin *cubin, const void *bytes, size_t size, struct error *error) {
    *cubin = (struct cubin){.bytes = bytes, .size = size};
    Elf64_Ehdr *header = &cubin->header;
    memcpy(header, bytes, MIN(size, sizeof *header));
    if (header->e_machine != EM_CUDA || header->e_ident[EI_CLASS] != ELFCLASS64)
        return fail(error, GPUOPS_INVALID, "this is an ELF file but no cubin: try nvcc -cubin");
    if (is_inside(cubin, header->e_shoff, header->e_shnum * sizeof(Elf64_Shdr)) &&
        is_inside(cubin, header->e_phoff, header->e_phnum * sizeof(Elf64_Phdr)))
        cubin->symbols = section_named(cubin, ".symtab", "");
    cubin->symbol_count = cubin->symbols.sh_size / sizeof(Elf64_Sym);
    return cubin->symbol_count || fail(error, GPUOPS_INVALID, "the cubin is cut short or damaged");
}

static Elf64_Sym symbol_at(const struct cubin *cubin, size_t index) {
    Elf64_Sym symbol;
    memcpy(&symbol, cubin->bytes + cubin->symbols.sh_offset + index * sizeof symbol, sizeof symbol);
    return symbol;
}

struct cubin_symbol cubin_symbol(const struct cubin *cubin, size_t index) {
    Elf64_Sym symbol = symbol_at(cubin, index);
    unsigned type = symbol.st_shndx == SHN_UNDEF ? STT_NOTYPE : ELF64_ST_TYPE(symbol.st_info);
    const char *section =
        string_at(cubin, cubin->header.e_shstrndx, section_header(cubin, symbol.st_shndx).sh_name);
    return (struct cubin_symbol){
        .name = string_at(cubin, cubin->symbols.sh_link, symbol.st_name),
        .size = symbol.st_size,
        .is_kernel = type == STT_FUNC && symbol.st_other & SYMBOL_IS_KERNEL,
        .is_variable = type == STT_OBJECT || type == SYMBOL_TYPE_VARIABLE,
        .is_global = !strncmp(section, ".nv.global", strlen(".nv.global")),
    };
}

bool cubin_is_relocated(const struct cubin *cubin, size_t variable) {
    Elf64_Sym symbol = symbol_at(cubin, variable);
    for (size_t i = 0; i < cubin->header.e_shnum; i++) {
        Elf64_Shdr table = section_at(cubin, i);
        if ((table.sh_type != SHT_REL && table.sh_type != SHT_RELA) ||
            table.sh_info != symbol.st_shndx)
            continue;
        size_t entry_size = table.sh_type == SHT_REL ? sizeof(Elf64_Rel) : sizeof(Elf64_Rela);
        for (size_t at = 0; at + entry_size <= table.sh_size; at += entry_size) {
            Elf64_Rel entry;
            memcpy(&entry, cubin->bytes + table.sh_offset + at, sizeof entry);
            if (entry.r_offset - symbol.st_value < symbol.st_size)
                return true;
        }
    }
    return false;
}

/* Takes the first attribute off `rest`. */
static bool next_attribute(const struct cubin *cubin, Elf64_Shdr *rest, struct attribute *next) {
    size_t length = offsetof(struct attribute, words);
    if (rest->sh_size < length)
        return false;
    *next = (struct attribute){0};
    memcpy(next, cubin->bytes + rest->sh_offset, MIN(rest->sh_size, sizeof *next));
    length += next->format == FORMAT_SIZED ? next->size : 0;
    rest->sh_offset += length;
    rest->sh_size -= MIN(length, rest->sh_size);
    return true;
}

size_t cubin_parameters(const struct cubin *cubin, size_t kernel, uint32_t *sizes,
                        size_t capacity) {
    Elf64_Shdr rest = section_named(cubin, ".nv.info.", cubin_symbol(cubin, kernel).name);
    size_t count = 0;
    for (struct attribute next; next_attribute(cubin, &rest, &next);) {
        if (next.kind != ATTRIBUTE_PARAMETER && next.kind != ATTRIBUTE_LARGE_PARAMETER)
            continue;
        size_t ordinal = next.words[1] & UINT16_MAX;
        count = MAX(count, ordinal + 1);
        if (ordinal < capacity)
            sizes[ordinal] = next.kind == ATTRIBUTE_PARAMETER
                                 ? next.words[2] >> PARAMETER_SIZE_SHIFT
                                 : next.words[2] & UINT16_MAX;
    }
    return count;
}

uint32_t cubin_stack_bytes(const struct cubin *cubin, size_t kernel) {
    Elf64_Shdr rest = section_named(cubin, ".nv.info", "");
    for (struct attribute next; next_attribute(cubin, &rest, &next);)
        /* All ones for a recursive kernel, which gets the driver's default. */
        if (next.kind == ATTRIBUTE_STACK && next.words[0] == kernel && next.words[1] != UINT32_MAX)
            return next.words[1];
    return 0;
}
