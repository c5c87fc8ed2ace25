/* The header of a .npy file is a Python dict; its elements may be in any order and byte order. */
#include "proto/npy.h"

#include "proto/read_exactly.h"
#include "proto/util.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the host is little-endian");

enum {
    MAGIC_BYTES = 6,
    MAX_HEADER_BYTES = 1 << 20,
    DATA_ALIGNMENT = 64,
};

static const char magic[] = "\x93NUMPY";

/* The first is what NumPy writes. For bf16 that is what its extension, ml_dtypes, makes of it. */
static const char *const descriptions[DTYPE_END][6] = {
    [GPUOPS_BOOL] = {"b1", "?", "bool"},
    [GPUOPS_I8] = {"i1", "b", "int8", "byte"},
    [GPUOPS_I16] = {"i2", "h", "int16", "short"},
    [GPUOPS_I32] = {"i4", "i", "int32", "intc"},
    [GPUOPS_I64] = {"i8", "l", "q", "int64", "int", "longlong"},
    [GPUOPS_U8] = {"u1", "B", "uint8", "ubyte"},
    [GPUOPS_U16] = {"u2", "H", "uint16", "ushort"},
    [GPUOPS_U32] = {"u4", "I", "uint32", "uintc"},
    [GPUOPS_U64] = {"u8", "L", "Q", "uint64", "uint", "ulonglong"},
    [GPUOPS_F16] = {"f2", "e", "float16", "half"},
    [GPUOPS_BF16] = {"V2", "bfloat16"},
    [GPUOPS_F32] = {"f4", "f", "float32", "single"},
    [GPUOPS_F64] = {"f8", "d", "float64", "double", "float"},
};

struct header {
    const char *description;
    const char *order;
    bool has_shape;
    size_t rank;
    int64_t shape[GPUOPS_MAX_RANK];
};

static void skip_blanks(char **at) {
    while (isspace((unsigned char)**at) || **at == '#')
        *at += **at == '#' ? strcspn(*at, "\n") : 1;
}

static bool take(char **at, const char *token) {
    skip_blanks(at);
    if (strncmp(*at, token, strlen(token)) != 0)
        return false;
    *at += strlen(token);
    return true;
}

static const char *take_string(char **at) {
    take(at, "u");
    char *start = *at, *end = *start == '\'' || *start == '"' ? strchr(start + 1, *start) : NULL;
    if (!end)
        return NULL;
    *end = '\0';
    *at = end + 1;
    return start + 1;
}

static bool take_shape(char **at, struct header *header) {
    if (!take(at, "("))
        return false;
    header->has_shape = true;
    header->rank = 0;
    while (!take(at, ")")) {
        char *start = *at;
        int64_t length = strtoll(start, at, 0);
        if (*at == start)
            return false;
        if (header->rank < GPUOPS_MAX_RANK)
            header->shape[header->rank] = length;
        header->rank++;
        take(at, "L"); /* Python 2's long integers */
        if (!take(at, ",") && **at != ')')
            return false;
    }
    return true;
}

static bool take_entry(char **at, struct header *header) {
    const char *key = take_string(at);
    if (!key || !take(at, ":"))
        return false;
    if (!strcmp(key, "shape"))
        return take_shape(at, header);
    if (!strcmp(key, "descr")) {
        header->description = take(at, "[") ? "structured" : take_string(at);
        return header->description && strcmp(header->description, "structured") != 0;
    }
    header->order = take(at, "True") ? "F" : take(at, "False") ? "C" : NULL;
    return !strcmp(key, "fortran_order") && header->order;
}

static bool parse_header(char *at, struct header *header) {
    if (!take(&at, "{"))
        return false;
    while (!take(&at, "}"))
        if (!take_entry(&at, header) || (!take(&at, ",") && *at != '}'))
            return false;
    skip_blanks(&at);
    return !*at && header->description && header->order && header->has_shape;
}

static const char *unsupported_name(const char *code) {
    static const char *const names[][2] = {
        {"c8", "complex64"},  {"c16", "complex128"}, {"c", "complex"}, {"f16", "longdouble"},
        {"U", "str"},         {"S", "bytes"},        {"O", "object"},  {"M", "datetime64"},
        {"m", "timedelta64"}, {"V", "void"},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (!strncmp(code, names[i][0], strlen(names[i][0])))
            return names[i][1];
    return "unknown";
}

static bool find_dtype(const char *description, gpuops_dtype *found, struct error *error) {
    const char *code = description + (*description && strchr("<>|=", *description));
    bool is_opaque = !strcmp(description, "|V2");
    for (int dtype = GPUOPS_BOOL; dtype < DTYPE_END && !is_opaque; dtype++)
        for (size_t i = 0; i < COUNT_OF(descriptions[0]) && descriptions[dtype][i]; i++)
            if (!strcmp(code, descriptions[dtype][i])) {
                *found = (gpuops_dtype)dtype;
                return true;
            }
    return fail(error, GPUOPS_UNSUPPORTED,
                "the dtype %s ('%.32s') is not supported: save it as bool, integers or floats",
                unsupported_name(code), description);
}

static bool read_header_length(FILE *file, uint32_t *length, struct error *error) {
    unsigned char start[MAGIC_BYTES + 2] = {0};
    if (fread(start, sizeof start, 1, file) != 1 || memcmp(start, magic, MAGIC_BYTES) != 0)
        return fail(error, GPUOPS_INVALID, "this is not a .npy file: write it with numpy.save");
    unsigned major = start[MAGIC_BYTES], minor = start[MAGIC_BYTES + 1];
    if (major < 1 || major > 3 || minor)
        return fail(error, GPUOPS_UNSUPPORTED, ".npy version %u.%u is not supported, only 1 to 3",
                    major, minor);
    *length = 0;
    if (!read_exactly(file, length, major == 1 ? 2 : 4, error))
        return false;
    return *length <= MAX_HEADER_BYTES ||
           fail(error, GPUOPS_LIMIT, "the .npy header is longer than %s",
                size_text(MAX_HEADER_BYTES).text);
}

static bool read_header(struct npy_reader *reader, bool *fortran, struct error *error) {
    uint32_t length;
    if (!read_header_length(reader->file, &length, error))
        return false;
    CLEANUP(free_pointer) char *text = calloc(length + 1, 1);
    if (!text)
        return fail_no_memory(error);
    if (!read_exactly(reader->file, text, length, error))
        return false;

    struct header header = {0};
    if (!parse_header(text, &header)) {
        if (header.description && !strcmp(header.description, "structured"))
            return fail(error, GPUOPS_UNSUPPORTED,
                        "a structured dtype is not supported: save each field by itself");
        return fail(error, GPUOPS_INVALID,
                    "the .npy header is not a dict of descr, fortran_order and shape");
    }
    gpuops_dtype dtype;
    if (!find_dtype(header.description, &dtype, error))
        return false;
    reader->swapped = *header.description == '>';
    *fortran = *header.order == 'F' && header.rank > 1;
    return array_type_init(&reader->type, dtype, header.rank, header.shape, error);
}

/* NumPy would read the first array, and say nothing of the rest. */
static bool fail_surplus(struct error *error) {
    return fail(error, GPUOPS_INVALID,
                "more follows the array, as when numpy.save is called twice on one file: save "
                "each array to a file of its own");
}

bool npy_open(struct npy_reader *reader, FILE *file, struct error *error) {
    *reader = (struct npy_reader){.file = file};
    bool fortran;
    if (!read_header(reader, &fortran, error))
        return false;

    uint64_t bytes = array_type_bytes(&reader->type);
    struct stat info;
    bool regular = fstat(fileno(file), &info) == 0 && S_ISREG(info.st_mode);
    off_t offset = regular ? ftello(file) : 0;
    if (regular && (uint64_t)info.st_size < (uint64_t)offset + bytes)
        return fail(error, GPUOPS_INVALID,
                    "the file is cut short: shape %s of %s needs %" PRIu64 " bytes, and %jd follow",
                    shape_text(reader->type.rank, reader->type.shape).text,
                    dtype_name(reader->type.dtype), bytes, (intmax_t)(info.st_size - offset));
    if (regular && (uint64_t)info.st_size > (uint64_t)offset + bytes)
        return fail_surplus(error);
    reader->size_known = regular;
    if (!fortran || !bytes)
        return true;

    size_t size = (size_t)offset + bytes;
    void *mapping =
        regular ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, fileno(file), 0)
                : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return fail(error, GPUOPS_NO_MEMORY, "cannot map %s in Fortran order: %s",
                    size_text(size).text, strerror(errno));
    reader->mapping = mapping;
    reader->mapping_size = size;
    reader->fortran_data = (char *)mapping + offset;
    return regular || read_exactly(file, mapping, bytes, error);
}

static void gather_fortran(const struct npy_reader *reader, char *to, size_t count) {
    const struct array_type *type = &reader->type;
    size_t size = dtype_size(type->dtype);
    int64_t strides[GPUOPS_MAX_RANK] = {(int64_t)size}, index[GPUOPS_MAX_RANK], offset = 0;
    for (uint32_t axis = 1; axis < type->rank; axis++)
        strides[axis] = strides[axis - 1] * type->shape[axis - 1];
    int64_t rest = (int64_t)(reader->delivered / size);
    for (uint32_t axis = type->rank; axis-- > 0; rest /= type->shape[axis]) {
        index[axis] = rest % type->shape[axis];
        offset += index[axis] * strides[axis];
    }
    for (; count; count--, to += size) {
        memcpy(to, reader->fortran_data + offset, size);
        for (uint32_t axis = type->rank; axis-- > 0; index[axis] = 0) {
            offset += strides[axis];
            if (++index[axis] < type->shape[axis])
                break;
            offset -= strides[axis] * type->shape[axis];
        }
    }
}

static void swap_bytes(char *elements, size_t bytes, size_t size) {
    for (size_t start = 0; start < bytes; start += size)
        for (size_t low = start, high = start + size - 1; low < high; low++, high--) {
            char byte = elements[low];
            elements[low] = elements[high];
            elements[high] = byte;
        }
}

bool npy_read(struct npy_reader *reader, void *buffer, size_t bytes, struct error *error) {
    size_t size = dtype_size(reader->type.dtype);
    if (reader->fortran_data)
        gather_fortran(reader, buffer, bytes / size);
    else if (!read_exactly(reader->file, buffer, bytes, error))
        return false;
    reader->delivered += bytes;
    if (!reader->size_known && reader->delivered == array_type_bytes(&reader->type) &&
        getc(reader->file) != EOF)
        return fail_surplus(error);
    if (reader->swapped)
        swap_bytes(buffer, bytes, size);
    if (reader->type.dtype == GPUOPS_BOOL)
        for (uint8_t *truth = buffer; bytes; bytes--, truth++)
            *truth = *truth != 0;
    return true;
}

void npy_close(struct npy_reader *reader) {
    if (reader->mapping)
        munmap(reader->mapping, reader->mapping_size);
    *reader = (struct npy_reader){0};
}

void npy_write_header(FILE *file, const struct array_type *type) {
    char text[sizeof(struct shape_text) + 64];
    int length =
        snprintf(text, sizeof text, "{'descr': '%c%s', 'fortran_order': False, 'shape': %s, }",
                 dtype_size(type->dtype) == 1 ? '|' : '<', descriptions[type->dtype][0],
                 shape_text(type->rank, type->shape).text);
    int start = MAGIC_BYTES + 4;
    int padded = (int)round_up(start + length + 1, DATA_ALIGNMENT) - start;
    fprintf(file, "%s%c%c%c%c%-*s\n", magic, 1, 0, padded & 0xff, padded >> 8, padded - 1, text);
}
