/* Any bytes as a .npy file. What is read must survive being written and read again. */
#include "proto/npy.h"
#include "proto/util.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>

/* In two pieces, as a large file would be. */
static bool read_file(const void *data, size_t size, struct array_type *type, char *elements) {
    FILE *file = fmemopen((void *)data, size, "r");
    REQUIRE(file);
    struct npy_reader reader;
    struct error error = {0};
    bool whole = npy_open(&reader, file, &error) && array_type_bytes(&reader.type) <= size;
    *type = reader.type;
    if (whole) {
        size_t first = array_type_count(type) / 2 * dtype_size(type->dtype);
        whole = npy_read(&reader, elements, first, &error) &&
                npy_read(&reader, elements + first, array_type_bytes(type) - first, &error);
    }
    npy_close(&reader);
    fclose(file);
    return whole;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct array_type type, type_again;
    char *elements = malloc(size + 1);
    if (!size || !read_file(data, size, &type, elements)) {
        free(elements);
        return 0;
    }
    char *again = malloc(size + 1), *copy = NULL;
    size_t copy_size;
    FILE *file = open_memstream(&copy, &copy_size);
    npy_write_header(file, &type);
    fwrite(elements, 1, array_type_bytes(&type), file);
    fclose(file);
    REQUIRE(read_file(copy, copy_size, &type_again, again));
    REQUIRE(array_type_equal(&type, &type_again));
    REQUIRE(!memcmp(elements, again, array_type_bytes(&type)));
    free(elements);
    free(again);
    free(copy);
    return 0;
}
