/* What the files of a save share. */
#pragma once

#include "server/catalog/save.h"

enum {
    WRITES_AT_ONCE = 3,
    BUFFERS_FOR_A_STEP = 3,
    OPERAND_ALIGNMENT = 256,
};

static inline struct save *save_of(struct job *job) {
    return CONTAINER_OF(job, struct save, job);
}

static inline struct file_copy *save_copy_of(const struct save *save, const struct part *part) {
    return save->is_rewrite ? &part->replica->new_copy : &part->replica->copy;
}

/* save_writes.c. Each starts a task, and is false if memory ran out. A task that fails sets
 * save->failure. All but the last are for the current part's file. */

bool save_open_file(struct save *save);
/* Takes the staging, which has `size` of the part's packed bytes from `start` on. */
bool save_write_piece(struct save *save, uint64_t start, uint64_t size, uint64_t position);
/* And closes it. */
bool save_sync_file(struct save *save);
/* Only to give the room back: what is past a file's length in the manifest never counts. */
bool save_truncate_files(struct save *save);

/* save_reads.c */

/* The room for the numbers of the blocks in `size` packed bytes. */
uint64_t selection_index_bytes(const struct selection *selection, uint64_t size);
void save_add_copy(struct save *save, const struct buffer *source, uint64_t source_offset,
                   const struct buffer *target, uint64_t target_offset, uint64_t size);
/* Adds the steps that bring packed bytes to `target`. The blocks' numbers go to the staging. */
void save_add_read(struct save *save, const struct part *part, uint64_t start, uint64_t size,
                   const struct buffer *target, uint64_t offset, uint64_t numbers_offset);
enum job_state save_run_steps(struct save *save, job_stage *then);
void save_drop_memory(struct save *save, struct part *part);
void save_drop_staging(struct save *save);

/* save_stream.c: reads and writes the parts of a large save, from the current one on. */
job_stage save_stream_parts;
