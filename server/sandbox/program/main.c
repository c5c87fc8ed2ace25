/* gpuops-sandbox: a context of its own for one uid's kernels. It does as the channel says.
 *
 * Where the GPU can reach pageable memory, a kernel can rewrite this process. So it is confined as
 * if it were the user's own program, and holds nothing but what that user may touch. */
#include "proto/util.h"
#include "server/compiler/module.h"
#include "server/process/confine.h"
#include "server/process/io.h"
#include "server/process/process.h"
#include "server/sandbox/channel.h"
#include "server/sandbox/program/mappings.h"

#include <glob.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <uthash.h>

enum {
    MAX_PATH_RULES = 160
};

static const uint64_t SPIN_FOR_COMMAND_NS = 300 * MICROSECOND;
static const uint64_t SPIN_FOR_KERNEL_NS = 5 * MILLISECOND;

struct loaded {
    uint64_t id;
    struct module module;
    struct user_kernel *kernel;
    const struct loaded *owner; /* of its variables: itself, or one that is unloaded later */
    UT_hash_handle hh;
};

static struct channel *channel;
static struct backend *backend;
static struct loaded *modules;
static int early_descriptor = -1; /* found on the socket while looking for a doorbell */

/* What the driver and the backend's libraries read. Under /proc, nothing about other processes. */
static const struct path_rule driver_paths[] = {
    {"/sys", PATH_READ},
    {"/proc/self", PATH_READ},
    {"/proc/self/task", PATH_DEVICE}, /* the driver fails unless it can name its threads */
    {"/proc/driver", PATH_READ},
    {"/proc/sys/vm", PATH_READ},
    {"/proc/cpuinfo", PATH_READ},
    {"/proc/meminfo", PATH_READ},
    {"/proc/devices", PATH_READ},
    {"/proc/modules", PATH_READ},
    {"/dev/urandom", PATH_READ},
    {"/dev/dxg", PATH_DEVICE},
};

/* `libraries` lists the folders from which the daemon loaded its own, with colons between. */
static bool confine_to_driver(char *libraries, struct error *error) {
    struct path_rule rules[MAX_PATH_RULES];
    memcpy(rules, driver_paths, sizeof driver_paths);
    size_t count = COUNT_OF(driver_paths);
    for (char *folder; count < MAX_PATH_RULES && (folder = strsep(&libraries, ":"));)
        rules[count++] = (struct path_rule){folder, PATH_READ};
    glob_t devices = {0};
    glob("/dev/nvidia*", 0, NULL, &devices);
    for (size_t i = 0; i < devices.gl_pathc && count < MAX_PATH_RULES; i++)
        rules[count++] = (struct path_rule){devices.gl_pathv[i], PATH_DEVICE};
    bool confined = confine_files(rules, count, error);
    globfree(&devices);
    return confined;
}

/* Landlock comes first, so that the driver's threads inherit it. Seccomp reaches them afterwards,
 * and so need not allow what only the driver's start needs, such as sockets. */
static bool open_backend(char **argv, struct error *error) {
    return confine_from_mps(error) && confine_to_driver(argv[3], error) &&
           backend_open(argv[1], argv[2], true, &backend, error) &&
           confine_calls(ROLE_SANDBOX, error);
}

static void read_socket(void) {
    struct pollfd daemon = {DAEMON_SOCKET, POLLIN, 0};
    if (poll(&daemon, 1, -1) > 0 && daemon.revents != POLLIN)
        _exit(EXIT_SUCCESS);
    int descriptor = descriptor_receive(DAEMON_SOCKET);
    if (descriptor >= 0)
        early_descriptor = descriptor;
}

static int take_descriptor(void) {
    while (early_descriptor < 0)
        read_socket();
    int descriptor = early_descriptor;
    early_descriptor = -1;
    return descriptor;
}

static void await_command(uint32_t number, bool spin) {
    uint64_t until_ns = spin ? now_ns() + SPIN_FOR_COMMAND_NS : 0;
    while (channel->posted != number) {
        if (now_ns() < until_ns) {
            spin_pause();
            continue;
        }
        channel->sandbox_asleep = true;
        if (channel->posted != number)
            read_socket();
        channel->sandbox_asleep = false;
    }
}

static void answer(uint32_t number, const struct error *error) {
    const off_t start = offsetof(struct channel, text);
    fflush(stdout);
    off_t printed = lseek(STDOUT_FILENO, 0, SEEK_CUR) - start;
    if (printed) {
        lseek(STDOUT_FILENO, start, SEEK_SET);
        clearerr(stdout);
    }
    atomic_store_explicit(&channel->text_size, (uint32_t)printed, memory_order_relaxed);
    if (error)
        channel->error = *error;
    else
        channel->error.status = GPUOPS_OK;
    channel->answered = number;
    if (channel->daemon_asleep && atomic_exchange(&channel->daemon_asleep, false))
        send(DAEMON_SOCKET, "", 1, MSG_NOSIGNAL);
}

static struct loaded *find_module(uint64_t id) {
    struct loaded *loaded;
    HASH_FIND(hh, modules, &id, sizeof id, loaded);
    return loaded;
}

static bool load_kernel(struct loaded *loaded, const struct loaded *owner, struct error *error) {
    struct kernel_image image =
        module_image(&loaded->module, owner ? &owner->module : NULL, owner ? owner->kernel : NULL);
    loaded->owner = owner ? owner : loaded;
    return backend->ops->user_kernel->load(backend, &image, &loaded->kernel, error);
}

static bool load(const struct command *command, struct error *error) {
    CLEANUP(close_fd) int fd = take_descriptor();
    size_t size;
    CLEANUP(free_pointer) char *bytes = read_all(fd, SIZE_MAX, &size);
    struct loaded *loaded = bytes ? calloc(1, sizeof *loaded) : NULL;
    if (!loaded)
        return fail_no_memory(error);
    if (!module_unpack(&loaded->module, bytes, size, error) ||
        !load_kernel(loaded, find_module(command->owner), error)) {
        module_free(&loaded->module);
        free(loaded);
        return false;
    }
    loaded->id = command->id;
    HASH_ADD(hh, modules, id, sizeof loaded->id, loaded);
    return true;
}

static void unload(uint64_t id) {
    struct loaded *loaded = find_module(id);
    if (!loaded)
        return;
    HASH_DEL(modules, loaded);
    backend->ops->user_kernel->unload(backend, loaded->kernel);
    module_free(&loaded->module);
    free(loaded);
}

static const struct launch_record *next_record(const struct launch_record *record,
                                               const struct loaded *loaded) {
    size_t bytes = launch_record_bytes(record->reference_count, loaded->module.parameter_bytes);
    return (const struct launch_record *)((const uint8_t *)record + bytes);
}

static bool start(const struct launch_record *record, const struct loaded *loaded,
                  bool settings_only, struct error *error) {
    const struct reference *references = (const struct reference *)(record + 1);
    const struct reference *end = references + record->reference_count;
    static uint8_t parameters[MAX_PARAMETER_BYTES];
    memcpy(parameters, end, loaded->module.parameter_bytes);
    struct kernel_setting settings[MAX_ARGUMENTS];
    struct kernel_launch launch = {.kernel = loaded->kernel,
                                   .geometry = record->geometry,
                                   .parameters = parameters,
                                   .settings = settings,
                                   .settings_only =
                                       settings_only || module_is_whole(&loaded->module)};
    for (const struct reference *reference = references; reference < end; reference++) {
        uint64_t address = mapping_address(reference->span) + reference->offset;
        if (reference->is_setting)
            settings[launch.setting_count++] = (struct kernel_setting){
                module_signature(&loaded->owner->module)->variables[reference->target]->symbol,
                address, reference->size, reference->is_read};
        else
            memcpy(parameters + reference->target, &address, sizeof address);
    }
    return backend->ops->user_kernel->start(backend, &launch, error);
}

static bool check_launches(uint32_t count, struct error *error) {
    const struct launch_record *record = (const struct launch_record *)channel->payload;
    for (uint32_t i = 0; i < count; i++) {
        const struct loaded *loaded = find_module(record->module);
        struct kernel_launch launch = {.kernel = loaded->kernel, .geometry = record->geometry};
        if (!module_is_whole(&loaded->module) &&
            !backend->ops->user_kernel->check(backend, &launch, error)) {
            launch_error_number(error, i, count);
            return false;
        }
        record = next_record(record, loaded);
    }
    return true;
}

/* After a refusal no further kernel starts. The settings are still made, since the daemon takes
 * them for made. */
static bool run(const struct command *command, struct error *error) {
    const struct launch_record *record = (const struct launch_record *)channel->payload;
    bool refused = !check_launches(command->launch_count, error);
    for (uint32_t i = 0; i < command->launch_count; i++) {
        const struct loaded *loaded = find_module(record->module);
        struct error later;
        if (!start(record, loaded, refused, refused ? &later : error) && !refused) {
            launch_error_number(error, i, command->launch_count);
            refused = true;
        }
        record = next_record(record, loaded);
    }
    uint64_t spin_ns = command->spin ? SPIN_FOR_KERNEL_NS : 0;
    return backend->ops->user_kernel->wait(backend, spin_ns, error) && !refused;
}

static bool copy_variable(const struct command *command, struct error *error) {
    const struct loaded *loaded = find_module(command->id);
    struct variable_copy copy = {
        .symbol = module_signature(&loaded->module)->variables[command->copy.variable]->symbol,
        .offset = command->copy.offset,
        .size = command->copy.size,
        .memory = channel->copied,
        .to_device = command->kind == COMMAND_WRITE,
    };
    return backend->ops->user_kernel->copy_variable(backend, loaded->kernel, &copy, error);
}

static bool execute(const struct command *command, struct error *error) {
    switch (command->kind) {
    case COMMAND_MAP: {
        CLEANUP(close_fd) int fd = take_descriptor();
        return mapping_extend(backend, command->id, &command->map, fd, error);
    }
    case COMMAND_UNMAP:
        mapping_remove(backend, command->id);
        return true;
    case COMMAND_LOAD:
        return load(command, error);
    case COMMAND_UNLOAD:
        unload(command->id);
        return true;
    case COMMAND_READ:
    case COMMAND_WRITE:
        return copy_variable(command, error);
    default:
        return run(command, error);
    }
}

int main(int argc, char **argv) {
    channel = mmap(NULL, sizeof *channel, PROT_READ | PROT_WRITE, MAP_SHARED, STDOUT_FILENO, 0);
    if (argc != 4 || channel == MAP_FAILED) {
        fputs("gpuops-sandbox is started by gpuopsd\n", stderr);
        return 2;
    }
    /* If the daemon is gone already, the socket says so. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    struct error error;
    if (!open_backend(argv, &error)) {
        answer(1, &error);
        _exit(EXIT_FAILURE);
    }
    answer(1, NULL);
    struct command command = {0};
    for (uint32_t number = 2;; number++) {
        await_command(number, command.spin);
        command = channel->command;
        answer(number, execute(&command, &error) ? NULL : &error);
    }
}
