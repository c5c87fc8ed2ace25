/* Replaces files only once the new content of all of them is whole. */
#pragma once

#include <stdio.h>

/* Announces a file, and finds what is in the way before any work is spent. */
void replace_check(const char *path);
/* Between these two, the caller writes the content of an announced file. */
FILE *replace_begin(const char *path);
void replace_finish(FILE *file, const char *path);
/* Puts every finished file in its place, or none. */
void replace_commit(void);
