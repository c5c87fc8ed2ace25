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
    const char *source; /* its path */
    const char *paths[MAX_HEADERS], *keys[MAX_HEADERS];
    size_t count;
};

static const char *file_in(const char *folder, const char *name) {
    const char *path = *name == '/' ? name : text_of("%s/%s", folder, name);
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) ? path : NULL;
}

/* Without its "." and "folder/.." parts. */
static const char *simplified(const char *name) {
    char *result = text_of("%s/", name), *rest = text_of("%s", name);
    size_t length = *name == '/', depth = 0;
    for (const char *part; (part = strsep(&rest, "/"));) {
        bool is_up = !strcmp(part, "..");
        if (is_up && depth) {
            depth--;
            for (length--; length && result[length - 1] != '/';)
                length--;
        } else if (*part && strcmp(part, ".") != 0) {
            depth += !is_up;
            length = (size_t)(stpcpy(result + length, part) - result);
            result[length++] = '/';
        }
    }
    result[length] = '\0';
    return result;
}

/* What the daemon calls the folder of an -I, given the source's path. */
static const char *folder_name(const char *source, size_t index) {
    struct stat own, given;
    bool is_own = !stat(dirname(text_of("%s", source)), &own) &&
                  !stat(option_all(OPTION_INCLUDE).items[index], &given) &&
                  own.st_dev == given.st_dev && own.st_ino == given.st_ino;
    return is_own ? "." : text_of("include-%zu", index + 1);
}

/* False if the folder has no such file. The daemon knows that folder as `folder_name`. */
static bool add_header(struct gathering *gathering, const char *spelling, const char *folder,
                       const char *folder_name) {
    const char *path = file_in(folder, spelling);
    if (!path)
        return false;
    gpuops_file header = input_file(path);
    header.name = *spelling == '/' || !strcmp(folder_name, ".")
                      ? spelling
                      : text_of("%s/%s", folder_name, spelling);
    const char *key = simplified(header.name);
    for (size_t i = 0; i < gathering->count; i++) {
        const gpuops_file *known = &gathering->headers[i];
        if (strcmp(gathering->keys[i], key) != 0)
            continue;
        if (known->size != header.size || memcmp(known->data, header.data, header.size) != 0)
            die(EXIT_FAILURE, "#include \"%s\" means both %s and %s: spell one with its folder",
                spelling, gathering->paths[i], path);
        return true;
    }
    if (gathering->count == MAX_HEADERS)
        die(EXIT_FAILURE, "more than %d headers: the toolkit's and the system's need no -I",
            MAX_HEADERS);
    gathering->paths[gathering->count] = path;
    gathering->keys[gathering->count] = key;
    gathering->headers[gathering->count++] = header;
    return true;
}

/* Conditions are not evaluated: a header that turns out to be unused does no harm. */
static void scan(struct gathering *gathering, const gpuops_file *file, const char *path) {
    struct words folders = option_all(OPTION_INCLUDE);
    regmatch_t match[4];
    for (const char *text = file->data;
         regexec(&gathering->directive, text, COUNT_OF(match), match, 0) == 0;
         text += match[0].rm_eo) {
        char *spelling = text_of("%.*s", match[3].rm_eo - match[3].rm_so, text + match[3].rm_so);
        bool found = text[match[3].rm_so - 1] == '"' &&
                     add_header(gathering, spelling, dirname(text_of("%s", path)),
                                dirname(text_of("%s", file->name)));
        for (size_t i = 0; !found && i < folders.count; i++)
            found = add_header(gathering, spelling, folders.items[i],
                               folder_name(gathering->source, i));
    }
}

gpuops_source source_gather(const char *path) {
    struct gathering gathering = {.source = path,
                                  .headers = allocate(MAX_HEADERS, sizeof(gpuops_file))};
    if (regcomp(&gathering.directive,
                "((^|^\ufeff|\r)[ \t]*#[ \t]*include|__has_include[ \t]*[(])"
                "[ \t]*[\"<]([^\">]+)[\">]",
                REG_EXTENDED | REG_NEWLINE) != 0)
        die(EXIT_FAILURE, "out of memory");
    gpuops_file code = input_file(path);
    code.name = basename(text_of("%s", path));
    scan(&gathering, &code, path);
    for (size_t i = 0; i < gathering.count; i++)
        scan(&gathering, &gathering.headers[i], gathering.paths[i]);
    regfree(&gathering.directive);
    struct words defines = option_all(OPTION_DEFINE), options = option_all(OPTION_NVCC);
    size_t folder_count = option_all(OPTION_INCLUDE).count, count = 0;
    const char **words = allocate(defines.count + options.count + folder_count + 1, sizeof *words);
    for (size_t i = 0; i < defines.count; i++)
        words[count++] = defines.items[i];
    for (size_t i = 0; i < options.count; i++) {
        if (*options.items[i] != '-')
            die(EXIT_USAGE, "--nvcc takes an option with its dashes, such as --nvcc=--std=c++20");
        words[count++] = options.items[i];
    }
    for (size_t i = 0; i < folder_count; i++)
        words[count++] = text_of("-I%s", folder_name(path, i));
    return (gpuops_source){
        .size = sizeof(gpuops_source),
        .code = code,
        .headers = gathering.headers,
        .header_count = gathering.count,
        .defines = words,
        .define_count = count,
    };
}
