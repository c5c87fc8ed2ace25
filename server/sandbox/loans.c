/* The daemon's record of the spans that one sandbox maps. */
#include "server/sandbox/loans.h"

#include <string.h>

void loans_init(struct loans *loans) {
    loans->by_id = NULL;
    list_init(&loans->foreign);
    list_init(&loans->withdrawn);
}

struct loan *loans_find(struct loans *loans, uint64_t id) {
    struct loan *loan;
    HASH_FIND(hh, loans->by_id, &id, sizeof id, loan);
    return loan;
}

struct loan *loans_add(struct loans *loans, struct span *span, struct account *account,
                       const char *foreign_name) {
    struct loan *loan = malloc(sizeof *loan);
    if (!loan)
        return NULL;
    *loan = (struct loan){.id = span->id, .span = span};
    if (!foreign_name || ((loan->name = strdup(foreign_name)) &&
                          (loan->charge = reader_charge_hold(span, account, false))))
        HASH_ADD(hh, loans->by_id, id, sizeof loan->id, loan);
    if (!loan->hh.tbl) {
        reader_charge_drop(loan->charge);
        free(loan->name);
        free(loan);
        return NULL;
    }
    list_init(&loan->link);
    if (foreign_name)
        list_append(&loans->foreign, &loan->link);
    span_lend(span);
    return loan;
}

bool loans_withdraw(struct loans *loans, uint64_t id) {
    struct loan *loan = loans_find(loans, id);
    if (!loan)
        return false;
    HASH_DEL(loans->by_id, loan);
    list_remove(&loan->link);
    list_append(&loans->withdrawn, &loan->link);
    return true;
}

void loan_return(struct loan *loan) {
    list_remove(&loan->link);
    reader_charge_drop(loan->charge);
    span_return(loan->span);
    free(loan->name);
    free(loan);
}

void loans_return_all(struct loans *loans) {
    while (loans->by_id)
        loans_withdraw(loans, loans->by_id->id);
    LIST_FOR_EACH (struct loan, loan, &loans->withdrawn, link)
        loan_return(loan);
}
