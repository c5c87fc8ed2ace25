/* The executors that run the steps of plans. */
#pragma once

#include "server/engine/executor.h"

/* Each launch takes some microseconds of the daemon's thread, and others' requests wait meanwhile.
 * So an executor stops after about this long, and goes on in the next turn. */
#define LAUNCHING_NS (50 * MICROSECOND)

extern const struct executor_ops batch_executor, express_executor, quick_executor, bulk_executor,
    library_executor, search_executor;
