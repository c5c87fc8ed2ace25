/* gpuops-compiler: keeps NVRTC warm, and forks two processes for each compilation.
 *
 * This process never sees a source, so nothing passes from one user to the next. Its child, the
 * descriptor store, has the cache, and only hashes and stores bytes. The descriptor store's child
 * runs the compilers, confined: whatever a source makes it do, it can only spoil the outcome of
 * that one request. */
#include "kernels/cuda/compile/toolkit.h"
#include "proto/util.h"
#include "server/compiler/compiler.h"
#include "server/compiler/program/cache.h"
#include "server/compiler/program/translate.h"
#include "server/process/confine.h"
#include "server/process/io.h"
#include "server/process/process.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum {
    NICE_FOR_FUSED = 5,
    NICE_FOR_USERS = 10,
    MAX_SCRATCH_FILE_BYTES = 256 << 20,
    OUTCOME_FD = 3,
    TRANSLATION_FD = 4,
    /* How the confined process ends once it has written an outcome. */
    EXIT_COMPILED = 0,
    EXIT_REFUSED = 100,
    EXIT_REUSED = 101, /* a cached translation had the kernel */
};

static const char *cache_path;
static uint64_t cache_bytes, memory_bytes;
static struct error toolkit_error;
/* Global, because nftw passes no context. */
static struct digest key;
static uint64_t folder_changed_ns;

/* A translation of the request's source: the one in the cache, or else where a new one goes. */
struct translation_file {
    char *cached;
    size_t size;
    int fd;
};

static bool lower_limit(int resource, rlim_t most) {
    struct rlimit limit;
    if (getrlimit(resource, &limit))
        return false;
    limit.rlim_cur = limit.rlim_max = MIN(limit.rlim_cur, most);
    return !setrlimit(resource, &limit);
}

static bool limit_resources(struct error *error) {
    bool limited = lower_limit(RLIMIT_FSIZE, MAX_SCRATCH_FILE_BYTES);
#ifndef __SANITIZE_ADDRESS__ /* which reserves terabytes */
    limited = limited && lower_limit(RLIMIT_AS, memory_bytes);
#endif
    return limited || fail(error, GPUOPS_LIMIT, "cannot limit a compiler: %s", strerror(errno));
}

static bool confine(const Gpuops__CompileRequest *request, const char *scratch,
                    struct error *error) {
    if (!*scratch || chdir(scratch))
        return fail(error, GPUOPS_LIMIT, "the daemon cannot make a temporary folder to compile in");
    const struct path_rule rules[] = {
        {toolkit_root(), PATH_RUN},  {"/usr/bin", PATH_RUN},
        {"/bin", PATH_RUN},          {"/usr/libexec", PATH_RUN},
        {"/usr/include", PATH_READ}, {request->trusted_folder, PATH_READ},
        {scratch, PATH_OWN},
    };
    return confine_files(rules, COUNT_OF(rules), error) && confine_calls(ROLE_COMPILER, error);
}

_Noreturn static void run_confined(const Gpuops__CompileRequest *request, const char *scratch,
                                   int result, const struct translation_file *file) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int translation_fd = fcntl(file->fd, F_DUPFD, TRANSLATION_FD + 1);
    if (setpgid(0, 0) || dup2(result, OUTCOME_FD) < 0 || fcntl(OUTCOME_FD, F_SETFD, FD_CLOEXEC) ||
        dup3(translation_fd, TRANSLATION_FD, O_CLOEXEC) < 0 ||
        dup2(STDIN_FILENO, STDOUT_FILENO) < 0 || dup2(STDIN_FILENO, STDERR_FILENO) < 0)
        _exit(EXIT_FAILURE);
    closefrom(TRANSLATION_FD + 1);
    setpriority(PRIO_PROCESS, 0, request->fused ? NICE_FOR_FUSED : NICE_FOR_USERS);

    Gpuops__Outcome outcome = GPUOPS__OUTCOME__INIT;
    Gpuops__Translation fresh = GPUOPS__TRANSLATION__INIT;
    Gpuops__Translation *cached =
        file->cached ? gpuops__translation__unpack(NULL, file->size, (uint8_t *)file->cached)
                     : NULL;
    bool ran_compiler = false;
    struct error error = toolkit_error;
    /* The daemon's own source needs no confinement, so fusion works on systems that offer none. */
    bool compiled = !error.status && limit_resources(&error) &&
                    (request->fused || confine(request, scratch, &error)) &&
                    translate(request, cached ?: &fresh, &outcome, &ran_compiler, &error);
    if (!compiled) {
        outcome.status = (Gpuops__Status)error.status;
        outcome.message = error.message;
        outcome.image.len = 0;
        outcome.signature = NULL;
    }
    if (outcome.signature)
        outcome.signature->folder_changed_ns = folder_changed_ns;
    if (!message_write(OUTCOME_FD, &outcome.base))
        _exit(EXIT_FAILURE);
    if (fresh.cubin.len && !message_write(TRANSLATION_FD, &fresh.base) &&
        ftruncate(TRANSLATION_FD, 0))
        _exit(EXIT_FAILURE);
    _exit(!compiled ? EXIT_REFUSED : cached && !ran_compiler ? EXIT_REUSED : EXIT_COMPILED);
}

static int remove_file(const char *path, const struct stat *status, int type, struct FTW *where) {
    (void)status, (void)type, (void)where;
    remove(path);
    return 0;
}

/* Gives the process's exit status, or -1. It is killed as soon as the daemon hangs up. */
static int supervise(pid_t pid, int socket) {
    setpgid(pid, pid);
    CLEANUP(close_fd) int process = (int)syscall(SYS_pidfd_open, pid, 0);
    struct pollfd watched[] = {{process, POLLIN, 0}, {socket, POLLIN, 0}};
    siginfo_t ended;
    if (process >= 0)
        poll(watched, COUNT_OF(watched), -1);
    else
        waitid(P_PID, (id_t)pid, &ended, WEXITED | WNOWAIT);
    kill(-pid, SIGKILL);
    int status = -1;
    waitpid(pid, &status, 0);
    while (wait(NULL) > 0) /* the compilers that it left behind */
        ;
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static char *compile(const Gpuops__CompileRequest *request, int socket,
                     const struct translation_file *translation, size_t *size, int *status) {
    char scratch[PATH_MAX];
    snprintf(scratch, sizeof scratch, "%s/gpuops-compile-XXXXXX", getenv("TMPDIR") ?: P_tmpdir);
    if (request->fused || !mkdtemp(scratch))
        *scratch = '\0';
    CLEANUP(close_fd) int result = memfd_create("gpuops-outcome", MFD_CLOEXEC);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t pid = fork();
    if (!pid)
        run_confined(request, scratch, result, translation);
    *status = pid < 0 ? -1 : supervise(pid, socket);
    if (*scratch)
        nftw(scratch, remove_file, 16, FTW_DEPTH | FTW_PHYS);
    bool has_outcome =
        *status == EXIT_COMPILED || *status == EXIT_REUSED || *status == EXIT_REFUSED;
    return has_outcome ? read_all(result, MAX_OUTCOME_BYTES, size) : NULL;
}

/* Adds all of the request but which kernels it wants. */
static bool add_source_to_key(Gpuops__CompileRequest request) {
    request.kernel = "";
    request.as_module = false;
    CLEANUP(free_pointer)
    uint8_t *bytes = malloc(gpuops__compile_request__get_packed_size(&request) + 1);
    if (bytes)
        digest_add(&key, bytes, gpuops__compile_request__pack(&request, bytes));
    return bytes;
}

static void cache_translation(int cache, int fd) {
    size_t size;
    CLEANUP(free_pointer) char *bytes = read_all(fd, MIN(MAX_OUTCOME_BYTES, cache_bytes), &size);
    if (bytes && size)
        cache_add(cache, &key, bytes, size);
}

static int add_to_key(const char *path, const struct stat *status, int type, struct FTW *where) {
    (void)where;
    digest_add(&key, path, strlen(path));
    if (type == FTW_F) {
        digest_add(&key, &status->st_ino, sizeof status->st_ino);
        digest_add(&key, &status->st_size, sizeof status->st_size);
        digest_add(&key, &status->st_ctim, sizeof status->st_ctim);
        folder_changed_ns = MAX(folder_changed_ns, (uint64_t)status->st_ctim.tv_sec * SECOND +
                                                       (uint64_t)status->st_ctim.tv_nsec);
    }
    return 0;
}

static void serve_request(int socket) {
    int exchange = descriptor_receive(socket);
    size_t size;
    char *bytes = read_all(exchange, SIZE_MAX, &size);
    Gpuops__CompileRequest *request =
        bytes ? gpuops__compile_request__unpack(NULL, size, (uint8_t *)bytes) : NULL;
    free(bytes);
    if (!request || !add_source_to_key(*request))
        return;
    if (*request->trusted_folder)
        nftw(request->trusted_folder, add_to_key, 16, 0);

    int cache = *cache_path && cache_bytes ? cache_open(cache_path) : -1;
    /* The source's own key is that of its translation. */
    struct digest outcome_key = key;
    digest_add(&outcome_key, request->kernel, strlen(request->kernel));
    digest_add(&outcome_key, &request->as_module, sizeof request->as_module);
    CLEANUP(free_pointer) char *outcome = cache_find(cache, &outcome_key, &size);
    bool cached = outcome, succeeded = false;
    if (!cached) {
        struct translation_file translation = {.fd =
                                                   memfd_create("gpuops-translation", MFD_CLOEXEC)};
        translation.cached = cache_find(cache, &key, &translation.size);
        int status;
        outcome = compile(request, socket, &translation, &size, &status);
        cached = status == EXIT_REUSED;
        succeeded = outcome && status != EXIT_REFUSED;
        if (succeeded)
            cache_translation(cache, translation.fd);
        free(translation.cached);
        close_fd(&translation.fd);
    }
    if (succeeded && size < cache_bytes)
        cache_add(cache, &outcome_key, outcome, size);
    if (outcome && !ftruncate(exchange, 0) && !lseek(exchange, 0, SEEK_SET) &&
        write_all(exchange, outcome, size))
        send(socket, &cached, sizeof cached, MSG_NOSIGNAL);
    if (succeeded)
        cache_trim(cache, cache_bytes);
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("gpuops-compiler is started by gpuopsd\n", stderr);
        return 2;
    }
    cache_path = argv[1];
    cache_bytes = strtoull(argv[2], NULL, 10);
    memory_bytes = strtoull(argv[3], NULL, 10);
    setpriority(PRIO_PROCESS, 0, NICE_FOR_FUSED);
    int cache = cache_open(cache_path);
    if (*cache_path && cache < 0)
        fprintf(stderr,
                "gpuops-compiler: nothing is cached: %s must be a folder that this user owns, and "
                "that no other may write\n",
                cache_path);
    close_fd(&cache);
    if (!toolkit_load(&toolkit_error))
        fprintf(stderr, "gpuops-compiler: %s\n", toolkit_error.message);
    digest_add(&key, GPUOPS_RELEASE, sizeof GPUOPS_RELEASE);
    /* Outcomes that were cached with fewer fields must not be served. */
    digest_add(&key, &gpuops__signature__descriptor.n_fields, sizeof(unsigned));
    digest_add(&key, &gpuops__slot__descriptor.n_fields, sizeof(unsigned));
    digest_add(&key, toolkit_version(), strlen(toolkit_version()));

    signal(SIGCHLD, SIG_IGN);
    struct pollfd daemon = {DAEMON_SOCKET, POLLIN, 0};
    while (poll(&daemon, 1, -1) > 0 && daemon.revents == POLLIN) {
        CLEANUP(close_fd) int socket = descriptor_receive(DAEMON_SOCKET);
        if (socket >= 0 && !fork()) {
            close(DAEMON_SOCKET);
            signal(SIGCHLD, SIG_DFL);
            serve_request(socket);
            _exit(EXIT_SUCCESS);
        }
    }
    return EXIT_SUCCESS;
}
