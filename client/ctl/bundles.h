/* Bundles on the command line, for the verbs that otherwise handle arrays. */
#pragma once

#include <gpuops.h>

/* A device array with the aligned bytes of a safetensors file, an index of shards or an .npz. */
gpuops_value bundle_upload(const char *path);
/* Delivers the snapshot of a bundle as -o says: to a safetensors file, or as a list of its keys. */
void bundle_deliver(gpuops_array *snapshot);
/* The text of a string in an expression. */
const char *quoted(const char *text);
