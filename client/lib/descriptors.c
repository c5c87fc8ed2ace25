/* Keeps the library's descriptors clear of forks and of the standard streams. */
#include "client/lib/descriptors.h"

#include "proto/util.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int placeholders[STDERR_FILENO + 1];
static size_t placeholder_count;

void descriptors_lock(void) {
    pthread_mutex_lock(&mutex);
}

void descriptors_unlock(void) {
    pthread_mutex_unlock(&mutex);
}

/* Reading or writing a placeholder fails as it does on a closed descriptor. Moving a new descriptor
 * afterwards would leave a moment in which another thread's line could reach it. */
void descriptors_begin(void) {
    int cause = errno;
    descriptors_lock();
    while (placeholder_count < COUNT_OF(placeholders)) {
        int lowest = open("/", O_PATH | O_CLOEXEC);
        if (lowest < 0 || lowest > STDERR_FILENO) {
            close_fd(&lowest);
            break;
        }
        placeholders[placeholder_count++] = lowest;
    }
    errno = cause;
}

void descriptors_end(void) {
    int cause = errno;
    while (placeholder_count)
        close(placeholders[--placeholder_count]);
    descriptors_unlock();
    errno = cause;
}

void descriptor_close(int *descriptor) {
    descriptors_lock();
    close_fd(descriptor);
    descriptors_unlock();
}
