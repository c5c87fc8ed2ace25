/* The disk cache. An entry is an outcome, followed by a digest of its key and that outcome. */
#include "server/compiler/program/cache.h"

#include "proto/util.h"
#include "server/compiler/compiler.h"
#include "server/process/io.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

enum {
    KEY_DIGITS = 2 * sizeof(struct digest)
};

struct name {
    char text[KEY_DIGITS + 16]; /* with a suffix while the entry is being written */
};

struct entry {
    struct name name;
    uint64_t size, used;
};

void digest_add(struct digest *digest, const void *bytes, size_t size) {
    struct digest both[2] = {*digest};
    /* A wrong key would serve a wrong image. */
    if (!SHA256(bytes, size, both[1].bytes) ||
        !SHA256((const uint8_t *)both, sizeof both, digest->bytes))
        abort();
}

static struct name name_of(const struct digest *key) {
    struct name name;
    for (size_t i = 0; i < sizeof key->bytes; i++)
        snprintf(name.text + 2 * i, 3, "%02x", key->bytes[i]);
    return name;
}

int cache_open(const char *path) {
    char partial[PATH_MAX];
    for (size_t end = 1; end <= strlen(path) && end < sizeof partial; end++)
        if (path[end] == '/' || !path[end]) {
            snprintf(partial, end + 1, "%s", path);
            mkdir(partial, 0700);
        }
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct stat status;
    if (fstat(folder, &status) || status.st_uid != geteuid() ||
        status.st_mode & (S_IWGRP | S_IWOTH))
        close_fd(&folder);
    return folder;
}

char *cache_find(int folder, const struct digest *key, size_t *size) {
    CLEANUP(close_fd) int fd = openat(folder, name_of(key).text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    struct digest check = *key;
    char *bytes = read_all(fd, MAX_OUTCOME_BYTES + sizeof check, size);
    if (bytes && *size > sizeof check) {
        *size -= sizeof check;
        digest_add(&check, bytes, *size);
        if (!memcmp(&check, bytes + *size, sizeof check)) {
            futimens(fd, NULL);
            return bytes;
        }
    }
    free(bytes);
    return NULL;
}

void cache_add(int folder, const struct digest *key, const char *bytes, size_t size) {
    struct name name = name_of(key), partial = name;
    snprintf(partial.text + KEY_DIGITS, sizeof partial.text - KEY_DIGITS, ".%d", getpid());
    struct digest check = *key;
    digest_add(&check, bytes, size);
    CLEANUP(close_fd)
    int fd = openat(folder, partial.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (!write_all(fd, bytes, size) || !write_all(fd, &check, sizeof check) ||
        renameat(folder, partial.text, folder, name.text))
        unlinkat(folder, partial.text, 0);
}

static int is_entry(const struct dirent *file) {
    return strspn(file->d_name, "0123456789abcdef") == KEY_DIGITS &&
           strlen(file->d_name) < sizeof(struct name);
}

static int newest_first(const void *a, const void *b) {
    const struct entry *first = a, *second = b;
    return (first->used < second->used) - (first->used > second->used);
}

void cache_trim(int folder, uint64_t limit) {
    CLEANUP(free_pointer) struct dirent **files = NULL;
    int count = scandirat(folder, ".", &files, is_entry, NULL);
    struct entry *entries = calloc((size_t)MAX(count, 1), sizeof *entries);
    for (int i = 0; i < count; i++) {
        struct stat status;
        if (entries && !fstatat(folder, files[i]->d_name, &status, AT_SYMLINK_NOFOLLOW)) {
            memcpy(entries[i].name.text, files[i]->d_name, strlen(files[i]->d_name));
            entries[i].size = (uint64_t)MAX(status.st_size, status.st_blocks * S_BLKSIZE);
            entries[i].used = status.st_mtim.tv_sec * SECOND + status.st_mtim.tv_nsec;
        }
        free(files[i]);
    }
    if (!entries)
        return;
    qsort(entries, (size_t)MAX(count, 0), sizeof *entries, newest_first);
    uint64_t total = 0;
    for (int i = 0; i < count; i++)
        if ((total += entries[i].size) > limit)
            unlinkat(folder, entries[i].name.text, 0);
    free(entries);
}
