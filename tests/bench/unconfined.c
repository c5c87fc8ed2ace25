/* For a sandbox that only the benchmark runs. It is not confined, and so may join MPS. */
#include "server/process/confine.h"

bool confine_files(const struct path_rule *rules, size_t count, struct error *error) {
    (void)rules, (void)count, (void)error;
    return true;
}

bool confine_from_mps(struct error *error) {
    (void)error;
    return true;
}

bool confine_calls(enum role role, struct error *error) {
    (void)role, (void)error;
    return true;
}
