/* gpuopsd: reads the command line and runs the daemon. */
#include "server/base/log.h"
#include "server/service/startup.h"

#include <fcntl.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    EXIT_USAGE = 2
};

static const char help[] =
    "usage: gpuopsd [--socket PATH] [--backend auto|cuda|cpu] [--device N|UUID] [--config FILE]\n"
    "\n"
    "Owns a GPU and serves local processes. Runs in the foreground.\n"
    "\n"
    "  --socket PATH    where to listen; else $GPUOPS_SOCKET, /run/gpuops or $XDG_RUNTIME_DIR\n"
    "  --backend NAME   auto (the default) takes CUDA where it works, and else the CPU\n"
    "  --device N|UUID  which GPU, in nvidia-smi's order\n"
    "  --config FILE    quotas, limits and arrays to load\n"
    "  --check          only read the flags and the config, and say what is wrong with them\n"
    "  --version        print the release\n"
    "  --help           print this\n"
    "\n"
    "SIGTERM stops it, SIGHUP reloads the config, and SIGUSR2 restarts it in place, keeping the\n"
    "named arrays and the connections.\n";

static const struct option flags[] = {
    {"socket", required_argument, NULL, 's'}, {"backend", required_argument, NULL, 'b'},
    {"device", required_argument, NULL, 'd'}, {"config", required_argument, NULL, 'c'},
    {"check", no_argument, NULL, 'k'},        {"version", no_argument, NULL, 'V'},
    {"help", no_argument, NULL, 'h'},         {0},
};

/* Otherwise an array or a socket would get one of these numbers, and the log be written into it. */
static bool open_standard_descriptors(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd)
            return false;
    return true;
}

int main(int argc, char **argv) {
    if (!open_standard_descriptors())
        return EXIT_FAILURE;
    struct daemon_options options = {.argv = argv};
    bool only_check = false;
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        switch (flag) {
        case 's':
            options.socket = optarg;
            break;
        case 'b':
            options.backend = optarg;
            break;
        case 'd':
            options.device = optarg;
            break;
        case 'c':
            options.config = optarg;
            break;
        case 'k':
            only_check = true;
            break;
        case 'V':
            puts("gpuopsd " GPUOPS_RELEASE);
            return EXIT_SUCCESS;
        case 'h':
            fputs(help, stdout);
            return EXIT_SUCCESS;
        default:
            fputs("gpuopsd: see --help\n", stderr);
            return EXIT_USAGE;
        }
    }
    if (optind < argc) {
        log_message(LOG_ERR, "unexpected argument '%s'; see --help", argv[optind]);
        return EXIT_USAGE;
    }

    static struct settings checked;
    struct error error;
    struct daemon_options flags_alone = options;
    flags_alone.config = NULL;
    bool flags_are_right = startup_settings(&flags_alone, &checked, &error);
    if (flags_are_right &&
        (only_check ? startup_settings(&options, &checked, &error) : daemon_run(&options, &error)))
        return EXIT_SUCCESS;
    log_message(LOG_ERR, "%s", error.message);
    return flags_are_right ? EXIT_FAILURE : EXIT_USAGE;
}
