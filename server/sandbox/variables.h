/* An image's __constant__ and __device__ variables: which have changed, their values while the
 * image is not loaded, and which are lost. A launch never runs with one that has silently been
 * reset. */
#pragma once

#include "server/compiler/module.h"
#include "server/memory/allocator.h"
#include "server/sandbox/arguments.h"

/* A handover passes these numbers on. */
enum loss {
    LOSS_SANDBOX_ENDED,
    LOSS_NOT_SAVED,
    LOSS_EARLIER_IMAGE,
    LOSS_OTHER_COPY,
    LOSS_COUNT,
};

/* A copy in the daemon's memory of a variable's changed bytes. It lasts until the next launch. */
struct saved_value {
    uint8_t *bytes;
    uint64_t size;          /* 0 if there is none */
    uint64_t read_bytes;    /* from the device, so far */
    uint64_t written_bytes; /* to the image that is loaded now, so far */
};

struct variable {
    uint64_t changed_bytes; /* from its start */
    uint64_t lost_bytes;    /* that a launch must set before it may run */
    enum loss loss;
    /* These two as they will be, after the launches that have been checked so far. */
    uint64_t coming_lost_bytes;
    enum loss coming_loss;
    bool is_reported; /* the client knows that it has changed */
    struct saved_value saved;
};

struct variables {
    const Gpuops__Signature *signature;
    struct account *account; /* charged for saved values, as pinned memory */
    struct variable *each;   /* in the signature's order */
    struct link copies;      /* a ring of the other images of its source, each with its own copy */
    bool has_refused;        /* a launch, for a lost value */
};

static inline size_t variables_count(const struct variables *variables) {
    return variables->signature ? variables->signature->n_variables : 0;
}

/* `copy` is any other image of the same source, or null. */
bool variables_init(struct variables *variables, const Gpuops__Signature *signature,
                    struct account *account, struct variables *copy, struct error *error);
void variables_free(struct variables *variables);
bool variables_have_changed(const struct variables *variables);
/* The launches of a job are checked in order, after a variables_begin_check for each. One fails
 * with GONE if it needs a lost value. */
void variables_begin_check(struct variables *variables);
bool variables_check_launch(struct variables *variables, const struct arguments *arguments,
                            struct error *error);
/* Just before a launch that has been checked, with every saved value written back. */
void variables_note_launch(struct variables *variables, const struct arguments *arguments);
/* The image is no longer loaded, so changes that have not been saved are lost. */
void variables_note_unload(struct variables *variables, enum loss loss);
/* A variable had changed, by an unknown amount, in an image that is gone. */
void variables_lose_earlier(struct variables *variables, const char *spelling);
/* After a refusal: lets launches go on without the lost values that kernels may have written. */
void variables_accept_loss(struct variables *variables);

/* Allocates the saved value of each changed variable, for the caller to read from the device. False
 * if some cannot be saved: they hold addresses, or are over the uid's limit or quota. */
bool variables_begin_saving(struct variables *variables);
/* Frees the saved values that have not been read in full. */
void variables_end_saving(struct variables *variables);
/* The first whose saved value is not yet read, or not yet written back, in full; or null. */
struct variable *variables_next_to_read(const struct variables *variables);
struct variable *variables_next_to_write(const struct variables *variables);

/* `variable` has no saved value. False if there is no room. */
bool variable_allocate_saved(struct variables *variables, struct variable *variable, uint64_t size);
void variable_free_saved(struct variables *variables, struct variable *variable);
