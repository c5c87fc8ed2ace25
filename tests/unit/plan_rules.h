/* Checks a plan against all that step.h and expr.h promise a backend. */
#pragma once

#include "server/plan/language/expr.h"

/* The first rule that the plan breaks, or null. */
const char *plan_broken_rule(const struct plan *plan, const struct plan_request *request,
                             size_t variable_count);
