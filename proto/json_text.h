/* JSON from text and to text. Use these in place of Jansson's json_loads and json_dumps, which drop
 * bytes and report success when an allocation fails. */
#pragma once

#include "proto/error.h"

#include <jansson.h>

/* Null on failure: NO_MEMORY; LIMIT if it would take far more memory than the text does; or INVALID
 * with "`what` is not JSON" and the reason. An object that has a key twice is invalid. */
json_t *json_parse(const char *text, size_t size, const char *what, struct error *error);
/* Compact, and for the caller to free. Null if `json` is, or if there is no memory. */
char *json_text(const json_t *json);
