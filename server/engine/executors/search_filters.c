/* Turns a search step's tests into ranges of keys, and finds the filters that are equal. */
#include "server/engine/executors/search_filters.h"

#include "proto/util.h"

static void set_range(struct search_test *test, enum opcode comparison, union scalar constant) {
    uint64_t key = key_of(test->dtype, constant), low = 0, high = UINT64_MAX;
    if (dtype_is_float(test->dtype)) {
        low = key_of(GPUOPS_F64, scalar_f64(-INFINITY));
        high = key_of(GPUOPS_F64, scalar_f64(INFINITY));
    } else if (class_of(test->dtype) == CLASS_I64) {
        low = (uint64_t)INT64_MIN;
        high = INT64_MAX;
    }
    bool is_empty = key_is_nan(test->dtype, key) || (comparison == OP_LESS && key == low) ||
                    (comparison == OP_GREATER && key == high);
    if (comparison != OP_LESS && comparison != OP_LESS_EQUAL)
        low = key + (comparison == OP_GREATER);
    if (comparison != OP_GREATER && comparison != OP_GREATER_EQUAL)
        high = key - (comparison == OP_LESS);
    /* An empty range is all keys, inverted. */
    test->range.low = low;
    test->range.span = is_empty ? UINT64_MAX : high - low;
    test->is_inverted = is_empty != (comparison == OP_NOT_EQUAL);
}

uint8_t search_add_filter(struct search_slice *slice, struct filter_index *index,
                          const struct search_step *step, const uint64_t *buffers, int64_t query,
                          uint32_t end) {
    if (step->truth_table == UINT16_MAX)
        return SEARCH_NO_FILTER;
    struct search_filter *filter = memset(&slice->filters[slice->filter_count], 0, sizeof *filter);
    filter->truth_table = step->truth_table;
    filter->test_count = (uint16_t)step->test_count;
    uint64_t hash = 0;
    for (uint32_t i = 0; i < step->test_count; i++) {
        const struct row_test *given = &step->tests[i];
        struct search_test *test = &filter->tests[i];
        test->dtype = given->column.dtype;
        test->column = (const char *)operand_pointer(&given->column, buffers) +
                       query * given->query_stride * (int64_t)dtype_size(test->dtype);
        test->has_set = given->set.table.dtype;
        if (test->has_set) {
            test->set.table = operand_pointer(&given->set.table, buffers);
            test->set.seed = given->set.seed;
            test->set.bits = given->set.bits;
            test->set.mixes_signs = given->set.mixes_signs;
        } else {
            uint16_t buffer = given->constant_buffer;
            set_range(test, given->comparison,
                      scalar_u64(buffer ? buffers[buffer] : given->constant));
        }
        hash = (hash * 31 + (uintptr_t)test->column) * 31 + test->range.low + test->range.span;
    }
    index->hashes[slice->filter_count] = hash;
    uint32_t place = 0;
    while (index->hashes[place] != hash ||
           memcmp(&slice->filters[place], filter, offsetof(struct search_filter, end)) != 0)
        place++;
    slice->filter_count += place == slice->filter_count;
    slice->filters[place].end = MAX(slice->filters[place].end, end);
    return (uint8_t)place;
}
