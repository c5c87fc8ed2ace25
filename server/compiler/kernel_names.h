/* Finds a kernel by the name that its source gives it. */
#pragma once

#include "proto/error.h"

#include <compile.pb-c.h>

#define IDENTIFIER "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

bool kernel_name_check(const char *name, struct error *error);
/* Sets *index to its place among the signature's `kernels`. */
bool kernel_name_find(const Gpuops__Signature *signature, const char *name, size_t *index,
                      struct error *error);

/* For demangled names. */

/* The parenthesis that opens the last group in `text`, or else its end. */
const char *last_group(const char *text);
/* Numba's names have tags, as in "add[abi:v1](...)". Gives `text`. */
char *remove_abi_tags(char *text);
