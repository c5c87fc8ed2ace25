/* Finds the rows that steps have in common. */
#include "kernels/group.h"

#include "proto/util.h"

#include <string.h>

enum {
    /* A kernel for any length wastes most of its work on shorter rows, so even one step gains. */
    SHORT_ROW = 128,
    MANY_ROWS = 4096,
    /* Where rows are strided, neighbouring threads take neighbouring rows. They can hold shorter
     * ones than this, and only reduce others. */
    STRIDED_ROW = 4,
    /* Maps that write pieces no longer than this into the same rows leave cache lines half full. */
    SHORT_PIECE = 32,
};

static int64_t count_of(const struct elements *elements) {
    int64_t count = 1;
    for (uint32_t axis = 0; axis < elements->rank; axis++)
        count *= elements->shape[axis];
    return count;
}

static bool add_row_axis(struct row_view *view, int64_t length, int64_t stride) {
    uint32_t rank = view->rank;
    if (length == 1)
        return true;
    if (rank && view->stride[rank - 1] * view->shape[rank - 1] == stride) {
        view->shape[rank - 1] *= length;
        return true;
    }
    if (rank == GROUP_MAX_RANK)
        return false;
    view->shape[rank] = length;
    view->stride[view->rank++] = stride;
    return true;
}

/* Cuts the last axis into rows of `length`. */
static bool strided_view(const struct elements *elements, const struct strided *operand,
                         int64_t length, struct row_view *view) {
    *view = (struct row_view){.at = operand->at, .length = 1};
    if (!elements->rank)
        return true;
    uint32_t last = elements->rank - 1;
    if (elements->shape[last] % length)
        return false;
    if (length > 1 && operand->stride[last]) {
        view->length = length;
        view->column_stride = operand->stride[last];
    }
    bool fits = add_row_axis(view, elements->shape[last] / length, operand->stride[last] * length);
    for (uint32_t axis = last; fits && axis--;)
        fits = add_row_axis(view, elements->shape[axis], operand->stride[axis]);
    return fits;
}

static struct row_view contiguous_view(struct operand at, int64_t rows, int64_t length) {
    struct row_view view = {.at = at, .length = length, .column_stride = length > 1};
    add_row_axis(&view, rows, length);
    return view;
}

static bool views_are_equal(const struct row_view *a, const struct row_view *b) {
    return a->at.dtype == b->at.dtype && a->length == b->length &&
           a->column_stride == b->column_stride && !memcmp(a->shape, b->shape, sizeof a->shape) &&
           !memcmp(a->stride, b->stride, sizeof a->stride);
}

static bool add_view(struct row_group *group, const struct row_view *view, uint8_t *number) {
    for (*number = 0; *number < group->view_count; ++*number) {
        const struct row_view *other = &group->views[*number];
        if (other->at.buffer != view->at.buffer || other->at.offset != view->at.offset)
            continue;
        if (!view->is_output && views_are_equal(other, view))
            return true;
        if (view->is_output || other->is_output)
            return false;
    }
    if (group->view_count == GROUP_MAX_VIEWS)
        return false;
    group->views[group->view_count++] = *view;
    return true;
}

static bool add_member(struct row_group *group, const struct step *step,
                       struct group_member *member) {
    const struct elements *elements = group_elements(step);
    int64_t count = elements ? count_of(elements) : step->softmax.rows * step->softmax.length;
    if (count % group->rows)
        return false;
    int64_t length = member->length = count / group->rows;
    member->input_count = elements ? elements->formula.input_count : 1;
    struct row_view view;
    for (unsigned i = 0; i < member->input_count; i++) {
        if (!elements)
            view = contiguous_view(step->softmax.input, group->rows, length);
        else if (!strided_view(elements, &elements->inputs[i], length, &view))
            return false;
        if (!add_view(group, &view, &member->inputs[i]))
            return false;
    }
    if (step->kind == STEP_REDUCE)
        view = contiguous_view(step->reduce.output, group->rows, 1);
    else if (step->kind == STEP_SOFTMAX)
        view = contiguous_view(step->softmax.output, group->rows, length);
    else if (!strided_view(elements, &step->map.output, length, &view))
        return false;
    view.is_output = true;
    group->length = MAX(group->length, length);
    return add_view(group, &view, &member->output);
}

/* The rows that a step works along. 0 for a reduction over several axes that do not merge. */
static int64_t own_rows(const struct step *step) {
    const struct elements *elements = group_elements(step);
    if (!elements)
        return step->softmax.rows;
    if (step->kind == STEP_REDUCE && elements->rank != step->reduce.kept_rank + 1)
        return 0;
    bool has_columns = step->kind == STEP_REDUCE ||
                       (elements->rank > 1 && step->map.output.stride[elements->rank - 1] == 1);
    return count_of(elements) / (has_columns ? elements->shape[elements->rank - 1] : 1);
}

bool row_views_interleave(const struct row_view *a, const struct row_view *b) {
    if (a->at.offset > b->at.offset)
        return row_views_interleave(b, a);
    int64_t gap = (b->at.offset - a->at.offset) / (int64_t)dtype_size(a->at.dtype);
    return a->at.buffer == b->at.buffer && a->at.dtype == b->at.dtype && a->rank == 1 &&
           b->rank == 1 && a->stride[0] == b->stride[0] && a->column_stride == (a->length > 1) &&
           b->column_stride == (b->length > 1) && a->length <= gap &&
           gap + b->length <= a->stride[0];
}

/* Maps alone gain only where they fill the same short rows, as those of a `stack` do. */
static bool fills_short_rows(const struct row_group *group, size_t count) {
    const struct row_view *first = &group->views[group->members[0].output];
    for (size_t i = 1; i < count; i++)
        if (!row_views_interleave(first, &group->views[group->members[i].output]))
            return false;
    return count > 1 && group->length <= SHORT_PIECE;
}

/* `leader` is the first step that is no map. A softmax lays threads over a row in another way than
 * a reduction, or a softmax of another dtype, and the bits follow from that. */
static bool follows_leader(const struct row_group *group, const struct step *const *steps,
                           size_t count, const struct step *leader) {
    for (size_t i = 0; i < count; i++) {
        const struct step *step = steps[i];
        int64_t length = group->members[i].length;
        if (length != group->length && (step->kind != STEP_MAP || length > 1))
            return false;
        if (step->kind != STEP_MAP && (step->kind != leader->kind || own_rows(step) != group->rows))
            return false;
        if (step->kind == STEP_SOFTMAX && step->softmax.input.dtype != leader->softmax.input.dtype)
            return false;
    }
    bool is_strided = false, writes_rows = false;
    for (const struct row_view *view = group->views; view < group->views + group->view_count;
         view++) {
        is_strided |= group->length >= STRIDED_ROW && llabs(view->column_stride) > 1;
        writes_rows |= view->is_output && view->length > 1;
    }
    if (is_strided && writes_rows)
        return false;
    return group->length > 1 && group->length <= GROUP_MAX_LENGTH &&
           (count > 1 || ((is_strided || group->length <= SHORT_ROW) && group->rows >= MANY_ROWS));
}

bool group_describe(const struct step *const *steps, size_t count, struct row_group *group) {
    const struct step *leader = NULL;
    unsigned constants = 0;
    for (size_t i = 0; i < count; i++) {
        if (!group_takes_kind(steps[i]->kind))
            return false;
        if (!leader && steps[i]->kind != STEP_MAP)
            leader = steps[i];
        if (group_elements(steps[i]))
            constants += group_elements(steps[i])->formula.constant_count;
    }
    if (count > GROUP_MAX_STEPS || constants > GROUP_MAX_CONSTANTS || (!leader && count < 2))
        return false;
    group->rows = own_rows(leader ? leader : steps[0]);
    group->length = group->view_count = 0;
    for (size_t i = 0; i < count; i++)
        if (!group->rows || !add_member(group, steps[i], &group->members[i]))
            return false;
    return leader ? follows_leader(group, steps, count, leader) : fills_short_rows(group, count);
}

const struct operand *product_bias(const struct step *product, const struct step *map) {
    if (product->kind != STEP_MATMUL || product->matmul.batch != 1 || map->kind != STEP_MAP)
        return NULL;
    const struct matmul_step *matmul = &product->matmul;
    const struct elements *elements = &map->map.elements;
    const struct formula *formula = &elements->formula;
    struct row_view dense = contiguous_view(matmul->output, matmul->m, matmul->n), view;
    if (formula->length != 3 || formula->input_count != 2 || formula->code[2].opcode != OP_ADD ||
        count_of(elements) != matmul->m * matmul->n ||
        !strided_view(elements, &map->map.output, matmul->n, &view) ||
        !views_are_equal(&view, &dense))
        return NULL;
    const struct operand *bias = NULL;
    bool reads_product = false;
    for (const struct strided *input = elements->inputs; input < elements->inputs + 2; input++) {
        if (!strided_view(elements, input, matmul->n, &view))
            return NULL;
        if (view.at.buffer == dense.at.buffer && view.at.offset == dense.at.offset)
            reads_product = views_are_equal(&view, &dense);
        else if (view.column_stride == 1 && view.rank <= 1 && !view.stride[0])
            bias = &input->at;
    }
    return reads_product ? bias : NULL;
}
