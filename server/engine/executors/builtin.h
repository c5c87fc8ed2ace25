/* The executors that run the steps of plans. */
#pragma once

#include "server/engine/executor.h"

extern const struct executor_ops express_executor, quick_executor, bulk_executor, search_executor;
