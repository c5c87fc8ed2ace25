/* First fit, among the temporaries that are still live. */
#include "server/plan/language/temporaries.h"

#include "proto/util.h"

enum {
    TEMPORARY_ALIGNMENT = 256
};

void temporaries_place(struct temporaries *all, struct temporary *temporary, uint32_t step) {
    uint64_t offset = 0;
    struct temporary **link = &all->live;
    while (*link) {
        struct temporary *other = *link;
        if (other->last_step < step) {
            *link = other->next;
        } else if (offset + temporary->bytes <= other->offset) {
            break;
        } else {
            offset = round_up(other->offset + other->bytes, TEMPORARY_ALIGNMENT);
            link = &other->next;
        }
    }
    temporary->offset = offset;
    temporary->next = *link;
    *link = temporary;
    all->bytes = MAX(all->bytes, round_up(offset + temporary->bytes, TEMPORARY_ALIGNMENT));
}
