/* Reads and checks the header of a backup. docs/formats.md describes the file. */
#pragma once

#include "proto/limits.h"
#include "proto/safetensors.h"

#define BACKUP_METADATA_KEY "gpuops.backup"

enum {
    BACKUP_FORMAT = 1,
    /* The most that a daemon has. */
    MAX_BACKUP_NAMES = 4096,
};

struct backup_name {
    const char *name, *sharing;
    gpuops_name_kind kind;
    /* A collection has a tensor for each column, all of one length. Any other name has one. */
    size_t count;
    const struct tensor *tensors[MAX_COLUMNS];
    const char *columns[MAX_COLUMNS];
    bool is_text[MAX_COLUMNS];
};

struct backup_file {
    struct backup_name *names;
    size_t count;
    struct safetensors header;
    json_t *described; /* holds the texts */
};

/* The key of the tensor of a name that is no collection. */
const char *backup_key(const char *name);
/* Free the result whether or not this succeeds. */
bool backup_file_read(FILE *file, struct backup_file *backup, struct error *error);
void backup_file_free(struct backup_file *backup);

/* A member's text, or "" if it is absent or no text. */
const char *text_in(const json_t *object, const char *key);
