/* Names, who may read and change them, and commits. */
#include "server/catalog/catalog.h"

#include "server/catalog/collection.h"

#include <stdio.h>
#include <string.h>

static const uid_t NO_UID = (uid_t)-1;

bool catalog_open(struct allocator *allocator, struct catalog **result, struct error *error) {
    struct catalog *catalog = calloc(1, sizeof *catalog);
    if (!catalog)
        return fail_no_memory(error);
    catalog->allocator = allocator;
    catalog->file.fd = -1;
    list_init(&catalog->snapshots);
    disk_init(&catalog->disk, allocator);
    allocator->max_names = MAX_NAMES;
    allocator->max_stored_slabs = MAX_STORED_SLABS;
    *result = catalog;
    return true;
}

static void free_entry(struct entry *entry) {
    entry->replica->entry = NULL;
    replica_release(entry->replica);
    free(entry->unavailable);
    account_refund(entry->owner->account, RESOURCE_NAMES, 1);
    collection_free(entry->collection);
    free(entry);
}

void catalog_forget_all(struct catalog *catalog) {
    struct entry *entry = catalog->entries;
    HASH_CLEAR(hh, catalog->entries);
    while (entry) {
        struct entry *next = entry->hh.next;
        version_close(entry->contents.version);
        version_close(entry->contents.redo);
        free_entry(entry);
        entry = next;
    }
    replica_free_all(&catalog->disk);
}

void catalog_close(struct catalog *catalog) {
    if (!catalog)
        return;
    catalog_forget_all(catalog);
    while (catalog->owners) {
        struct owner *owner = catalog->owners;
        catalog->owners = owner->next;
        free(owner);
    }
    close_fd(&catalog->file.fd);
    catalog_file_detach(&catalog->file);
    free(catalog);
}

static const struct owner *owner_of(struct catalog *catalog, uid_t uid) {
    struct owner *owner = catalog->owners;
    while (owner && owner->account->uid != uid)
        owner = owner->next;
    if (owner)
        return owner;
    struct account *account = allocator_account(catalog->allocator, uid);
    if (!account || !(owner = malloc(sizeof *owner)))
        return NULL;
    *owner = (struct owner){catalog->owners, account, user_name(uid)};
    return catalog->owners = owner;
}

static bool parse_id(const char *text, size_t length, uint32_t *id) {
    if (length == 0 || length > 10 || strspn(text, "0123456789") != length)
        return false;
    uint64_t number = strtoull(text, NULL, 10);
    *id = (uint32_t)number;
    return number < UINT32_MAX;
}

static uid_t find_uid(const struct catalog *catalog, const char *text, size_t length) {
    for (const struct owner *owner = catalog->owners; owner; owner = owner->next)
        if (strlen(owner->name.text) == length && !memcmp(owner->name.text, text, length))
            return owner->account->uid;
    uid_t uid;
    return parse_id(text, length, &uid) ? uid : NO_UID;
}

static bool parse_key(const struct catalog *catalog, const struct identity *who, const char *text,
                      struct name_key *key, struct error *error) {
    if (catalog->trouble.status) {
        *error = catalog->trouble;
        return false;
    }
    const char *slash = strchr(text, '/'), *name = slash ? slash + 1 : text;
    if (!name_is_valid(name) || strchr(name, ':') || slash == text)
        return fail(error, GPUOPS_INVALID,
                    "'%.100s' is not a name: use 1 to %d letters, digits, '_', '.' and '-', with "
                    "OWNER/ in front for another user's",
                    text, MAX_NAME_LENGTH);
    *key = (struct name_key){.uid = slash ? find_uid(catalog, text, slash - text) : who->uid};
    memcpy(key->name, name, strlen(name));
    return true;
}

struct entry *catalog_look_up(const struct catalog *catalog, const struct name_key *key) {
    struct entry *entry;
    unsigned hash = hash_bytes(key, sizeof *key);
    HASH_FIND_BYHASHVALUE(hh, catalog->entries, key, sizeof *key, hash, entry);
    return entry;
}

static bool is_in_group(const struct identity *who, gid_t group) {
    for (size_t i = 0; i < who->group_count; i++)
        if (who->groups[i] == group)
            return true;
    return who->gid == group;
}

bool entry_is_shared_with(const struct entry *entry, const struct identity *who) {
    const struct audience *audience = &entry->contents.audience;
    return entry->key.uid == who->uid || audience->kind == AUDIENCE_ALL ||
           (audience->kind == AUDIENCE_GROUP && is_in_group(who, audience->group));
}

static struct entry *refuse_unavailable(const struct entry *entry, struct error *error) {
    *error = *entry->unavailable;
    return NULL;
}

/* A private array gives others the same answer as one that is not there. */
const struct entry *catalog_find_readable(const struct catalog *catalog, const struct identity *who,
                                          const char *name, struct error *error) {
    struct name_key key;
    if (!parse_key(catalog, who, name, &key, error))
        return NULL;
    const struct entry *entry = catalog_look_up(catalog, &key);
    if (entry && entry->contents.version && entry_is_shared_with(entry, who))
        return entry;
    if (entry && entry->unavailable && entry_is_shared_with(entry, who))
        return refuse_unavailable(entry, error);
    error_format(error, GPUOPS_NOT_FOUND, "there is no array @%.140s%s", name,
                 key.uid == who->uid ? "" : " that is shared with you");
    return NULL;
}

bool catalog_own_key(struct catalog *catalog, const struct identity *who, const char *name,
                     bool anyones, struct name_key *key, struct error *error) {
    /* So that "alice/x" is understood from alice before she has any name. */
    if (strchr(name, '/') && !owner_of(catalog, who->uid))
        return fail_no_memory(error);
    return parse_key(catalog, who, name, key, error) &&
           (anyones || key->uid == who->uid ||
            fail(error, GPUOPS_DENIED, "@%.140s is another user's: only its owner may change it",
                 name));
}

struct entry *catalog_find(const struct catalog *catalog, const struct name_key *key,
                           struct error *error) {
    struct entry *entry = catalog_look_up(catalog, key);
    if (entry && entry->contents.version)
        return entry;
    if (entry && entry->unavailable)
        return refuse_unavailable(entry, error);
    error_format(error, GPUOPS_NOT_FOUND, "there is no array @%s", key->name);
    return NULL;
}

struct entry *catalog_add(struct catalog *catalog, const struct name_key *key, uint32_t slot,
                          struct error *error) {
    if (catalog_look_up(catalog, key)) {
        error_format(error, GPUOPS_INVALID, "the catalog lists @%u/%s twice", key->uid, key->name);
        return NULL;
    }
    const struct owner *owner = owner_of(catalog, key->uid);
    struct entry *entry = owner ? malloc(sizeof *entry) : NULL;
    if (entry) {
        *entry = (struct entry){
            .key = *key, .owner = owner, .slot = slot, .contents.audience.text = "none"};
        HASH_ADD_BYHASHVALUE(hh, catalog->entries, key, sizeof *key, hash_bytes(key, sizeof *key),
                             entry);
    }
    bool is_added = entry && entry->hh.tbl;
    if (!is_added || !(entry->replica = replica_attach(catalog, entry))) {
        if (is_added)
            HASH_DEL(catalog->entries, entry);
        free(entry);
        (void)fail_no_memory(error);
        return NULL;
    }
    account_force(owner->account, RESOURCE_NAMES, 1);
    return entry;
}

static bool may_have_another_name(struct catalog *catalog, uid_t uid, struct error *error) {
    struct account *account = allocator_account(catalog->allocator, uid);
    if (!account)
        return fail_no_memory(error);
    if (!account_charge(account, RESOURCE_NAMES, 1, error))
        return false;
    account_refund(account, RESOURCE_NAMES, 1);
    return true;
}

struct entry *catalog_claim(struct catalog *catalog, const struct name_key *key,
                            struct error *error) {
    struct entry *entry = catalog_look_up(catalog, key);
    if (entry && entry->unavailable)
        return refuse_unavailable(entry, error);
    if (entry || !may_have_another_name(catalog, key->uid, error))
        return entry;
    /* A name keeps its slot until its removal is on disk. */
    const struct replica *removed = replica_find(&catalog->disk, key);
    if (removed)
        return catalog_add(catalog, key, removed->slot, error);
    uint32_t slot = 0, slot_count = catalog->file.image->slot_count;
    while (slot < slot_count && catalog->slot_is_taken[slot])
        slot++;
    if (slot == slot_count && !catalog_file_extend(&catalog->file, error))
        return NULL;
    return catalog_add(catalog, key, slot, error);
}

void catalog_release(struct catalog *catalog, struct entry *entry) {
    if (entry->contents.version || entry->unavailable)
        return;
    HASH_DEL(catalog->entries, entry);
    free_entry(entry);
}

bool audience_parse(const char *text, struct audience *audience, struct error *error) {
    static const char prefix[] = "group:";
    *audience = (struct audience){.kind = strcmp(text, "all") ? AUDIENCE_NONE : AUDIENCE_ALL};
    if (!strncmp(text, prefix, strlen(prefix))) {
        const char *name = text + strlen(prefix);
        if (!(strlen(name) < LOGIN_NAME_MAX && group_find(name, &audience->group)) &&
            !parse_id(name, strlen(name), &audience->group))
            return fail(error, GPUOPS_NOT_FOUND, "there is no group '%.100s'", name);
        audience->kind = AUDIENCE_GROUP;
    } else if (audience->kind == AUDIENCE_NONE && strcmp(text, "none") != 0) {
        return fail(error, GPUOPS_INVALID, "share with none, all or group:GROUP, not '%.100s'",
                    text);
    }
    if (strlen(text) < sizeof audience->text)
        memcpy(audience->text, text, strlen(text));
    else
        snprintf(audience->text, sizeof audience->text, "%s%u", prefix, audience->group);
    return true;
}

static struct slab_record slab_record(const struct version *version, size_t slab) {
    return (struct slab_record){version->ids[slab], version->buffer.span->slabs[slab].size};
}

static void fill_record(struct slot_record *record, const struct name_key *key,
                        const struct contents *contents) {
    record->owner = key->uid;
    if (!contents->version) {
        memcpy(record->removed, key->name, sizeof record->removed);
        return;
    }
    memcpy(record->name, key->name, sizeof record->name);
    record->audience = contents->audience;
    record->kind = contents->kind;
    record->temporary = contents->temporary;
    record->revision = contents->revision;
    record->generation = contents->generation;
    record->dtype = contents->type.dtype;
    record->rank = contents->type.rank;
    memcpy(record->shape, contents->type.shape, sizeof record->shape);
    record->slab_count = contents->version->slabs_in_store;
    for (size_t i = 0; i < record->slab_count; i++)
        record->slabs[i] = slab_record(contents->version, i);
    if (contents->redo) {
        record->redo_rows = contents->redo_rows;
        record->redo = slab_record(contents->redo, 0);
    }
}

/* A generation starts at a commit's number and gains at most 1 in each, so a name that is removed
 * and put again never repeats one. */
static struct contents numbered(struct contents contents, uint64_t commit) {
    contents.revision = contents.revision ? contents.revision : commit;
    contents.generation = contents.generation ? contents.generation : commit;
    contents.stamp = commit;
    return contents;
}

void catalog_commit(struct catalog *catalog, const struct update *updates, size_t count) {
    uint64_t commit = catalog->file.image->committed + 1;
    for (const struct update *update = updates; update < updates + count; update++) {
        struct slot_record *record = catalog_file_write(&catalog->file, update->entry->slot);
        struct contents next = numbered(update->next, commit);
        fill_record(record, &update->entry->key, &next);
    }
    catalog_file_commit(&catalog->file);
    replica_note_commit(catalog, updates, count, commit);
    for (const struct update *update = updates; update < updates + count; update++) {
        struct contents *contents = &update->entry->contents;
        if (contents->version != update->next.version)
            version_discard(contents->version);
        if (contents->redo != update->next.redo)
            version_discard(contents->redo);
        *contents = numbered(update->next, commit);
        free(update->entry->unavailable);
        update->entry->unavailable = NULL;
    }
}

void catalog_touch(struct catalog *catalog, struct entry *entry, bool is_written_in_place) {
    struct update update = {
        .entry = entry, .next = entry->contents, .is_written_in_place = is_written_in_place};
    catalog_commit(catalog, &update, 1);
}

struct step redo_step(const struct array_type *type, uint64_t rows) {
    return (struct step){
        .kind = STEP_SCATTER,
        .scatter = {.source = {1, GPUOPS_U8, (int64_t)redo_data_offset(rows), false},
                    .indices = {1, GPUOPS_I64, 0, false},
                    .table = {0, GPUOPS_U8, 0, false},
                    .length = type->shape[0],
                    .row_bytes = (int64_t)bytes_per_row(type),
                    .count = (int64_t)rows},
    };
}
