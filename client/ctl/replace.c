/* Writes a draft beside each file, and renames them all at the end. */
#include "client/ctl/replace.h"

#include "client/ctl/session.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/limits.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>

struct target {
    const char *path, *resolved;
    bool exists;
    struct stat old;
    const char *volatile draft;
    bool exchanged; /* the draft's name now has the old file */
    struct target *next;
};

static struct target *volatile targets;

static void remove_drafts(void) {
    for (struct target *target = targets; target; target = target->next) {
        if (target->draft)
            unlink(target->draft);
        target->draft = NULL;
    }
}

static void on_signal(int number) {
    remove_drafts();
    signal(number, SIG_DFL);
    raise(number);
}

static _Noreturn void cannot_write(const char *path) {
    die(EXIT_FAILURE, "cannot write %s: %s", path, strerror(errno));
}

/* A symbolic link stays, and what it points to is replaced. */
static char *resolve(const char *path) {
    char *resolved = realpath(path, NULL);
    if (resolved)
        return keep(resolved);
    if (!(resolved = realpath(dirname(text_of("%s", path)), NULL)))
        cannot_write(path);
    return text_of("%s/%s", (char *)keep(resolved), basename(text_of("%s", path)));
}

/* A pipe or a device is written in place. */
static bool needs_draft(const struct target *target) {
    return !target->exists || S_ISREG(target->old.st_mode);
}

/* The same users have the same access to the new file. */
static void copy_access(const struct target *target, int fd) {
    static const char acl_name[] = "system.posix_acl_access";
    if (fchown(fd, target->old.st_uid, target->old.st_gid) != 0)
        die(EXIT_FAILURE,
            "cannot replace %s and keep its owner and group (%s): remove it first, or write "
            "another file",
            target->path, strerror(errno));
    fchmod(fd, target->old.st_mode & 0777);
    char *acl = allocate(XATTR_SIZE_MAX, 1);
    ssize_t size = getxattr(target->resolved, acl_name, acl, XATTR_SIZE_MAX);
    if (size < 0)
        fremovexattr(fd, acl_name); /* one that the folder handed down */
    else if (fsetxattr(fd, acl_name, acl, (size_t)size, 0) != 0)
        cannot_write(target->path);
}

static int open_draft(struct target *target) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGXFSZ};
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        if (signal(signals[i], on_signal) == SIG_IGN)
            signal(signals[i], SIG_IGN);
    before_dying(remove_drafts);

    char *name = text_of("%s/.gpuopsctl-XXXXXX", dirname(text_of("%s", target->resolved)));
    int fd = mkostemp(name, O_CLOEXEC);
    if (fd < 0)
        cannot_write(target->path);
    target->draft = name;
    mode_t mask = umask(0);
    umask(mask);
    if (target->exists)
        copy_access(target, fd);
    else
        fchmod(fd, 0666 & ~mask);
    return fd;
}

void replace_check(const char *path) {
    struct target *target = allocate(1, sizeof *target);
    *target = (struct target){.path = path, .resolved = resolve(path), .next = targets};
    target->exists = stat(path, &target->old) == 0;
    if (target->exists ? access(path, W_OK) != 0 : errno != ENOENT)
        cannot_write(path);
    if (target->exists && S_ISDIR(target->old.st_mode))
        die(EXIT_FAILURE, "cannot write %s: it is a folder", path);
    for (const struct target *other = targets; other; other = other->next)
        if (!strcmp(other->resolved, target->resolved))
            die(EXIT_USAGE, "two results would go to one file, as %s and %s", other->path, path);
    targets = target;
    if (needs_draft(target)) { /* a trial, so that nothing lies about while the job runs */
        close(open_draft(target));
        remove_drafts();
    }
}

static struct target *find_target(const char *path) {
    struct target *target = targets;
    while (strcmp(target->path, path) != 0)
        target = target->next;
    return target;
}

FILE *replace_begin(const char *path) {
    struct target *target = find_target(path);
    FILE *file = needs_draft(target) ? fdopen(open_draft(target), "w") : fopen(path, "we");
    if (!file)
        cannot_write(path);
    return file;
}

void replace_finish(FILE *file, const char *path) {
    if (fflush(file) != 0 || ferror(file) ||
        (needs_draft(find_target(path)) && fsync(fileno(file)) != 0) || fclose(file) != 0)
        cannot_write(path);
}

static bool exchange(const struct target *target) {
    return renameat2(AT_FDCWD, target->draft, AT_FDCWD, target->resolved, RENAME_EXCHANGE) == 0;
}

static _Noreturn void take_back_before(const struct target *failed) {
    int cause = errno;
    for (const struct target *target = targets; target != failed; target = target->next)
        if (target->exchanged)
            exchange(target);
        else if (!target->exists)
            unlink(target->resolved);
    errno = cause;
    cannot_write(failed->path);
}

void replace_commit(void) {
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    for (struct target *target = targets; target; target = target->next) {
        /* An exchange can be taken back, but not every file system has it. */
        target->exchanged = target->draft && target->exists && exchange(target);
        if (target->draft && !target->exchanged && rename(target->draft, target->resolved) != 0)
            take_back_before(target);
    }
    remove_drafts();
    targets = NULL;
    sigprocmask(SIG_SETMASK, &before, NULL);
}
