/* Bundles in requests: their headers are read off the device, and parsed on a worker. */
#pragma once

#include "server/plan/bundle_header.h"
#include "server/requests/request.h"

/* The parsed headers are a cache, so a Run may find one missing: after a restart, for one. This
 * reads that of the version with this serial, whose array the request holds, and starts over. */
enum job_state bundle_find_header(struct request *request, const struct array *bundle,
                                  uint64_t serial);

/* Answers a Query with the parameters and the count of results of a named function. */
enum job_state function_describe(struct request *request, const char *name);

/* For a put whose sources are bound, and whose targets have their kinds. */

/* Checks each bundle. One that is laid out as a file then has no buffer in its target's source. */
enum job_state bundles_check(struct request *request, job_stage *then);
/* Once the new versions are made and cleared: moves those bundles' arrays to their places. */
enum job_state bundles_align(struct request *request, job_stage *then);
/* Remembers the headers, so that the first call need not read them. */
void bundles_publish(struct request *request);
