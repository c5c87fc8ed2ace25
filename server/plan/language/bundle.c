/* Finds a bundle's members and a function's parameters by name. */
#include "server/plan/language/bundle.h"

#include "proto/util.h"
#include "server/plan/language/spelling.h"

/* A hint looks only at the keys that sort near the wrong one, so that its time is bounded. */
enum {
    HINT_REACH = 8
};

const struct member *bundle_find(const struct bundle *bundle, const char *key,
                                 struct error *error) {
    size_t low = 0, high = bundle->member_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        int order = strcmp(key, bundle->members[middle].key);
        if (!order)
            return &bundle->members[middle];
        if (order < 0)
            high = middle;
        else
            low = middle + 1;
    }
    struct spelling spelling = spelling_start(key, strlen(key));
    for (size_t i = low - MIN(low, HINT_REACH); i < MIN(low + HINT_REACH, bundle->member_count);
         i++)
        spelling_offer(&spelling, bundle->members[i].key);
    error_format(error, GPUOPS_INVALID, "the bundle has no array '%.200s'%s", key,
                 spelling_hint(&spelling).text);
    return NULL;
}

size_t bundle_find_parameter(const struct bundle *bundle, const char *name) {
    size_t index = 0;
    while (index < bundle->parameter_count && strcmp(bundle->parameters[index], name) != 0)
        index++;
    return index;
}
