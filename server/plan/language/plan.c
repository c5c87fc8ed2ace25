/* Plans an expression: gives each term its value, in rounds where some must wait for the data. */
#include "server/plan/language/filters.h"
#include "server/plan/language/functions/families.h"
#include "server/plan/language/inlining.h"
#include "server/plan/language/records.h"

enum {
    PLAN_STACK_BYTES = 16 << 10,
    PLAN_MEMORY_BYTES = 24 << 20,
    FUNCTION_PLAN_BYTES = 192 << 20,
    /* Memory stands in for planning time, since it grows alike and is the same in every run. */
    SHORT_PLAN_BYTES = 128 << 10,
    BUCKETS_FOR_EACH_TERM = 4,
};

struct planner {
    struct graph graph;
    const struct expression *expression;
    struct value *values; /* for each term */
    size_t next_term;
    struct plan *plan;
};

static struct value variable_value(struct graph *graph, uint32_t index) {
    const struct argument *argument = &graph->request->arguments[index];
    if (argument->kind != ARGUMENT_ARRAY)
        return numbers_add_argument(&graph->numbers, graph->request, index);
    graph->storages[index].bytes = array_type_bytes(&argument->type);
    graph->storages[index].on_host = argument->on_host;
    if (argument->part || argument->is_text)
        return record_variable(graph, index);
    if (argument->bundle)
        return (struct value){.kind = VALUE_BUNDLE, .variable = index};
    return array_value(lazy_load(graph, argument->type, index));
}

static struct value member_value(struct graph *graph, uint32_t variable,
                                 const struct member *member) {
    int64_t offset = (int64_t)(member->offset / dtype_size(member->type.dtype));
    return array_value(lazy_load_at(graph, member->type, variable, offset));
}

static struct value find_member(struct graph *graph, uint32_t variable, struct value key) {
    if (key.kind != VALUE_TEXT)
        refuse(graph, "a bundle's key is a string, not %s", describe(key).text);
    struct error error;
    const struct member *member =
        bundle_find(graph->request->arguments[variable].bundle, key.text, &error);
    if (!member)
        refuse(graph, "%s", error.message);
    return member_value(graph, variable, member);
}

static struct value unpack(struct graph *graph, const struct term *term, struct value whole) {
    if (length_of(graph, whole) != term->width)
        refuse(graph, "cannot unpack %s into %u names", describe(whole).text, term->width);
    return subscript(graph, whole, integer_value(term->number));
}

static bool is_bool_array(struct value value) {
    return value.kind == VALUE_ARRAY && value.array->type.dtype == GPUOPS_BOOL;
}

/* `tenant == t & alive` is `tenant == (t & alive)`, which nobody means. `flags & 4 == 4` is. */
static struct value check_precedence(struct graph *graph, const struct term *term,
                                     const struct value *operands) {
    bool joins_bool = false, only_bool_arrays = true;
    for (uint32_t i = 0; i < term->child_count; i++) {
        struct value operand = to_operand(graph, operands[i]);
        joins_bool |= i < 2 && (is_bool_array(operand) || operand.kind == VALUE_TRUTH);
        only_bool_arrays &= is_bool_array(operand);
    }
    if (joins_bool && !only_bool_arrays)
        refuse(graph, "& | and ^ bind before a comparison, so it needs brackets: %s",
               term->literal.text);
    return (struct value){.kind = VALUE_NONE};
}

/* Whether the term may be given a free number as this child. */
static bool takes_free_number(const struct term *term, uint32_t child) {
    if (term->function)
        return term->function->free_parameters >> child & 1;
    return term->kind == TERM_OPERATOR || term->kind == TERM_PRECEDENCE;
}

static struct value apply_term(struct graph *graph, const struct term *term, struct value *args) {
    switch (term->kind) {
    case TERM_LITERAL:
        return term->literal;
    case TERM_VARIABLE:
        return variable_value(graph, term->number);
    case TERM_OPERATOR:
        return apply_operator(graph, term->number, args);
    case TERM_MEMBER:
        return member_value(graph, term->width,
                            &graph->request->arguments[term->width].bundle->members[term->number]);
    case TERM_INDEX:
        return args[0].kind == VALUE_BUNDLE ? find_member(graph, args[0].variable, args[1])
                                            : subscript(graph, args[0], args[1]);
    case TERM_UNPACK:
        return unpack(graph, term, args[0]);
    case TERM_PRECEDENCE:
        return check_precedence(graph, term, args);
    default:
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): only a call is left
        return term->function->build(graph, args, term->function->variant);
    }
}

static struct value build_term(struct planner *planner, const struct term *term) {
    struct graph *graph = &planner->graph;
    struct value few[MAX_PARAMETERS] = {0}, *args = few, sequence = {0};
    for (uint32_t i = 0; i < term->child_count; i++)
        if (!planner->values[term->children[i]->index].kind)
            return (struct value){.kind = VALUE_UNKNOWN};
    graph->space.at = term->at;
    graph->space.subject = term->function                ? term->function->name
                           : term->kind == TERM_OPERATOR ? operations[term->number].name
                                                         : NULL;
    graph->next_origin = (uint64_t)(term->index + 1) << 32;
    if (term->kind == TERM_SEQUENCE) {
        sequence = sequence_new(graph, term->number, term->child_count);
        args = sequence.sequence->items;
    }
    bool has_records = false;
    for (uint32_t i = 0; i < term->child_count; i++) {
        args[i] = planner->values[term->children[i]->index];
        has_records |= args[i].is_text || args[i].record_axis || args[i].column;
        if (!takes_free_number(term, i))
            args[i] = numbers_specialise(&graph->numbers, args[i]);
    }

    if (term->kind == TERM_SEQUENCE) {
        for (uint32_t i = 0; i < term->child_count; i++)
            filter_refuse_if_stored(graph, args[i]);
        return sequence;
    }
    return has_records ? build_with_records(graph, term, args, apply_term)
                       : apply_term(graph, term, args);
}

/* The count of results is fixed by the text, so nonzero's tuple, whose length is a rank, is one
 * result: its only vector, or its vectors stacked. */
static const struct lazy *result_array(struct planner *planner, const struct term *term) {
    struct graph *graph = &planner->graph;
    struct value value = planner->values[term->index];
    graph->space.at = term->at;
    graph->space.subject = NULL;
    if (value.record_axis)
        refuse(graph,
               "a stored column has dead rows, and can only be searched: read c[\"column\"]");
    if (value.kind == VALUE_TUPLE && value.sequence->count == 1 &&
        value.sequence->items[0].kind == VALUE_ARRAY)
        value = value.sequence->items[0];
    return to_array(graph, value);
}

/* Resumes at `next_term`. */
static void build_terms(struct planner *planner) {
    const struct expression *expression = planner->expression;
    struct graph *graph = &planner->graph;
    do {
        while (planner->next_term < expression->term_count) {
            size_t index = planner->next_term++;
            if (!planner->values[index].kind)
                planner->values[index] = build_term(planner, expression->terms[index]);
        }
        planner->next_term = 0;
    } while (probe_round_size(graph) && probe_take_round(graph));

    const struct lazy *results[MAX_RESULTS];
    size_t probes = probe_round_size(graph), count = probes ? probes : expression->result_count;
    for (size_t i = 0; i < count; i++)
        results[i] = probes ? graph->probes[graph->answer_count + i].scalar
                            : result_array(planner, expression->results[i]);
    numbers_fix_other_row_counts(&graph->numbers, graph->request);
    planner->plan = place_results(graph, results, count, probes != 0);
}

static void prepare(struct planner *planner) {
    struct graph *graph = &planner->graph;
    graph->has_calls = planner->expression->has_calls;
    if (graph->has_calls)
        planner->expression =
            inline_functions(&graph->space, planner->expression, graph->request->arguments);
    size_t terms = planner->expression->term_count;
    planner->values = workspace_alloc(&graph->space, terms * sizeof *planner->values);
    graph->bucket_count = terms * BUCKETS_FOR_EACH_TERM + 1;
    graph->buckets = workspace_alloc(&graph->space, graph->bucket_count * sizeof *graph->buckets);
    graph->variable_count = (uint32_t)planner->expression->variable_count;
    for (uint32_t i = 0; i < graph->variable_count; i++)
        storage_new(graph, 0);
}

static bool try_to_plan(struct planner *planner) {
    if (!setjmp(planner->graph.space.escape))
        prepare(planner);
    else if (!planner->graph.is_waiting)
        return false;
    planner->graph.is_waiting = false;
    build_terms(planner);
    return true;
}

bool plan_make(const struct expression *expression, const struct plan_request *request,
               struct plan **plan, struct error *error) {
    char first[PLAN_STACK_BYTES];
    struct number numbers[MAX_NUMBERS];
    struct planner planner = {.graph = {.space = {.error = error, .at = {.line = 1, .column = 1}},
                                        .request = request,
                                        .numbers.all = numbers},
                              .expression = expression};
    arena_init(&planner.graph.space.arena, first, sizeof first,
               request->gives_up_early ? SHORT_PLAN_BYTES
               : expression->has_calls ? FUNCTION_PLAN_BYTES
                                       : PLAN_MEMORY_BYTES);
    bool planned = try_to_plan(&planner);
    arena_free(&planner.graph.space.arena);
    if (planned)
        *plan = planner.plan;
    return planned;
}
