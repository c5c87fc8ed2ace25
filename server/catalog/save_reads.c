/* The steps that bring a save's bytes off the device, and the memory that they use. */
#include "server/catalog/save_stages.h"

static struct operand add_operand(struct save *save, uint32_t place, const struct buffer *buffer,
                                  uint64_t offset, gpuops_dtype dtype) {
    uint32_t index = save->step_count * BUFFERS_FOR_A_STEP + place;
    save->buffers[index] = buffer->address;
    return (struct operand){index, dtype, (int64_t)offset, buffer->on_host};
}

void save_add_copy(struct save *save, const struct buffer *source, uint64_t source_offset,
                   const struct buffer *target, uint64_t target_offset, uint64_t size) {
    if (!size)
        return;
    save->steps[save->step_count] =
        (struct step){.kind = STEP_COPY,
                      .copy = {add_operand(save, 0, source, source_offset, GPUOPS_U8),
                               add_operand(save, 1, target, target_offset, GPUOPS_U8), size}};
    save->step_count++;
}

uint64_t selection_index_bytes(const struct selection *selection, uint64_t size) {
    return round_up(MIN(selection->block_count, size >> selection->shift) * sizeof(int64_t),
                    OPERAND_ALIGNMENT);
}

void save_add_read(struct save *save, const struct part *part, uint64_t start, uint64_t size,
                   const struct buffer *target, uint64_t offset, uint64_t numbers_offset) {
    const struct selection *selection = &part->selection;
    const struct buffer array = {.address = part->span->address};
    uint64_t blocks_end = selection_block_bytes(selection),
             in_blocks = MIN(start + size, blocks_end) - MIN(start, blocks_end);
    uint64_t count = in_blocks >> selection->shift;
    if (count) {
        memcpy((char *)(uintptr_t)save->staging->address + numbers_offset,
               selection->blocks + (start >> selection->shift), count * sizeof(int64_t));
        save->steps[save->step_count] = (struct step){
            .kind = STEP_GATHER,
            .gather = {.table = add_operand(save, 0, &array, 0, GPUOPS_U64),
                       .indices = add_operand(save, 1, save->staging, numbers_offset, GPUOPS_I64),
                       .output = add_operand(save, 2, target, offset, GPUOPS_U64),
                       .outer = 1,
                       .length = (int64_t)(part->span->size >> selection->shift),
                       .inner = (int64_t)((1ULL << selection->shift) / sizeof(uint64_t)),
                       .count = (int64_t)count}};
        save->step_count++;
    }
    save_add_copy(save, &array, selection->tail + start + in_blocks - blocks_end, target,
                  offset + in_blocks, size - in_blocks);
}

enum job_state save_run_steps(struct save *save, job_stage *then) {
    uint32_t count = save->step_count;
    save->step_count = 0;
    return count ? job_run_steps(&save->job, save->steps, count, save->buffers, then)
                 : then(&save->job);
}

void save_drop_memory(struct save *save, struct part *part) {
    bool was_last = part->set_aside || (part->span && part->span->references == 1);
    span_drop(part->span);
    buffer_drop(part->set_aside);
    part->span = NULL;
    part->set_aside = NULL;
    if (was_last)
        wait_queue_wake(&save->catalog->allocator->memory_returned);
}

void save_drop_staging(struct save *save) {
    buffer_drop(save->staging);
    save->staging = NULL;
}
