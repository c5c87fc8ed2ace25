/* Replaces a file only once its new content is whole. One at a time. */
#pragma once

#include <stdio.h>

/* Finds what is plainly in the way, before any work is spent. */
void replace_check(const char *path);
FILE *replace_begin(const char *path);
void replace_finish(FILE *file, const char *path);
