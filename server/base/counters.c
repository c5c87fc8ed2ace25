/* The one set of counters. */
#include "server/base/counters.h"

#define START_HISTOGRAM(name, bound, scale, help) .name = {.first_bound = (bound)},
struct counters counters = {HISTOGRAMS(START_HISTOGRAM)};
