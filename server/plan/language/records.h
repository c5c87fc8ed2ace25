/* Collections in a plan. Their columns are stored with dead rows, which no result may depend on.
 *
 * c["year"] is the live rows alone, and a search reads such a column in place. A filter is given
 * the stored columns: see filters.h. */
#pragma once

#include "server/plan/language/graph.h"
#include "server/plan/language/syntax.h"

/* The value of a variable that is text or has a part in a collection, whose storage is set up. */
struct value record_variable(struct graph *graph, uint32_t index);

typedef struct value term_builder(struct graph *graph, const struct term *term, struct value *args);
/* Calls `build` for a term of which some child has traits. It may change `args`. */
struct value build_with_records(struct graph *graph, const struct term *term, struct value *args,
                                term_builder *build);
