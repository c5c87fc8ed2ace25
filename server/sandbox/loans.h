/* The daemon's record of the spans that one sandbox maps. */
#pragma once

#include "server/memory/reader_charge.h"

struct loan {
    uint64_t id;
    struct span *span;
    struct reader_charge *charge; /* if the span is another uid's */
    size_t slab_count;            /* that the sandbox has been sent */
    char *name;       /* by which another uid's array was reached; null for the uid's own */
    struct link link; /* among the foreign, or the withdrawn */
    UT_hash_handle hh;
};

struct loans {
    struct loan *by_id;
    struct link foreign;
    struct link withdrawn; /* to be unmapped before the next launch, and only then returned */
};

void loans_init(struct loans *loans);
struct loan *loans_find(struct loans *loans, uint64_t id);
/* Null if memory ran out. */
struct loan *loans_add(struct loans *loans, struct span *span, struct account *account,
                       const char *foreign_name);
/* False if there is no such loan, or it was withdrawn already. */
bool loans_withdraw(struct loans *loans, uint64_t id);
/* Of a withdrawn loan that is no longer mapped. */
void loan_return(struct loan *loan);
/* Once the process has been reaped. */
void loans_return_all(struct loans *loans);
