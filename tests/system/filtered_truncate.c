/* Tries to empty a file under the compiler's system-call filter, with no Landlock. */
#include "server/process/confine.h"

#include <fcntl.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct error error;
    if (argc != 2 || !confine_calls(ROLE_COMPILER, &error))
        return 2;
    bool is_refused = truncate(argv[1], 0) && open(argv[1], O_RDONLY | O_TRUNC) < 0 &&
                      open(argv[1], O_ACCMODE | O_TRUNC) < 0;
    /* A leak checker could not run under the filter. */
    _exit(is_refused && open(argv[1], O_RDONLY) >= 0 ? 0 : 1);
}
