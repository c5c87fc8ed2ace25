/* Which of an image's __constant__ and __device__ variables have changed, so that a launch never
 * runs with one that has gone back to its first value. */
#pragma once

#include "proto/list.h"
#include "server/compiler/module.h"

struct arguments;

struct variable {
    uint64_t changed_bytes; /* from its start */
    uint64_t lost_bytes;    /* that a launch must set before it may run */
    const char *lost_how;
    bool is_reported; /* the client knows that it has changed */
};

struct variables {
    const Gpuops__Signature *signature;
    struct variable *each; /* in the signature's order */
    struct link copies;    /* a ring of the other images of its source, each with its own copy */
    bool has_refused;      /* a launch, for a lost value */
};

/* `copy` is any other image of the same source, or null. */
bool variables_init(struct variables *variables, const Gpuops__Signature *signature,
                    struct variables *copy, struct error *error);
void variables_free(struct variables *variables);
bool variables_have_changed(const struct variables *variables);
/* How much of it should differ from its first value. */
uint64_t variables_changed_bytes(const struct variables *variables, const char *spelling);
/* Just before a launch. Fails with GONE if it leaves out a lost value. */
bool variables_note_launch(struct variables *variables, const struct arguments *arguments,
                           struct error *error);
/* The image has been unloaded. */
void variables_lose_all(struct variables *variables);
/* This much of a variable had changed in an image that is gone. */
void variables_lose_earlier(struct variables *variables, const char *spelling, uint64_t bytes);
/* After a refusal: lets launches go on without the lost values that kernels may have written. */
void variables_accept_loss(struct variables *variables);
