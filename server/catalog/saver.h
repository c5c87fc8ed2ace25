/* The saver: decides when names are saved, commits the saves, and answers those who wait. */
#pragma once

#include "server/catalog/catalog.h"

/* With the state folder open, or with `failure` if it cannot be made. Commits are noted from here
 * on. */
bool saver_start(struct catalog *catalog, struct engine *engine, struct event_base *events,
                 const struct error *failure, struct error *error);
/* With no save running and no worker left. */
void saver_close(struct catalog *catalog);

/* One who waits for the changes up to a commit. */
struct disk_waiter {
    uint64_t stamp, earlier_failures;
};

enum disk_progress {
    DISK_HAS_IT,
    DISK_PENDING, /* ask again once disk.progress is woken */
    DISK_FAILED,
};

/* For every change so far. */
struct disk_waiter saver_waiter(const struct catalog *catalog);
/* Has the name, or with a null key every name, saved without delay. */
enum disk_progress saver_await(struct catalog *catalog, struct disk_waiter waiter,
                               const struct name_key *key, struct error *error);

/* For a stop: saves everything without delay. For a handover: only what is small, and stops the
 * rest, which the next daemon saves anew. */
void saver_hurry(struct catalog *catalog, bool only_small);
/* Whether it has work that has not failed. */
bool saver_is_busy(const struct catalog *catalog);
/* Whether any of that is past the wait for its locks. */
bool saver_is_writing(const struct catalog *catalog);
/* Starts no more saves, and stops those that have not reached their commit. */
void saver_halt(struct catalog *catalog);
/* At a stop, once it is not busy. False unless everything is on disk. */
bool saver_finish(struct catalog *catalog, struct error *error);

struct disk_summary {
    uint64_t unsaved_names, unsaved_bytes, unavailable_names;
    char trouble[sizeof(struct error)]; /* empty if there is none */
};

struct disk_summary saver_summary(const struct catalog *catalog);
uint64_t saver_unsaved_bytes(const struct replica *replica);
