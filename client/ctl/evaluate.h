/* What `search` and `bench search` share. */
#pragma once

#include "client/ctl/arguments.h"

/* From --metric, --where and its NAME=INPUT words, after which where_args has room for one more. */
gpuops_search_options search_options(struct words variables);
