/* For a sandbox that only the benchmark runs. A client of MPS needs files and a socket that a real
 * sandbox may not open, so this one is not confined. */
#include "server/process/confine.h"

bool confine_files(const struct path_rule *rules, size_t count, struct error *error) {
    (void)rules, (void)count, (void)error;
    return true;
}

bool confine_calls(enum role role, struct error *error) {
    (void)role, (void)error;
    return true;
}
