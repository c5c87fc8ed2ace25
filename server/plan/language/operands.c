/* The operands of each kind of step. */
#include "server/plan/language/operands.h"

static void add_output(struct step_operands *list, struct operand *operand) {
    if (operand->dtype)
        list->all[list->count++] = operand;
}

static void add_input(struct step_operands *list, struct operand *operand) {
    add_output(list, operand);
    list->input_count = list->count;
}

static void add_elements(struct step_operands *list, struct elements *elements) {
    for (unsigned i = 0; i < elements->formula.input_count; i++)
        add_input(list, &elements->inputs[i].at);
}

struct step_operands step_operands(struct step *step) {
    struct step_operands list = {0};
    switch (step->kind) {
    case STEP_COPY:
        add_input(&list, &step->copy.source);
        add_output(&list, &step->copy.target);
        break;
    case STEP_MAP:
        add_elements(&list, &step->map.elements);
        add_output(&list, &step->map.output.at);
        break;
    case STEP_REDUCE:
        add_elements(&list, &step->reduce.elements);
        add_output(&list, &step->reduce.output);
        break;
    case STEP_SCAN:
        add_input(&list, &step->scan.input);
        add_output(&list, &step->scan.output);
        break;
    case STEP_SORT:
    case STEP_TOPK:
        add_input(&list, &step->order.input);
        add_output(&list, &step->order.values);
        add_output(&list, &step->order.indices);
        break;
    case STEP_SOFTMAX:
        add_input(&list, &step->softmax.input);
        add_output(&list, &step->softmax.output);
        break;
    case STEP_GATHER:
        add_input(&list, &step->gather.table);
        add_input(&list, &step->gather.indices);
        add_output(&list, &step->gather.output);
        break;
    case STEP_NONZERO:
        add_input(&list, &step->nonzero.mask);
        add_output(&list, &step->nonzero.output);
        break;
    case STEP_HISTOGRAM:
        add_input(&list, &step->histogram.input);
        add_input(&list, &step->histogram.edges);
        add_input(&list, &step->histogram.weights);
        add_output(&list, &step->histogram.output);
        break;
    case STEP_MATMUL:
        add_input(&list, &step->matmul.a.at);
        add_input(&list, &step->matmul.b.at);
        add_output(&list, &step->matmul.output);
        break;
    case STEP_SEARCH:
        add_input(&list, &step->search.rows);
        add_input(&list, &step->search.queries);
        add_input(&list, &step->search.mask);
        add_output(&list, &step->search.scores);
        add_output(&list, &step->search.found);
        break;
    default: /* no expression lowers to the others */
        break;
    }
    return list;
}
