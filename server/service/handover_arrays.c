/* What is done to named arrays at start: unfinished sets, and the config's .npy files. */
#include "server/service/handover_arrays.h"

#include "proto/npy.h"
#include "server/base/log.h"
#include "server/store/staging.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <systemd/sd-daemon.h>

enum {
    /* How often a long load asks the service manager for more time. */
    REASSURE_BYTES = 256 << 20
};

/* For a step that needs no scratch. */
static bool run_now(struct server *server, const struct step *step, const uint64_t *buffers,
                    struct error *error) {
    struct backend *backend = server->backend;
    struct prepared *prepared;
    if (!backend->ops->prepare(backend, step, &prepared, error))
        return false;
    bool ran = true;
    struct launch launch = {.queue = QUEUE_BULK, .buffers = buffers};
    for (; ran && launch.slice < prepared->slice_count; launch.slice++)
        ran = backend->ops->launch(backend, prepared, &launch, error);
    uint64_t mark = engine_mark(&server->engine, QUEUE_BULK);
    while (backend->ops->passed(backend, QUEUE_BULK) < mark) {
        if (!backend->ops->check(backend, error)) {
            ran = false;
            break;
        }
        usleep(20);
    }
    backend->ops->forget(backend, prepared);
    return ran;
}

bool apply_redos(struct server *server, struct error *error) {
    for (struct entry *entry = server->catalog->entries; entry; entry = entry->hh.next) {
        const struct contents *now = &entry->contents;
        if (!now->redo)
            continue;
        struct step step = redo_step(&now->type, now->redo_rows);
        uint64_t buffers[] = {now->version->buffer.address, now->redo->buffer.address};
        if (!run_now(server, &step, buffers, error))
            return false;
        struct update update = {entry, *now};
        update.next.redo = NULL;
        catalog_commit(server->catalog, &update, 1);
        log_message(LOG_INFO, "finished a set of @%s/%s", entry->owner->name.text, entry->key.name);
    }
    return true;
}

static bool upload(struct server *server, struct npy_reader *reader, const struct version *version,
                   struct error *error) {
    struct buffer *staged;
    if (!staging_alloc(version->buffer.span->owner, MAX_INLINE_BYTES, &staged, error))
        return false;
    uint64_t buffers[] = {staged->address, version->buffer.address};
    uint64_t bytes = array_type_bytes(&reader->type);
    bool uploaded = true;
    for (uint64_t offset = 0; uploaded && offset < bytes; offset += MAX_INLINE_BYTES) {
        if (offset % REASSURE_BYTES == 0)
            sd_notify(false, "EXTEND_TIMEOUT_USEC=90000000");
        struct step step = {.kind = STEP_COPY,
                            .copy = {.source = {0, GPUOPS_U8, 0, true},
                                     .target = {1, GPUOPS_U8, (int64_t)offset, false},
                                     .size = MIN(bytes - offset, MAX_INLINE_BYTES)}};
        uploaded = npy_read(reader, (void *)(uintptr_t)staged->address, step.copy.size, error) &&
                   run_now(server, &step, buffers, error);
    }
    buffer_drop(staged);
    return uploaded;
}

static bool await_keeper(struct error *error) {
    CLEANUP(close_fd) int barrier = -1;
    if (!keeper_barrier(&barrier, error))
        return false;
    int ready = 1;
    if (barrier >= 0)
        ready = TEMP_FAILURE_RETRY(
            poll(&(struct pollfd){barrier, POLLIN, 0}, 1, BARRIER_SECONDS * 1000));
    if (ready <= 0)
        keeper_explain_silence(error);
    return ready > 0;
}

static bool load_file(struct server *server, FILE *file, struct update *update,
                      struct error *error) {
    struct contents *next = &update->next;
    CLEANUP(npy_close) struct npy_reader reader;
    if (!npy_open(&reader, file, error) ||
        !version_new(server->catalog, update->entry->owner->account, array_type_bytes(&reader.type),
                     &next->version, error))
        return false;
    if (!upload(server, &reader, next->version, error) || !await_keeper(error)) {
        version_discard(next->version);
        return false;
    }
    next->version->settled = next->version->buffer.span->slab_count;
    next->type = reader.type;
    next->generation = 1;
    catalog_commit(server->catalog, update, 1);
    return true;
}

static bool load_entry(struct server *server, const struct preload *preload, struct entry *entry,
                       struct error *error) {
    struct update update = {.entry = entry};
    if (!audience_parse(preload->share[0] ? preload->share : "none", &update.next.audience, error))
        return false;
    FILE *file = fopen(preload->file, "rbe");
    if (!file)
        return fail(error, GPUOPS_NOT_FOUND, "%s", strerror(errno));
    bool loaded = load_file(server, file, &update, error);
    fclose(file);
    if (loaded)
        log_message(LOG_INFO, "loaded @%s/%s from %s", entry->owner->name.text, entry->key.name,
                    preload->file);
    return loaded;
}

static bool load_listed(struct server *server, const struct preload *preload, struct error *error) {
    struct identity owner = {.uid = preload->owner};
    struct name_key key;
    if (!catalog_own_key(server->catalog, &owner, preload->name, false, &key, error))
        return false;
    struct entry *entry = catalog_claim(server->catalog, &key, error);
    if (!entry)
        return false;
    bool exists = entry->contents.version || load_entry(server, preload, entry, error);
    catalog_release(server->catalog, entry);
    return exists;
}

void load_listed_arrays(struct server *server) {
    const struct settings *settings = server->settings;
    for (const struct preload *preload = settings->preloads;
         preload < settings->preloads + settings->preload_count; preload++) {
        struct error error;
        if (!load_listed(server, preload, &error))
            log_message(LOG_ERR, "cannot load @%s from %s: %s", preload->name, preload->file,
                        error.message);
    }
}
