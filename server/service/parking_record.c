/* A parking record, as its bytes in a memfd. */
#include "server/service/parking_record.h"

#include "proto/util.h"
#include "server/process/io.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

static bool identify_program(uint64_t identity[4]) {
    struct stat file;
    if (stat("/proc/self/exe", &file))
        return false;
    identity[0] = file.st_dev;
    identity[1] = file.st_ino;
    identity[2] = (uint64_t)file.st_size;
    identity[3] = (uint64_t)file.st_mtim.tv_sec * SECOND + (uint64_t)file.st_mtim.tv_nsec;
    return true;
}

bool parking_record_write(struct parking_record *record, int *fd, struct error *error) {
    *fd = memfd_create("gpuops-parking", MFD_CLOEXEC);
    if (*fd >= 0 && identify_program(record->program) && write_all(*fd, record, sizeof *record))
        return true;
    error_format(error, GPUOPS_LIMIT, "cannot pass the settings on: %s", strerror(errno));
    close_fd(fd);
    return false;
}

struct parking_record *parking_record_read(int fd) {
    uint64_t program[4];
    size_t size;
    struct parking_record *record = fd < 0 ? NULL : (void *)read_all(fd, sizeof *record, &size);
    if (record && size == sizeof *record && identify_program(program) &&
        !memcmp(program, record->program, sizeof program))
        return record;
    free(record);
    return NULL;
}
