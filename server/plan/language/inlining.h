/* Puts the body of a function in place of each `call`, before planning. */
#pragma once

#include "server/plan/language/syntax.h"

/* An expression with the same variables and no TERM_INVOCATION, which lives in `space`. */
const struct expression *inline_functions(struct workspace *space,
                                          const struct expression *expression,
                                          const struct argument *arguments);
