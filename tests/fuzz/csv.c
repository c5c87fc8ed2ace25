/* Any text as a table, with options from its first two bytes. What is read must print as text
 * that reads back the same. */
#include "client/ctl/columns.h"
#include "client/ctl/number.h"
#include "client/ctl/table.h"
#include "proto/util.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>

/* Every code must have its label. */
static void read_by_name(const char *text, size_t size, struct table_options options) {
    struct named_column columns[] = {{.name = "a", .as_codes = true}, {.name = "b"}};
    options.merge_labels = options.header;
    if (columns_parse(text, size, options, columns, COUNT_OF(columns), &(struct error){0}))
        for (int64_t row = 0; row < columns[0].type.shape[0]; row++)
            REQUIRE(((uint64_t *)columns[0].elements)[row] < columns[0].labels.count);
    for (size_t i = 0; i < COUNT_OF(columns); i++) {
        free(columns[i].elements);
        free(columns[i].labels.items);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const columns[] = {NULL, NULL, "a,-1", "0"};
    if (size < 2)
        return 0;
    struct table_options options = {
        .delimiter = "\0,; "[data[0] & 3],
        .decimal = "\0\0.,"[data[0] >> 2 & 3],
        .header = (data[0] >> 4 & 3) % 3,
        .row_names = (data[1] >> 6) % 3,
        .total_row = size % 3,
        .missing_is_nan = data[0] & 64,
        .matrix = data[0] & 128,
        .dtype = (data[1] & 15) % DTYPE_END,
        .columns = columns[data[1] >> 4 & 3],
    };
    read_by_name((const char *)data + 2, size - 2, options);
    struct array_type type;
    struct error error = {0};
    CLEANUP(free_pointer) void *elements = NULL;
    if (!table_parse((const char *)data + 2, size - 2, &options, &type, &elements, &error)) {
        REQUIRE(error.status != GPUOPS_OK && *error.message);
        return 0;
    }
    for (uint64_t offset = 0; offset < array_type_bytes(&type); offset += dtype_size(type.dtype)) {
        const char *element = (char *)elements + offset;
        struct number number;
        uint64_t again;
        REQUIRE(number_parse(number_text(type.dtype, element).text, '.', &number));
        REQUIRE(number_store(number, type.dtype, &again));
        REQUIRE(!memcmp(&again, element, dtype_size(type.dtype)));
    }
    return 0;
}
