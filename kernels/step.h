/* Steps: the flat work that every request lowers to, and all that a backend ever sees of one.
 *
 * A step holds no address, so it is prepared once and run on many arrays. No step is empty: every
 * length is at least 1. Another process may change an input at any moment, so a step checks each
 * index where it uses it, reads any non-zero bool as true, and derives addresses only from its
 * scratch memory. Inputs and outputs do not overlap, but for a map's output that is exactly one of
 * its inputs. A step writes every element of its outputs. */
#pragma once

#include "kernels/formula.h"
#include "proto/dtype.h"

/* Contiguous elements in one of the job's buffers, whose address is a multiple of 16. */
struct operand {
    uint32_t buffer;
    gpuops_dtype dtype; /* 0 for an optional operand that is absent */
    int64_t offset;     /* bytes to the first element */
    bool on_host;       /* across the bus, and registered in pieces of HOST_PIECE_BYTES */
};

struct strided {
    struct operand at;
    int64_t stride[GPUOPS_MAX_RANK]; /* in elements; may be 0 or negative */
};

/* A formula over a shape with no axis of length 1 and no two that could merge; rank 0 is one
 * element. */
struct elements {
    uint32_t rank;
    int64_t shape[GPUOPS_MAX_RANK];
    struct formula formula;
    uint64_t constants[FORMULA_MAX_CONSTANTS]; /* the bits of a register: see formula.h */
    /* Unless 0, the entry of the job's buffers that holds the constant's bits instead. */
    uint16_t constant_buffers[FORMULA_MAX_CONSTANTS];
    struct strided inputs[FORMULA_MAX_INPUTS];
};

/* The constants of one run. */
static inline void elements_constants(const struct elements *elements, const uint64_t *buffers,
                                      uint64_t *constants) {
    for (unsigned i = 0; i < elements->formula.constant_count; i++) {
        unsigned buffer = elements->constant_buffers[i];
        constants[i] = buffer ? buffers[buffer] : elements->constants[i];
    }
}

/* Bytes, of any alignment. With no source, zeroes. */
struct copy_step {
    struct operand source, target;
    uint64_t size;
};

struct copy_entry {
    uint64_t source, target, size; /* two addresses, of any alignment */
};

/* Copies that do not overlap, from a list of `struct copy_entry` in host memory that only the
 * daemon maps. None has more than `most_bytes`, and one may have none. */
struct copy_list_step {
    struct operand list;
    int64_t count;
    uint64_t most_bytes, total_bytes;
};

/* The formula's result has the output's dtype. */
struct map_step {
    struct elements elements;
    struct strided output;
};

enum reducer {
    REDUCE_SUM,
    REDUCE_PROD,
    REDUCE_MIN,    /* NaN wins; over bool this is `all` */
    REDUCE_MAX,    /* NaN wins; over bool this is `any` */
    REDUCE_ARGMIN, /* i64, counting through the reduced axes; the first NaN, or the first tie */
    REDUCE_ARGMAX,
};

/* The first `kept_rank` axes are the output's and the rest are reduced; axes merge only within each
 * group. It accumulates in the class of the formula's result, and rounds once to the output's
 * dtype, which is of that class. The order of operations depends on the step alone. */
struct reduce_step {
    struct elements elements;
    uint32_t kept_rank;
    enum reducer reducer;
    struct operand output;
    /* If set, a step with the same reduced axes, whose order of operations this one has too. */
    const struct reduce_step *ordered_as;
};

static inline const struct reduce_step *reduce_order(const struct reduce_step *reduce) {
    return reduce->ordered_as ? reduce->ordered_as : reduce;
}

/* Up to this length, and along any axis but the last, a scan's order of operations does not depend
 * on `outer`. */
enum {
    SCAN_SHORT_LENGTH = 1024
};

/* A running sum along the middle axis of (outer, length, inner). Both operands have one dtype:
 * i32, i64, u32, u64, f32 or f64. */
struct scan_step {
    struct operand input, output;
    int64_t outer, length, inner;
};

/* Each row of (rows, length) in order, stably, with NaN above everything and -0 equal to 0. Either
 * output may be absent. A sort is ascending and keeps all; a topk keeps the first `k` of the order
 * that `descending` gives, and ties go to the lower index both ways. */
struct order_step {
    struct operand input, values, indices /* i64 */;
    int64_t rows, length, k;
    bool descending;
};

/* Over each row of (rows, length). Both operands have one float dtype. */
struct softmax_step {
    struct operand input, output;
    int64_t rows, length;
};

/* output[o, j, i] = table[o, indices[j], i]. A negative index counts from the end, unless
 * `refuses_negative`. One that is refused or out of range is reported and gives zero. */
struct gather_step {
    struct operand table, indices /* any integers but u64 */, output;
    int64_t outer, length, inner, count;
    bool refuses_negative; /* the indices come from a search, whose -1 is no row */
};

/* table[indices[j]] = source[j], for rows of `row_bytes`. The indices are distinct, and one that is
 * not below `length` is skipped. */
struct scatter_step {
    struct operand source, indices /* i64 */, table;
    int64_t length, row_bytes, count;
};

/* The positions of the first `count` true elements, and zeroes if there are fewer. */
struct nonzero_step {
    struct operand mask /* bool */, output /* i64 */;
    int64_t length, count;
};

/* With edges (bins + 1 ascending values, of the input's dtype: f32, f64 or i64), bin i is
 * [edges[i], edges[i + 1]) and the last one is closed. Without, the input is i64 and is the bin.
 * Anything outside is not counted. The output is i64, or f64 where there are f64 weights, and
 * is on the device. */
struct histogram_step {
    struct operand input, edges, weights, output;
    int64_t length, bins;
};

/* Row-major with rows `lead` apart, or if transposed, column-major with columns `lead` apart. */
struct matrix {
    struct operand at;
    bool transposed;
    int64_t lead, batch_stride; /* in elements; a batch stride of 0 broadcasts */
};

/* (batch, m, k) @ (batch, k, n), all on the device, of one dtype: a float, or i64. */
struct matmul_step {
    struct matrix a, b;
    struct operand output;
    int64_t batch, m, n, k;
};

enum {
    ATTENTION_GRAIN = 8,
    ATTENTION_MAX_WIDTH = 128,
    ATTENTION_MAX_KEYS = 1 << 14, /* slices cut only between queries */
};

/* softmax(queries @ keys.mT * scale + mask) @ values, in f16 with sums in f32. Each operand has the
 * `rank` axes of `shape`, and then a matrix. But for the mask, a matrix has contiguous rows, and
 * widths, offsets and strides are multiples of ATTENTION_GRAIN elements. A query that may see no
 * key gives zeroes. */
struct attention_step {
    struct strided queries, keys, values, mask /* f32, optional */, output;
    uint32_t rank;
    int64_t shape[GPUOPS_MAX_RANK];
    int64_t query_count, key_count, key_width, value_width;
    float scale;
    bool is_causal; /* query i sees keys 0 to i */
};

enum {
    FFT_MAX_RANK = 3
};

enum fft_kind {
    FFT_FORWARD,
    FFT_INVERSE,
    FFT_FROM_REAL, /* forward; of the last axis, the output has length / 2 + 1 values */
    FFT_TO_REAL,   /* the inverse of that, at rank 1, of values that a real signal can have */
};

/* Unscaled Fourier transforms of (batch, lengths...), where every length is at least 2. Both
 * operands are f32 or f64, start at a multiple of 16 bytes, and hold a complex value as two. */
struct fft_step {
    struct operand input, output;
    enum fft_kind kind;
    uint32_t rank;
    int64_t batch, lengths[FFT_MAX_RANK];
};

/* The values of one transform, on its complex side if `halved` and there is a real side. */
static inline int64_t fft_count(const struct fft_step *fft, bool halved) {
    int64_t count = fft->lengths[fft->rank - 1];
    if (halved && fft->kind >= FFT_FROM_REAL)
        count = count / 2 + 1;
    for (uint32_t axis = 0; axis + 1 < fft->rank; axis++)
        count *= fft->lengths[axis];
    return count;
}

static inline bool fft_has_factor_above(int64_t length, int64_t prime) {
    for (int64_t factor = 2; factor <= prime; factor++)
        while (length % factor == 0)
            length /= factor;
    return length > 1;
}

enum linalg_routine {
    LINALG_SOLVE,    /* a @ left = b */
    LINALG_LU,       /* both factors in `left`, and `pivots`, as from LAPACK's getrf */
    LINALG_CHOLESKY, /* of the lower triangle of a, in that of `left` */
    LINALG_QR,       /* Q in `left`, and R in the upper triangle of `right`, which is (m, n) */
    LINALG_EIGH,     /* of the lower triangle: ascending `values`, and perhaps vectors in `left` */
    LINALG_SVD, /* for m >= n: descending `values`, and perhaps U in `left` and (n, n) Vh in `right`
                 */
};

enum {
    LINALG_MAX_ELEMENTS = 1 << 29 /* of one matrix: the libraries count in 32 bits */
};

/* A routine for each of `batch` matrices. All are column-major and f32 or f64: `a` is (m, n) and
 * finite, and `b` and `left` are (m, k). There are n real values and n pivots. Only QR and SVD
 * take a matrix that is not square. A routine's other operands are absent. */
struct linalg_step {
    struct operand a, b, left, right, values, pivots /* i64 */;
    enum linalg_routine routine;
    bool is_complex; /* then an element of a matrix is two numbers */
    int64_t batch, m, n, k;
};

/* A hash set, laid out as keys.h says. */
struct set_operand {
    struct operand table; /* u64 */
    uint64_t seed;        /* odd */
    uint32_t bits;        /* of a slot's number: at least 4 */
    bool mixes_signs;     /* u64 meets another integer dtype, so no key from 2^63 on is a member */
};

static inline int64_t set_table_words(const struct set_operand *set) {
    return (9LL << set->bits) / 8 + 1;
}

/* STEP_MAKE_SET fills the set with the input's elements, which take at most half of its slots, and
 * has no other output. STEP_ISIN says whether each element is in the set. A NaN never is. */
struct set_step {
    struct operand input, output /* bool */;
    struct set_operand set;
    int64_t length;
};

/* For each of `count` values, how many of the `length` sorted elements, of the same dtype, come
 * before it in a sort. Equal ones do only if `counts_equal`. */
struct bisect_step {
    struct operand sorted, values, output /* i64 */;
    int64_t length, count;
    bool counts_equal;
};

enum {
    SEARCH_MAX_TESTS = 4
};

/* Whether a row's element of `column` is in the set, if there is one, or else compares so with the
 * constant. */
struct row_test {
    struct operand column;
    int64_t query_stride; /* from one query's column to the next, in elements */
    struct set_operand set;
    enum opcode comparison;
    uint16_t constant_buffer; /* as in struct elements */
    uint64_t constant;
};

/* The best k of (row_count, width) f32, f16, bf16, i8 or u8 rows for each of (query_count, width)
 * queries of a float dtype, i8 or u8. The engine runs it together with other jobs': see search.h.
 */
struct search_step {
    struct operand rows, queries, bias /* f32, optional */, ids /* integers, optional */;
    struct operand scores /* f32 */, found /* as the ids, or i64 */;
    int64_t row_count, width, row_stride /* in elements */, query_count, k;
    uint32_t
        row_count_buffer; /* unless 0, the entry of the job's buffers that has the count instead */
    gpuops_metric metric;
    /* A row is a candidate if the table has the bit whose number the tests' outcomes spell. */
    uint16_t truth_table;
    uint32_t test_count;
    struct row_test tests[SEARCH_MAX_TESTS];
};

/* Less is better. */
#define SEARCH_IS_DISTANCE(metric) ((metric) == GPUOPS_L2 || (metric) == GPUOPS_HAMMING)

static inline int64_t search_row_count(const struct search_step *search, const uint64_t *buffers) {
    return search->row_count_buffer ? (int64_t)buffers[search->row_count_buffer]
                                    : search->row_count;
}

enum step_kind {
#define STEP(kind, ...) STEP_##kind,
#define SPECIAL_STEP STEP
#include "kernels/steps.def"
    STEP_KIND_COUNT,
};

struct step {
    enum step_kind kind;
    /* For group.h. A step means the same without them. */
    uint8_t group_rest;   /* the steps of its group from this one on; 0 if it is in none */
    bool output_is_local; /* only its group reads the output */
    union {
        struct copy_step copy;
        struct copy_list_step copy_list;
        struct map_step map;
        struct reduce_step reduce;
        struct scan_step scan;
        struct order_step order;
        struct softmax_step softmax;
        struct gather_step gather;
        struct scatter_step scatter;
        struct nonzero_step nonzero;
        struct histogram_step histogram;
        struct matmul_step matmul;
        struct set_step set;
        struct bisect_step bisect;
        struct attention_step attention;
        struct fft_step fft;
        struct linalg_step linalg;
        struct search_step search;
        const struct kernel_launch *launch; /* a trusted kernel: see user_kernel.h */
    };
};

enum step_trait {
    STEP_CAN_FAIL = 1,     /* may write a step_report */
    STEP_USES_LIBRARY = 2, /* so `prepare` may be slow, and may load a kernel */
    /* Its library calls cannot be cut and may take seconds, so it runs on QUEUE_LIBRARY. */
    STEP_BLOCKS = 4,
};

enum operand_trait {
    IS_OUTPUT = 1,
    /* Never in host memory. The step reads it more than once, or reads back what it writes, which
     * is slow across the bus, and which the client could change meanwhile. */
    ON_DEVICE = 2,
    DROPPABLE = 4, /* an output that is made absent if nothing reads it */
};

enum {
    STEP_MAX_OPERANDS = 6 + 2 * SEARCH_MAX_TESTS
};

struct operand_use {
    struct operand *operand;
    uint8_t traits;
    uint8_t position; /* in its row of steps.def */
};

struct step_operands {
    unsigned count;
    struct operand_use all[STEP_MAX_OPERANDS];
};

bool step_has_trait(const struct step *step, enum step_trait trait);
/* Those that are not absent, in the order of steps.def. They point into the step. */
struct step_operands step_operands(const struct step *step);

/* Ends the message for an index that `refuses_negative` stops. */
#define SEARCH_PADDING_CAUSE                                                           \
    "comes from a search's padding, which stands for no row, or is negative like it; " \
    "use take(x, rows, axis=0, fill=...)"

enum step_failure {
    /* For these three, the index is the matrix's place in its batch. */
    FAILURE_SINGULAR = -1,
    FAILURE_NOT_POSITIVE = -2,
    FAILURE_NO_CONVERGENCE = -3,
    FAILURE_NO_MEMORY = -4,
    FAILURE_OF_LIBRARY = -5, /* the index is the library's status */
};

/* How a step says that an index was out of range, or, with a step_failure in place of the length,
 * what else went wrong. In host memory that only the daemon maps. */
struct step_report {
    int64_t index;
    int64_t length; /* 0 while nothing is wrong */
};

/* For host threads. The first report stays. */
static inline void step_report_once(struct step_report *report, int64_t index, int64_t length) {
    int64_t nothing_wrong = 0;
    if (__atomic_compare_exchange_n(&report->length, &nothing_wrong, length, false,
                                    __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        report->index = index;
}
