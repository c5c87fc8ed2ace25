/* What other handlers need of named arrays. */
#pragma once

#include "server/requests/request.h"

#include <jansson.h>

/* Before a job runs: whether the client could put under this name. */
bool named_may_put(struct request *request, const char *name);
/* A Run's last stage: puts its results, all or none, and ends the job with the reply as it is. They
 * are new device arrays that only the request holds; the two lists last as long as it does. */
enum job_state named_put_results(struct request *request, const char *const *names,
                                 const struct array *arrays, size_t count);
/* The `arrays` and `all-arrays` topics. Null if memory ran out. */
json_t *named_list(const struct client *client, bool all);
