/* Writes a draft beside the file, and renames it. */
#include "client/ctl/replace.h"

#include "client/ctl/session.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>

static const char *volatile draft;

static void remove_draft(void) {
    if (draft)
        unlink(draft);
}

static void on_signal(int number) {
    remove_draft();
    signal(number, SIG_DFL);
    raise(number);
}

static _Noreturn void cannot_write(const char *path) {
    die(EXIT_FAILURE, "cannot write %s: %s", path, strerror(errno));
}

/* A symbolic link stays, and what it points to is replaced. */
static char *resolve(const char *path) {
    char *resolved = realpath(path, NULL);
    return resolved ? keep(resolved) : text_of("%s", path);
}

void replace_check(const char *path) {
    if (access(path, W_OK) != 0 && (errno != ENOENT || access(dirname(resolve(path)), W_OK) != 0))
        cannot_write(path);
}

static int open_draft(const char *path, const struct stat *old) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGXFSZ};
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        if (signal(signals[i], on_signal) == SIG_IGN)
            signal(signals[i], SIG_IGN);
    before_dying(remove_draft);

    char *name = text_of("%s/.gpuopsctl-XXXXXX", dirname(resolve(path)));
    int fd = mkostemp(name, O_CLOEXEC);
    if (fd < 0)
        cannot_write(path);
    draft = name;
    mode_t mask = umask(0);
    umask(mask);
    fchmod(fd, old ? old->st_mode & 0777 : 0666 & ~mask);
    return fd;
}

FILE *replace_begin(const char *path) {
    struct stat old;
    bool exists = stat(path, &old) == 0;
    FILE *file = exists && !S_ISREG(old.st_mode)
                     ? fopen(path, "we")
                     : fdopen(open_draft(path, exists ? &old : NULL), "w");
    if (!file)
        cannot_write(path);
    return file;
}

void replace_finish(FILE *file, const char *path) {
    if (fflush(file) != 0 || ferror(file) || (draft && fsync(fileno(file)) != 0) ||
        fclose(file) != 0 || (draft && rename(draft, resolve(path)) != 0))
        cannot_write(path);
    draft = NULL;
}
