/* The progress bar. */
#include "client/ctl/progress.h"

#include "client/ctl/session.h"
#include "proto/error.h"

#include <stdio.h>

void progress_show(const char *label, uint64_t done, uint64_t total) {
    static const char bar[] = "########################";
    const int width = sizeof bar - 1;
    if (total <= PIECE_BYTES || !isatty(STDERR_FILENO))
        return;
    char name[25];
    snprintf(name, sizeof name, "%s", label);
    fprintf(stderr, "\r%s [%-*.*s] %3d%% of %s%s", make_printable(name, ""), width,
            (int)(done * width / total), bar, (int)(done * 100 / total), size_text(total).text,
            done == total ? "\n" : "");
}
