/* Starts the daemon's helper programs. */
#include "server/process/process.h"

#include "kernels/backend.h"
#include "proto/util.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/socket.h>

static void choose_environment(char **chosen, size_t capacity) {
    static const char *const prefixes[] = {"CUDA_", "NVIDIA_", "LD_LIBRARY_PATH=", "TMPDIR="};
    size_t count = 0;
    /* The driver's own cache would be shared by all users. */
    chosen[count++] = "CUDA_CACHE_DISABLE=1";
    for (char **variable = environ; *variable && count + 1 < capacity; variable++)
        for (size_t i = 0; i < COUNT_OF(prefixes); i++)
            if (!strncmp(*variable, prefixes[i], strlen(prefixes[i])))
                chosen[count++] = *variable;
    chosen[count] = NULL;
}

/* Gives an errno, as posix_spawn does. */
static int spawn(const char *path, const char *const argv[], int output, int socket, pid_t *pid) {
    char *environment[64];
    choose_environment(environment, COUNT_OF(environment));
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSID);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int problem = ENOMEM;
    if (!posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO) &&
        !posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO) &&
        !posix_spawn_file_actions_adddup2(&actions, socket, DAEMON_SOCKET) &&
        !posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0) &&
        !posix_spawn_file_actions_addclosefrom_np(&actions, DAEMON_SOCKET + 1))
        problem = posix_spawn(pid, path, &actions, &attributes, (char *const *)argv, environment);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return problem;
}

bool process_start(const char *const argv[], int output, pid_t *pid, int *socket,
                   struct error *error) {
    char path[PATH_MAX];
    if (!private_path(argv[0], path, sizeof path) || access(path, F_OK))
        return fail(error, GPUOPS_UNSUPPORTED,
                    "this gpuopsd was built without the CUDA Toolkit (%s is missing)", argv[0]);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return fail(error, GPUOPS_LIMIT, "cannot start %s: %s", argv[0], strerror(errno));
    int problem = spawn(path, argv, output, ends[1], pid);
    close(ends[1]);
    if (problem) {
        close(ends[0]);
        return fail(error, GPUOPS_LIMIT, "cannot start %s: %s", argv[0], strerror(problem));
    }
    *socket = ends[0];
    return true;
}
