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
    /* How the confined process ends once it has written an outcome. */
    EXIT_COMPILED = 0,
    EXIT_REFUSED = 100,
};

static const char *cache_path;
static uint64_t cache_bytes, memory_bytes;
static struct error toolkit_error;
/* Global, because nftw passes no context. */
static struct digest key;
static uint64_t folder_changed_ns;

static bool limit_resources(struct error *error) {
    const struct rlimit file = {MAX_SCRATCH_FILE_BYTES, MAX_SCRATCH_FILE_BYTES};
    bool limited = !setrlimit(RLIMIT_FSIZE, &file);
#ifndef __SANITIZE_ADDRESS__ /* which reserves terabytes */
    limited = limited && !setrlimit(RLIMIT_AS, &(struct rlimit){memory_bytes, memory_bytes});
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
                                   int result) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (setpgid(0, 0) || dup2(result, OUTCOME_FD) < 0 || fcntl(OUTCOME_FD, F_SETFD, FD_CLOEXEC) ||
        dup2(STDIN_FILENO, STDOUT_FILENO) < 0 || dup2(STDIN_FILENO, STDERR_FILENO) < 0)
        _exit(EXIT_FAILURE);
    closefrom(OUTCOME_FD + 1);
    setpriority(PRIO_PROCESS, 0, request->fused ? NICE_FOR_FUSED : NICE_FOR_USERS);

    Gpuops__Outcome outcome = GPUOPS__OUTCOME__INIT;
    struct error error = toolkit_error;
    /* The daemon's own source needs no confinement, so fusion works on systems that offer none. */
    bool compiled = !error.status && limit_resources(&error) &&
                    (request->fused || confine(request, scratch, &error)) &&
                    translate(request, &outcome, &error);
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
    _exit(compiled ? EXIT_COMPILED : EXIT_REFUSED);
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

static char *compile(const Gpuops__CompileRequest *request, int socket, size_t *size,
                     bool *succeeded) {
    char scratch[PATH_MAX];
    snprintf(scratch, sizeof scratch, "%s/gpuops-compile-XXXXXX", getenv("TMPDIR") ?: P_tmpdir);
    if (request->fused || !mkdtemp(scratch))
        *scratch = '\0';
    CLEANUP(close_fd) int result = memfd_create("gpuops-outcome", MFD_CLOEXEC);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t pid = fork();
    if (!pid)
        run_confined(request, scratch, result);
    int status = pid < 0 ? -1 : supervise(pid, socket);
    if (*scratch)
        nftw(scratch, remove_file, 16, FTW_DEPTH | FTW_PHYS);
    *succeeded = status == EXIT_COMPILED;
    return *succeeded || status == EXIT_REFUSED ? read_all(result, MAX_OUTCOME_BYTES, size) : NULL;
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
    if (!request)
        return;
    digest_add(&key, bytes, size);
    free(bytes);
    if (*request->trusted_folder)
        nftw(request->trusted_folder, add_to_key, 16, 0);

    int cache = *cache_path && cache_bytes ? cache_open(cache_path) : -1;
    CLEANUP(free_pointer) char *outcome = cache_find(cache, &key, &size);
    bool cached = outcome, succeeded = false;
    if (!cached)
        outcome = compile(request, socket, &size, &succeeded);
    if (succeeded && size < cache_bytes)
        cache_add(cache, &key, outcome, size);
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
