/* Finds a kernel by the name that its source gives it. */
#include "server/compiler/kernel_names.h"

#include "proto/util.h"

#include <stdio.h>
#include <string.h>

enum {
    MAX_NAME_BYTES = 4096
};

bool kernel_name_check(const char *name, struct error *error) {
    size_t length = strspn(name, IDENTIFIER "$:<>()[], *&-");
    if (!length || name[length] || length > MAX_NAME_BYTES)
        return fail(error, GPUOPS_INVALID, "a kernel's name is like add, ns::add or gemm<16>");
    return true;
}

const char *last_group(const char *text) {
    const char *close = strrchr(text, ')');
    int depth = 0;
    for (size_t i = close ? (size_t)(close - text) + 1 : 0; i--;) {
        depth += (text[i] == ')') - (text[i] == '(');
        if (!depth)
            return text + i;
    }
    return text + strlen(text);
}

/* Whether [start, end) is `name`, spaces aside, after a return type or a namespace at most. */
static bool ends_with_name(const char *start, const char *end, const char *name) {
    for (size_t i = strlen(name); i--;) {
        if (name[i] == ' ')
            continue;
        while (end > start && end[-1] == ' ')
            end--;
        if (end == start || *--end != name[i])
            return false;
    }
    return end == start || end[-1] == ' ' || end[-1] == ':';
}

char *remove_abi_tags(char *text) {
    char *to = text;
    for (const char *from = text; *from;)
        if (strncmp(from, "[abi:", strlen("[abi:")) != 0)
            *to++ = *from++;
        else if (*(from = strchrnul(from, ']')))
            from++;
    *to = '\0';
    return text;
}

/* 0 for no match. A whole name counts for more than one that leaves out a namespace. */
static int match_quality(const Gpuops__Slot *kernel, const char *name) {
    if (!strcmp(kernel->symbol, name) || !strcmp(kernel->name, name))
        return 3;
    char *copy = strstr(kernel->spelling, "[abi:") ? strdup(kernel->spelling) : NULL;
    const char *text = copy ? remove_abi_tags(copy) : kernel->spelling;
    const char *group = last_group(text);
    bool is_template = group > text && group[-1] == '>';
    const char *end = strchr(name, '(') ? text + strlen(text) : group;
    if (is_template && !strchr(name, '<'))
        end = strchrnul(text, '<');
    int quality = 0;
    if (ends_with_name(text, end, name))
        quality = (size_t)(end - text) == strlen(name) ? 2 : 1;
    free(copy);
    return quality;
}

bool kernel_name_find(const Gpuops__Signature *signature, const char *name, size_t *index,
                      struct error *error) {
    int best = 0, matches = 0;
    for (size_t i = 0; i < signature->n_kernels; i++) {
        int quality = match_quality(signature->kernels[i], name);
        if (quality > best) {
            best = quality;
            matches = 0;
            *index = i;
        }
        matches += quality == best;
    }
    if (best && matches == 1)
        return true;
    char list[320] = "";
    for (size_t i = 0; i < signature->n_kernels; i++)
        if (match_quality(signature->kernels[i], name) == best)
            snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s", *list ? "; " : "",
                     signature->kernels[i]->spelling);
    if (best)
        return fail(error, GPUOPS_INVALID, "'%.100s' is ambiguous; name one of: %s", name, list);
    if (signature->n_entries && strchr(name, '<'))
        return fail(error, GPUOPS_NOT_FOUND,
                    "there is no kernel '%.100s', as a module has only the templates that its "
                    "source instantiates; the file has: %.280s",
                    name, list);
    return fail(error, GPUOPS_NOT_FOUND, "there is no kernel '%.100s'; the file has: %s", name,
                *list ? list : "none (name a template with its arguments, like gemm<16>)");
}
