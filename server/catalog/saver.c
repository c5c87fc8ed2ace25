/* When to save, and the commits that saves share. */
#include "server/catalog/saver.h"

#include "server/base/counters.h"
#include "server/base/log.h"
#include "server/catalog/save.h"
#include "server/engine/engine.h"
#include "server/memory/pool.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    /* Unless someone waits, a name that keeps changing is written at no more than this rate. */
    BYTES_EACH_MILLISECOND = 128 << 10,
    STARTS_IN_ONE_TURN = 8,
    MAX_LARGE_SAVES = 16,
    MAX_COMMIT_BYTES = 4 << 20,
};

static const uint64_t RETRY_NS = 2 * SECOND;

static uint64_t last_commit(const struct catalog *catalog) {
    return catalog->file.image->committed;
}

/* Gives the failure's number. */
static uint64_t note_failure(struct disk *disk, const struct error *error) {
    if (strcmp(error->message, disk->last_failure.message) != 0 &&
        (!disk->failed_ns || now_ns() - disk->failed_ns >= RETRY_NS))
        log_message(LOG_ERR, "named arrays are not being saved: %s", error->message);
    disk->last_failure = *error;
    disk->failed_ns = now_ns();
    counters.disk_failures++;
    wait_queue_wake(&disk->progress);
    return ++disk->failure_count;
}

/* The manifest still lists the files, so the next daemon must see other stamps than it has. */
static void note_loss(struct catalog *catalog) {
    replica_note_loss(&catalog->disk);
    for (struct entry *entry = catalog->entries; entry; entry = entry->hh.next)
        if (replica_is_live(entry->replica))
            catalog_touch(catalog, entry, false);
}

/* The end of a save */

static void start_commit(struct catalog *catalog);

/* The manifest no longer lists the name's earlier file. */
static void note_stored(struct replica *replica, const struct stored *stored) {
    if (replica->stored_file != stored->file) {
        data_file_discard(&replica->catalog->disk, replica->stored_file, replica->is_damaged);
        replica->is_damaged = false;
    }
    replica->stored_file = stored->file;
    replica->may_be_stored = stored->file;
    replica->may_be_shared = stored->audience.kind != AUDIENCE_NONE;
    replica->was_reclaimed = false;
    replica->failure = 0;
}

static bool is_wanted(const struct replica *replica) {
    return replica->first_unsaved && replica->wanted >= replica->first_unsaved;
}

static void end_save(struct save *save, bool is_committed) {
    struct disk *disk = &save->catalog->disk;
    uint64_t failure = save->failure.status ? note_failure(disk, &save->failure) : 0,
             now = now_ns();
    struct replica *first = NULL;
    for (const struct part *part = save->parts; part < save->parts + save->count; part++) {
        struct replica *replica = part->replica;
        if (is_committed) {
            note_stored(replica, &part->change.stored);
        } else if (replica->first_in_save) {
            bool stays_in_group = !replica->was_removed;
            replica_note(replica, replica->first_in_save, stays_in_group ? first : NULL);
            first = first || !stays_in_group ? first : replica;
        }
        if (failure) {
            replica->failure = failure;
            replica->wanted = 0;
        }
        if (save->has_begun) {
            replica->saved_ns = now;
            replica->last_saved_bytes = replica->bytes_in_save;
        }
        replica->save = NULL;
        replica->first_in_save = replica->bytes_in_save = 0;
    }
    for (const struct part *part = save->parts; part < save->parts + save->count; part++)
        replica_release(part->replica);
    save_free(save);
    wait_queue_wake(&disk->progress);
    disk_wake_by(disk, now);
}

/* The next save takes up the new file. After a failure, it tries another rewrite. */
static void end_rewrite(struct save *save, bool is_written) {
    struct replica *replica = save->parts[0].replica;
    struct disk *disk = &save->catalog->disk;
    if (save->failure.status)
        note_failure(disk, &save->failure);
    replica->rewrite = NULL;
    if (is_written)
        replica_note(replica, last_commit(save->catalog), NULL);
    else
        replica->new_copy.file = 0;
    replica_release(replica);
    save_free(save);
    disk_wake_by(disk, 0);
}

static void on_save_end(struct save *save, enum save_outcome outcome) {
    if (save->is_rewrite) {
        end_rewrite(save, outcome == SAVE_WRITTEN);
        return;
    }
    if (outcome != SAVE_WRITTEN) {
        end_save(save, false);
        return;
    }
    for (const struct part *part = save->parts; part < save->parts + save->count; part++)
        part->replica->may_be_stored = true;
    list_append(&save->catalog->disk.to_commit, &save->in_commit);
    start_commit(save->catalog);
}

/* Commits */

struct commit {
    struct task task;
    struct catalog *catalog;
    struct link saves;
    struct stored_change *changes;
    uint64_t last_stamp;
    struct error error;
};

static void run_commit(struct task *task) {
    struct commit *commit = CONTAINER_OF(task, struct commit, task);
    state_folder_commit(&commit->catalog->disk.folder, commit->changes, commit->last_stamp,
                        &commit->error);
}

static void end_commit(struct task *task) {
    struct commit *commit = CONTAINER_OF(task, struct commit, task);
    struct catalog *catalog = commit->catalog;
    struct disk *disk = &catalog->disk;
    bool failed = commit->error.status;
    disk->needs_checkpoint = disk->folder.needs_checkpoint;
    if (disk->folder.was_emptied)
        note_loss(catalog);
    disk->failure = failed && (disk->needs_checkpoint || !commit->changes)
                        ? note_failure(disk, &commit->error)
                        : 0;
    if (!failed) {
        disk->last_stamp = commit->last_stamp;
        counters.disk_commits++;
    }
    LIST_FOR_EACH (struct save, save, &commit->saves, in_commit) {
        if (failed && !save->is_large)
            save_put_back(save);
        save->failure = commit->error;
        end_save(save, !failed);
    }
    disk->is_committing = false;
    disk_wake_by(disk, 0);
    if (!list_is_empty(&disk->to_commit))
        start_commit(catalog);
    free(commit);
}

static void start_commit(struct catalog *catalog) {
    struct disk *disk = &catalog->disk;
    if (disk->is_committing)
        return;
    struct commit *commit = malloc(sizeof *commit);
    if (!commit) {
        disk_wake_by(disk, now_ns() + SAVE_DELAY_NS);
        return;
    }
    *commit = (struct commit){.task = {.run = run_commit, .destroy = end_commit},
                              .catalog = catalog,
                              .last_stamp = last_commit(catalog) + STAMPS_AHEAD};
    list_init(&commit->saves);
    uint64_t bytes = 0;
    /* On a full disk a removal may succeed alone, so it then shares no commit. */
    bool is_failing = disk->failed_ns && now_ns() - disk->failed_ns < 2 * RETRY_NS;
    LIST_FOR_EACH (struct save, save, &disk->to_commit, in_commit) {
        if (bytes > (is_failing ? 0 : MAX_COMMIT_BYTES))
            break;
        list_remove(&save->in_commit);
        list_append(&commit->saves, &save->in_commit);
        for (struct part *part = save->parts; part < save->parts + save->count; part++) {
            part->change.next = commit->changes;
            commit->changes = &part->change;
            bytes += sizeof part->change + (part->change.patch ? part->change.patch->size : 0);
        }
    }
    disk->is_committing = true;
    task_start(TASK_COMMIT, &commit->task);
    task_release(&commit->task);
}

/* Starting saves */

static bool has_folder(const struct disk *disk) {
    return disk->folder.lock >= 0;
}

/* UINT64_MAX if it has to wait for another save to end. */
static uint64_t group_due_ns(const struct disk *disk, const struct replica *leader) {
    uint64_t first_change = UINT64_MAX, earliest = 0, bytes = 0;
    bool wanted = false, failed = false;
    for (const struct replica *member = leader; member; member = replica_next_in_group(member)) {
        if (member->save)
            return UINT64_MAX;
        uint64_t dirty = replica_dirty_bytes(member);
        uint64_t pause_ns =
            MIN(dirty, member->last_saved_bytes) / BYTES_EACH_MILLISECOND * MILLISECOND;
        earliest = MAX(earliest, member->saved_ns + MAX(pause_ns, member->failure ? RETRY_NS : 0));
        first_change = MIN(first_change, member->changed_ns);
        bytes += dirty;
        wanted |= is_wanted(member);
        failed |= member->failure;
    }
    if (bytes > SMALL_SAVE_BYTES &&
        (disk->starts_nothing_large || disk->large_count >= MAX_LARGE_SAVES))
        return UINT64_MAX;
    return wanted || (disk->is_flushing && !failed) ? 0
                                                    : MAX(first_change + SAVE_DELAY_NS, earliest);
}

static bool may_start(const struct disk *disk) {
    return !disk->needs_checkpoint && !disk->is_halted && !disk->engine->fatal_error.status;
}

static void start_save(struct disk *disk, struct replica *leader) {
    if (!save_start(leader, on_save_end))
        disk_wake_by(disk, now_ns() + SAVE_DELAY_NS);
}

/* A save changes the list, so the search starts over after each. */
static bool start_one(struct disk *disk, uint64_t now) {
    LIST_FOR_EACH (struct replica, replica, &disk->unsaved, in_unsaved) {
        uint64_t due = replica->leader == replica ? group_due_ns(disk, replica) : UINT64_MAX;
        if (due <= now) {
            start_save(disk, replica);
            return true;
        }
        /* A name that must wait for its turn may meanwhile get a change that leaves less to save.
         */
        if (due != UINT64_MAX)
            disk_wake_by(disk, MIN(due, now + 2 * SAVE_DELAY_NS));
    }
    return false;
}

static void on_timer(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    struct catalog *catalog = context;
    struct disk *disk = &catalog->disk;
    uint64_t now = now_ns();
    disk->timer_ns = 0;
    if (disk->engine->fatal_error.status)
        wait_queue_wake(&disk->progress);
    if (!has_folder(disk) || disk->is_halted)
        return;
    bool needs_commit =
        disk->needs_checkpoint || last_commit(catalog) + STAMPS_AHEAD / 2 > disk->last_stamp;
    if (needs_commit && disk->failure && now < disk->failed_ns + RETRY_NS)
        disk_wake_by(disk, disk->failed_ns + RETRY_NS);
    else if (needs_commit || !list_is_empty(&disk->to_commit))
        start_commit(catalog);
    int started = 0;
    while (started < STARTS_IN_ONE_TURN && may_start(disk) && start_one(disk, now))
        started++;
    if (started == STARTS_IN_ONE_TURN)
        disk_wake_by(disk, now);
}

/* Waiting */

struct disk_waiter saver_waiter(const struct catalog *catalog) {
    return (struct disk_waiter){last_commit(catalog), catalog->disk.failure_count};
}

static enum disk_progress await_one(struct disk *disk, struct disk_waiter waiter,
                                    struct replica *replica, struct error *error) {
    if (!replica || !replica_lacks(replica, waiter.stamp))
        return DISK_HAS_IT;
    const struct error *fatal = &disk->engine->fatal_error;
    if (!has_folder(disk) || fatal->status ||
        MAX(replica->failure, disk->failure) > waiter.earlier_failures) {
        error_format(error, GPUOPS_DISK_FAILED, "a change is in memory, but not on disk: %.400s",
                     (fatal->status ? fatal : &disk->last_failure)->message);
        return DISK_FAILED;
    }
    replica->wanted = MAX(replica->wanted, waiter.stamp);
    return DISK_PENDING;
}

enum disk_progress saver_await(struct catalog *catalog, struct disk_waiter waiter,
                               const struct name_key *key, struct error *error) {
    struct disk *disk = &catalog->disk;
    struct replica *named = key ? replica_find(disk, key) : NULL;
    enum disk_progress progress = await_one(disk, waiter, named, error);
    for (struct replica *replica = key ? NULL : disk->names; replica && progress != DISK_FAILED;
         replica = replica->hh.next) {
        enum disk_progress its = await_one(disk, waiter, replica, error);
        progress = MAX(progress, its);
    }
    if (progress != DISK_PENDING)
        return progress;
    /* Whatever happens here is heard of in a later turn, when the caller is waiting. */
    if (disk->needs_checkpoint)
        disk->failed_ns = MIN(disk->failed_ns, now_ns() - RETRY_NS);
    if (!named || !named->save)
        disk_wake_by(disk, 0);
    return progress;
}

/* Start and stop */

static bool reclaim(void *context, const struct account *owner) {
    struct disk *disk = context;
    bool any = false;
    LIST_FOR_EACH (struct save, save, &disk->saves, link)
        any |= save->is_large && save_reclaim(save, owner);
    return any;
}

bool saver_start(struct catalog *catalog, struct engine *engine, struct event_base *events,
                 const struct error *failure, struct error *error) {
    struct disk *disk = &catalog->disk;
    if (!(disk->timer = evtimer_new(events, on_timer, catalog)))
        return fail_no_memory(error);
    disk->engine = engine;
    disk->last_file = disk->folder.last_file;
    disk->last_stamp = disk->folder.last_stamp;
    disk->needs_checkpoint = disk->folder.needs_checkpoint;
    disk->is_enabled = true;
    catalog->allocator->reclaim = reclaim;
    catalog->allocator->reclaim_context = disk;
    if (failure->status) {
        disk->failure = note_failure(disk, failure);
        disk_wake_by(disk, disk->failed_ns + RETRY_NS);
    }
    return true;
}

void saver_close(struct catalog *catalog) {
    struct disk *disk = &catalog->disk;
    catalog->allocator->reclaim = NULL;
    if (disk->timer)
        event_free(disk->timer);
    while (catalog->allocator->idle_bytes && pool_trim_one(catalog->allocator, &disk->account))
        continue;
    state_folder_close(&disk->folder);
}

void saver_hurry(struct catalog *catalog, bool only_small) {
    struct disk *disk = &catalog->disk;
    if (!disk->is_enabled)
        return;
    disk->is_flushing = true;
    disk->is_halted = false;
    disk->starts_nothing_large = only_small;
    LIST_FOR_EACH (struct save, save, &disk->saves, link)
        if (save->is_large && (only_small || save->is_rewrite))
            job_stop(&save->job, GPUOPS_CANCELLED);
    if (!only_small && !disk->is_committing && state_folder_was_emptied(&disk->folder))
        note_loss(catalog);
    /* What has failed gets one more try. */
    for (struct replica *replica = disk->names; replica; replica = replica->hh.next)
        replica->failure = 0;
    disk->failure = has_folder(disk) ? 0 : disk->failure;
    disk_wake_by(disk, 0);
}

bool saver_is_busy(const struct catalog *catalog) {
    struct disk *disk = (struct disk *)&catalog->disk;
    if (!disk->is_enabled || disk->engine->fatal_error.status)
        return false;
    if (!list_is_empty(&disk->saves) || disk->is_committing)
        return true;
    LIST_FOR_EACH (struct replica, replica, &disk->unsaved, in_unsaved)
        if (replica->leader == replica && !group_due_ns(disk, replica))
            return !disk->failure && !disk->is_halted;
    return false;
}

bool saver_is_writing(const struct catalog *catalog) {
    LIST_FOR_EACH (struct save, save, &catalog->disk.saves, link)
        if (save->has_begun)
            return true;
    return catalog->disk.is_committing;
}

void saver_halt(struct catalog *catalog) {
    catalog->disk.is_halted = true;
    LIST_FOR_EACH (struct save, save, &catalog->disk.saves, link)
        job_stop(&save->job, GPUOPS_CANCELLED);
}

bool saver_finish(struct catalog *catalog, struct error *error) {
    struct disk *disk = &catalog->disk;
    struct disk_summary summary = saver_summary(catalog);
    if (summary.unsaved_names)
        return fail(error, GPUOPS_DISK_FAILED,
                    "the last changes to %" PRIu64 " named arrays are lost: %.400s",
                    summary.unsaved_names,
                    disk->failure_count ? disk->last_failure.message : "the device is stuck");
    /* If this fails, the manifest keeps its patches. */
    struct error unused;
    if (counters.disk_commits && !disk->is_committing)
        state_folder_checkpoint(&disk->folder, 0, &unused);
    return true;
}

uint64_t saver_unsaved_bytes(const struct replica *replica) {
    uint64_t bytes =
        replica->bytes_in_save + (replica->first_unsaved ? replica_dirty_bytes(replica) : 0);
    return MIN(bytes, replica_array_bytes(replica));
}

struct disk_summary saver_summary(const struct catalog *catalog) {
    const struct disk *disk = &catalog->disk;
    struct disk_summary summary = {0};
    bool is_failing = disk->failure, has_damage = false;
    for (const struct replica *replica = disk->names; replica; replica = replica->hh.next) {
        bool is_unavailable = replica->entry && replica->entry->unavailable;
        summary.unsaved_names += replica_lacks(replica, UINT64_MAX);
        summary.unsaved_bytes += saver_unsaved_bytes(replica);
        summary.unavailable_names += is_unavailable;
        is_failing |= replica->failure;
        has_damage |= is_unavailable && replica->is_damaged;
    }
    if (is_failing)
        snprintf(summary.trouble, sizeof summary.trouble,
                 "named arrays are not being saved: %.400s", disk->last_failure.message);
    else if (has_damage)
        snprintf(summary.trouble, sizeof summary.trouble,
                 "a saved array is damaged: see the log, or gpuopsctl ls --all");
    return summary;
}
