/* Follows #include through the includer's folder and -I. The daemon has the other headers. */
#include "client/ctl/source.h"

#include "client/ctl/input.h"
#include "client/ctl/session.h"

#include <libgen.h>
#include <regex.h>
#include <string.h>
#include <sys/stat.h>

enum {
    MAX_HEADERS = 256
};

struct gathering {
    regex_t directive;
    gpuops_file *headers;
    const char *paths[MAX_HEADERS];
    size_t count;
};

static const char *file_in(const char *folder, const char *name) {
    const char *path = *name == '/' ? name : text_of("%s/%s", folder, name);
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) ? path : NULL;
}

static const char *locate(const char *name, bool quoted, const char *includer) {
    const char *path = quoted ? file_in(dirname(text_of("%s", includer)), name) : NULL;
    struct words folders = option_all(OPTION_INCLUDE);
    for (size_t i = 0; !path && i < folders.count; i++)
        path = file_in(folders.items[i], name);
    return path;
}

static void add_header(struct gathering *gathering, const char *name, const char *path) {
    gpuops_file header = input_file(path);
    header.name = name;
    for (size_t i = 0; i < gathering->count; i++) {
        const gpuops_file *known = &gathering->headers[i];
        if (strcmp(known->name, name) != 0)
            continue;
        if (known->size != header.size || memcmp(known->data, header.data, header.size) != 0)
            die(EXIT_FAILURE, "#include \"%s\" means both %s and %s: spell one with its folder",
                name, gathering->paths[i], path);
        return;
    }
    if (gathering->count == MAX_HEADERS)
        die(EXIT_FAILURE, "more than %d headers: the toolkit's and the system's need no -I",
            MAX_HEADERS);
    gathering->paths[gathering->count] = path;
    gathering->headers[gathering->count++] = header;
}

/* Conditions are not evaluated: a header that turns out to be unused does no harm. */
static void scan(struct gathering *gathering, const char *text, const char *path) {
    regmatch_t match[3];
    for (; regexec(&gathering->directive, text, COUNT_OF(match), match, 0) == 0;
         text += match[0].rm_eo) {
        char *name = text_of("%.*s", match[2].rm_eo - match[2].rm_so, text + match[2].rm_so);
        const char *found = locate(name, text[match[2].rm_so - 1] == '"', path);
        if (found)
            add_header(gathering, name, found);
    }
}

gpuops_source source_gather(const char *path) {
    struct gathering gathering = {.headers = allocate(MAX_HEADERS, sizeof(gpuops_file))};
    if (regcomp(&gathering.directive, "^(\ufeff)?[ \t]*#[ \t]*include[ \t]*[\"<]([^\">]+)[\">]",
                REG_EXTENDED | REG_NEWLINE) != 0)
        die(EXIT_FAILURE, "out of memory");
    gpuops_file code = input_file(path);
    code.name = basename(text_of("%s", path));
    scan(&gathering, code.data, path);
    for (size_t i = 0; i < gathering.count; i++)
        scan(&gathering, gathering.headers[i].data, gathering.paths[i]);
    regfree(&gathering.directive);
    struct words defines = option_all(OPTION_DEFINE);
    return (gpuops_source){
        .size = sizeof(gpuops_source),
        .code = code,
        .headers = gathering.headers,
        .header_count = gathering.count,
        .defines = (const char *const *)defines.items,
        .define_count = defines.count,
    };
}
