/* Confinement by Landlock, capabilities and seccomp. */
#include "server/process/confine.h"

#include "proto/util.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/landlock.h>
#include <linux/sockios.h>
#include <sched.h>
#include <seccomp.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* Older kernel headers lack this one. */
#define ACCESS_TRUNCATE (1ULL << 14)
#define ACCESS_READ (LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR)
#define ACCESS_WRITE (LANDLOCK_ACCESS_FS_WRITE_FILE | ACCESS_TRUNCATE)
#define ACCESS_OF_FILES (LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_READ_FILE | ACCESS_WRITE)

static const uint64_t rights[] = {
    [PATH_READ] = ACCESS_READ,
    [PATH_RUN] = ACCESS_READ | LANDLOCK_ACCESS_FS_EXECUTE,
    [PATH_DEVICE] = ACCESS_READ | ACCESS_WRITE,
    [PATH_OWN] = ACCESS_READ | ACCESS_WRITE | LANDLOCK_ACCESS_FS_MAKE_REG |
                 LANDLOCK_ACCESS_FS_MAKE_DIR | LANDLOCK_ACCESS_FS_REMOVE_FILE |
                 LANDLOCK_ACCESS_FS_REMOVE_DIR,
};

static const struct path_rule system_paths[] = {
    {"/lib", PATH_RUN},
    {"/lib64", PATH_RUN},
    {"/usr/lib", PATH_RUN},
    {"/usr/lib64", PATH_RUN},
    {"/etc/ld.so.cache", PATH_READ},
    {"/dev/null", PATH_DEVICE},
};

static bool add_paths(int ruleset, uint64_t handled, const struct path_rule *rules, size_t count) {
    for (size_t i = 0; i < count; i++) {
        CLEANUP(close_fd) int fd = open(rules[i].path, O_PATH | O_CLOEXEC);
        struct stat status;
        if (fd < 0 || fstat(fd, &status))
            continue;
        struct landlock_path_beneath_attr beneath = {rights[rules[i].access] & handled, fd};
        if (!S_ISDIR(status.st_mode))
            beneath.allowed_access &= ACCESS_OF_FILES;
        if (syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &beneath, 0))
            return false;
    }
    return true;
}

/* Root may still pass through others' folders, where gpuops or the toolkit may be installed. */
static bool drop_capabilities(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    if (syscall(SYS_capget, &header, sets))
        return false;
    uint32_t kept = sets[0].effective & CAP_TO_MASK(CAP_DAC_READ_SEARCH);
    memset(sets, 0, sizeof sets);
    sets[0].effective = sets[0].permitted = kept;
    return !syscall(SYS_capset, &header, sets);
}

bool confine_files(const struct path_rule *rules, size_t count, struct error *error) {
    long version = syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);
    if (version < 1)
        return fail(error, GPUOPS_UNSUPPORTED,
                    "users' code is confined with Landlock, which this system lacks (%s): it takes "
                    "Linux 5.13 or later with landlock among the security modules",
                    strerror(errno));
    uint64_t handled = 2 * (version >= 3 ? ACCESS_TRUNCATE : LANDLOCK_ACCESS_FS_MAKE_SYM) - 1;
    struct landlock_ruleset_attr attributes = {.handled_access_fs = handled};
    CLEANUP(close_fd)
    int ruleset = (int)syscall(SYS_landlock_create_ruleset, &attributes, sizeof attributes, 0);
    if (ruleset < 0 || !add_paths(ruleset, handled, system_paths, COUNT_OF(system_paths)) ||
        !add_paths(ruleset, handled, rules, count) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) || !drop_capabilities() ||
        syscall(SYS_landlock_restrict_self, ruleset, 0))
        return fail(error, GPUOPS_UNSUPPORTED, "cannot confine a process: %s", strerror(errno));
    return true;
}

static const char common_calls[] =
    "read write readv writev pread64 pwrite64 lseek close close_range open openat dup dup2 dup3 "
    "pipe pipe2 fcntl ioctl stat fstat lstat newfstatat statx statfs fstatfs access faccessat "
    "faccessat2 readlink readlinkat getdents64 getcwd brk mmap munmap mremap mprotect madvise "
    "futex set_robust_list set_tid_address rseq arch_prctl rt_sigaction rt_sigprocmask "
    "rt_sigreturn sigaltstack restart_syscall exit exit_group getpid gettid getppid getuid geteuid "
    "getgid getegid getrlimit getrusage getrandom getcpu uname sysinfo times time gettimeofday "
    "clock_gettime clock_getres clock_nanosleep nanosleep sched_yield sched_getaffinity poll ppoll "
    "select pselect6";

static const char *const role_calls[] = {
    [ROLE_COMPILER] = "execve fork vfork wait4 waitid chdir mkdir mkdirat rmdir unlink unlinkat "
                      "rename renameat ftruncate umask",
    [ROLE_SANDBOX] = "recvmsg recvfrom sendto eventfd2 epoll_create1 epoll_ctl epoll_wait "
                     "epoll_pwait get_mempolicy set_mempolicy mbind mlock munlock membarrier "
                     "sched_get_priority_max sched_get_priority_min",
};

/* The driver goes on without MPS if it cannot reach it, and nobody can make a folder there. */
bool confine_from_mps(struct error *error) {
    return !setenv("CUDA_MPS_PIPE_DIRECTORY", "/proc/no-mps", 1) || fail_no_memory(error);
}

static bool allow_named(scmp_filter_ctx filter, const char *names) {
    char name[32];
    for (int length; sscanf(names, "%31s%n", name, &length) == 1; names += length) {
        /* Negative for a call that this architecture does not have. */
        int call = seccomp_syscall_resolve_name(name);
        if (call >= 0 && seccomp_rule_add(filter, SCMP_ACT_ALLOW, call, 0))
            return false;
    }
    return true;
}

static bool allow_if(scmp_filter_ctx filter, int call, uint64_t mask, uint64_t first_argument) {
    return !seccomp_rule_add(filter, SCMP_ACT_ALLOW, call, 1,
                             SCMP_A0(SCMP_CMP_MASKED_EQ, mask, first_argument));
}

static bool add_allowed(scmp_filter_ctx filter, enum role role) {
    uint64_t namespaces = CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_PARENT;
    uint64_t thread = role == ROLE_SANDBOX ? CLONE_THREAD : 0;
    return allow_named(filter, common_calls) && allow_named(filter, role_calls[role]) &&
           allow_if(filter, SCMP_SYS(clone), namespaces | thread, thread) &&
           /* Its flags are out of a filter's sight. The C library then uses clone. */
           !seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(clone3), 0) &&
           allow_if(filter, SCMP_SYS(prlimit64), UINT32_MAX, 0) &&
           allow_if(filter, SCMP_SYS(prctl), UINT32_MAX, PR_SET_NAME) &&
           allow_if(filter, SCMP_SYS(tgkill), UINT32_MAX, (uint64_t)getpid());
}

/* The ways to have a descriptor signal another process, or to stall its opens with a lease. */
static bool add_denied(scmp_filter_ctx filter) {
    static const struct {
        int call;
        uint32_t command;
    } denied[] = {{SCMP_SYS(fcntl), F_SETOWN},
                  {SCMP_SYS(fcntl), F_SETOWN_EX},
                  {SCMP_SYS(fcntl), F_SETLEASE},
                  {SCMP_SYS(ioctl), FIOSETOWN},
                  {SCMP_SYS(ioctl), SIOCSPGRP}};
    for (size_t i = 0; i < COUNT_OF(denied); i++)
        if (seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), denied[i].call, 1,
                             SCMP_A1(SCMP_CMP_MASKED_EQ, UINT32_MAX, denied[i].command)))
            return false;
    return true;
}

/* Before its third version, Landlock lets a file that may only be read be opened with O_TRUNC. */
static bool deny_truncation(scmp_filter_ctx filter) {
    static const uint64_t modes[] = {O_RDONLY, O_ACCMODE};
    const uint64_t mask = O_ACCMODE | O_TRUNC;
    for (size_t i = 0; i < COUNT_OF(modes); i++)
        if (seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(open), 1,
                             SCMP_A1(SCMP_CMP_MASKED_EQ, mask, modes[i] | O_TRUNC)) ||
            seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(openat), 1,
                             SCMP_A2(SCMP_CMP_MASKED_EQ, mask, modes[i] | O_TRUNC)))
            return false;
    return true;
}

static bool load_filter(scmp_filter_ctx filter) {
    return !seccomp_attr_set(filter, SCMP_FLTATR_CTL_TSYNC, 1) && !seccomp_load(filter);
}

bool confine_calls(enum role role, struct error *error) {
    scmp_filter_ctx denied = seccomp_init(SCMP_ACT_ALLOW);
    scmp_filter_ctx allowed = seccomp_init(SCMP_ACT_ERRNO(EPERM));
    bool done = denied && allowed && add_denied(denied) && deny_truncation(denied) &&
                add_allowed(allowed, role) && load_filter(denied) && load_filter(allowed);
    seccomp_release(denied);
    seccomp_release(allowed);
    return done || fail(error, GPUOPS_UNSUPPORTED, "cannot confine a process with seccomp");
}
