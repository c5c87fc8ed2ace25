/* A circular list whose links live inside its members. An unlinked link points to itself. */
#pragma once

#include "proto/util.h"

#include <stdbool.h>

struct link {
    struct link *previous, *next;
};

static inline void list_init(struct link *list) {
    list->previous = list->next = list;
}

static inline bool list_is_empty(const struct link *list) {
    return list->next == list;
}

static inline void list_append(struct link *list, struct link *link) {
    link->previous = list->previous;
    link->next = list;
    list->previous->next = link;
    list->previous = link;
}

static inline void list_remove(struct link *link) {
    link->previous->next = link->next;
    link->next->previous = link->previous;
    list_init(link);
}

#define LIST_FIRST(list, type, member) CONTAINER_OF((list)->next, type, member)

/* What holds the link after `link`. Null at the end, since the list's own link is in no member. */
static inline void *list_after(const struct link *list, const struct link *link, size_t offset) {
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not see list_remove change the head
    return link->next == list ? NULL : (char *)link->next - offset;
}

// NOLINTBEGIN(bugprone-macro-parentheses): `item` is a name that is declared
/* The body may remove `item`, but no other member. */
#define LIST_FOR_EACH(type, item, list, member)                                              \
    for (__typeof__(type) *item = list_after(list, list, offsetof(type, member)),            \
                          *item##_next = NULL;                                               \
         item && (item##_next = list_after(list, &item->member, offsetof(type, member)), 1); \
         item = item##_next)
// NOLINTEND(bugprone-macro-parentheses)
