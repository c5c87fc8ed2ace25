/* Noting what each commit changes. */
#include "server/catalog/replica.h"

#include "server/base/timer.h"
#include "server/catalog/catalog.h"

void disk_init(struct disk *disk, struct allocator *allocator) {
    *disk = (struct disk){.folder = {.fd = -1, .lock = -1, .manifest = -1}};
    account_init(&disk->account, allocator, (uid_t)-1);
    list_init(&disk->unsaved);
    list_init(&disk->saves);
    list_init(&disk->to_commit);
}

struct replica *replica_find(const struct disk *disk, const struct name_key *key) {
    struct replica *replica;
    HASH_FIND_BYHASHVALUE(hh, disk->names, key, sizeof *key, hash_bytes(key, sizeof *key), replica);
    return replica;
}

struct replica *replica_attach(struct catalog *catalog, struct entry *entry) {
    struct replica *replica = replica_find(&catalog->disk, &entry->key);
    if (!replica && (replica = malloc(sizeof *replica))) {
        *replica = (struct replica){.key = entry->key,
                                    .catalog = catalog,
                                    .slot = entry->slot,
                                    .account = entry->owner->account,
                                    .leader = replica};
        list_init(&replica->in_group);
        list_init(&replica->in_unsaved);
        HASH_ADD_BYHASHVALUE(hh, catalog->disk.names, key, sizeof replica->key,
                             hash_bytes(&replica->key, sizeof replica->key), replica);
        if (!replica->hh.tbl) {
            free(replica);
            return NULL;
        }
    }
    if (replica) {
        replica->entry = entry;
        catalog->slot_is_taken[replica->slot] = true;
    }
    return replica;
}

void replica_charge(struct replica *replica, uint64_t bytes) {
    account_refund(replica->account, RESOURCE_DISK, replica->charged_bytes);
    account_force(replica->account, RESOURCE_DISK, bytes);
    replica->charged_bytes = bytes;
}

static void free_replica(struct replica *replica) {
    replica->catalog->slot_is_taken[replica->slot] = false;
    replica_charge(replica, 0);
    free(replica->copy.dirty.bits);
    free(replica->new_copy.dirty.bits);
    free(replica);
}

void replica_release(struct replica *replica) {
    if (replica->entry || replica->first_unsaved || replica->save || replica->rewrite)
        return;
    HASH_DEL(replica->catalog->disk.names, replica);
    free_replica(replica);
}

void replica_free_all(struct disk *disk) {
    struct replica *replica = disk->names;
    HASH_CLEAR(hh, disk->names);
    while (replica) {
        struct replica *next = replica->hh.next;
        free_replica(replica);
        replica = next;
    }
    list_init(&disk->unsaved);
}

static bool is_live(const struct contents *contents) {
    return contents->version && !contents->temporary;
}

bool replica_is_live(const struct replica *replica) {
    return replica->entry && is_live(&replica->entry->contents);
}

uint64_t replica_array_bytes(const struct replica *replica) {
    return replica_is_live(replica) ? array_type_bytes(&replica->entry->contents.type) : 0;
}

uint64_t replica_dirty_bytes(const struct replica *replica) {
    return dirty_bytes(&replica->copy.dirty, replica_array_bytes(replica));
}

void disk_wake_by(struct disk *disk, uint64_t time_ns) {
    if (disk->timer_ns && disk->timer_ns <= time_ns)
        return;
    uint64_t now = now_ns();
    disk->timer_ns = MAX(time_ns, 1);
    timer_set(disk->timer, time_ns > now ? time_ns - now : 0);
}

/* Groups */

static void leave_group(struct replica *replica) {
    struct replica *next_leader =
        replica->leader == replica ? replica_next_in_group(replica) : NULL;
    list_remove(&replica->in_group);
    for (struct replica *member = next_leader; member; member = replica_next_in_group(member))
        member->leader = next_leader;
    replica->leader = replica;
}

static void join_groups(struct replica *leader, struct replica *other) {
    while (leader != other) {
        struct replica *last = CONTAINER_OF(other->in_group.previous, struct replica, in_group);
        list_remove(&last->in_group);
        list_append(&leader->in_group, &last->in_group);
        last->leader = leader;
        if (last == other)
            return;
    }
}

void replica_note(struct replica *replica, uint64_t stamp, struct replica *with) {
    struct disk *disk = &replica->catalog->disk;
    if (!replica->first_unsaved) {
        replica->first_unsaved = stamp;
        replica->changed_ns = now_ns();
        list_append(&disk->unsaved, &replica->in_unsaved);
        disk_wake_by(disk, replica->changed_ns + SAVE_DELAY_NS);
    }
    replica->first_unsaved = MIN(replica->first_unsaved, stamp);
    if (with)
        join_groups(with->leader, replica->leader);
}

static void leave_unsaved(struct replica *replica) {
    replica->first_unsaved = 0;
    list_remove(&replica->in_unsaved);
    leave_group(replica);
}

void replica_begin(struct replica *replica) {
    replica->first_in_save = replica->first_unsaved;
    replica->is_read_in_place = true;
    replica->was_overwritten = replica->was_removed = false;
    leave_unsaved(replica);
}

/* Commits */

static void stop(struct job *job) {
    if (job)
        job_stop(job, GPUOPS_CANCELLED);
}

static void mark_tail(struct replica *replica, uint64_t offset) {
    dirty_mark_tail(&replica->copy.dirty, offset);
    dirty_mark_tail(&replica->new_copy.dirty, offset);
    if (!offset)
        stop(replica->rewrite);
}

static void mark_rows(struct replica *replica, const struct update *update) {
    uint64_t row_bytes = bytes_per_row(&update->next.type);
    for (size_t i = 0; i < update->row_count; i++) {
        if ((uint64_t)update->rows[i] >= (uint64_t)update->next.type.shape[0])
            continue;
        dirty_mark(&replica->copy.dirty, (uint64_t)update->rows[i] * row_bytes, row_bytes);
        dirty_mark(&replica->new_copy.dirty, (uint64_t)update->rows[i] * row_bytes, row_bytes);
    }
}

static void note_values(struct replica *replica, const struct update *update) {
    const struct contents *old = &update->entry->contents, *next = &update->next;
    uint64_t bytes = array_type_bytes(&next->type),
             old_bytes = is_live(old) ? array_type_bytes(&old->type) : 0;
    bool is_rewritten = next->version != old->version || next->revision != old->revision;
    bool changes_all = update->is_written_in_place || (is_rewritten && !update->rows);
    mark_tail(replica, changes_all ? 0 : MIN(bytes, old_bytes));
    if (update->rows)
        mark_rows(replica, update);
    if (next->version != old->version)
        replica->is_read_in_place = false;
    else if (replica->is_read_in_place && (changes_all || update->rows || bytes < old_bytes))
        replica->was_overwritten = true;
}

/* False if the disk has nothing of it. The names that changed with it no longer hold it up. */
static bool note_removal(struct replica *replica) {
    mark_tail(replica, 0);
    stop(replica->large_save);
    replica->is_read_in_place = replica->was_overwritten = replica->was_reclaimed = false;
    replica->was_removed = true;
    leave_group(replica);
    if (replica->may_be_stored || replica->save || replica->copy.length)
        return true;
    leave_unsaved(replica);
    replica->failure = 0;
    wait_queue_wake(&replica->catalog->disk.progress);
    return false;
}

void replica_note_commit(struct catalog *catalog, const struct update *updates, size_t count,
                         uint64_t stamp) {
    struct disk *disk = &catalog->disk;
    if (!disk->is_enabled)
        return;
    struct replica *first = NULL;
    for (const struct update *update = updates; update < updates + count; update++) {
        struct replica *replica = update->entry->replica;
        bool was_live = is_live(&update->entry->contents) || update->entry->unavailable;
        if (is_live(&update->next))
            note_values(replica, update);
        replica_charge(replica, is_live(&update->next) ? array_type_bytes(&update->next.type) : 0);
        if (!is_live(&update->next) && !(was_live && note_removal(replica)))
            continue;
        replica_note(replica, stamp, first);
        first = first ? first : replica;
    }
    if (stamp + STAMPS_AHEAD / 2 > disk->last_stamp && !disk->timer_ns)
        disk_wake_by(disk, now_ns() + SAVE_DELAY_NS);
}

void replica_note_loss(struct disk *disk) {
    struct replica *first = NULL;
    for (struct replica *replica = disk->names; replica; replica = replica->hh.next)
        if (replica_is_live(replica)) {
            mark_tail(replica, 0);
            /* From the first commit on, so that those who wait for an earlier change wait on. */
            replica_note(replica, 1, first);
            first = first ? first : replica;
        }
}
