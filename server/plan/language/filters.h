/* What a plan may do with a collection's stored columns. They include dead rows, which must show in
 * no result and no error, since whoever the collection is shared with can write such a plan.
 *
 * So each term must keep the records apart, and what follows from them ends in a search. */
#pragma once

#include "server/plan/language/graph.h"
#include "server/plan/language/syntax.h"

enum search_parameter {
    SEARCH_ROWS = 0,
    SEARCH_WHERE = 4,
    SEARCH_BIAS,
    SEARCH_IDS,
};

enum {
    /* In place of a record_axis: the first axis, whatever the rank. */
    RECORDS_FIRST = -1
};

/* The last axis of text holds the bytes of one element, and does not count. */
static inline int value_rank(struct value array) {
    return (int)array.array->type.rank - array.is_text;
}

bool term_calls(const struct term *term, const char *name);

/* For a term with a stored child, before it is built. Refuses it, or gives its result's record_axis
 * or RECORDS_FIRST. It may change `args`, so that no dead row can make the term fail. */
int filter_admit(struct graph *graph, const struct term *term, struct value *args);
/* Has a search skip dead rows if it reads stored columns, and says whether it does. */
bool filter_admit_search(struct graph *graph, struct value *args);
void filter_refuse_if_stored(struct graph *graph, struct value value);
