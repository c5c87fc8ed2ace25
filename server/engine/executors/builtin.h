/* The executors that run the steps of plans. */
#pragma once

#include "server/engine/executor.h"

extern const struct executor_ops batch_executor, express_executor, quick_executor, bulk_executor,
    library_executor, search_executor;
