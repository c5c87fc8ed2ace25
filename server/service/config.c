/* The config file, as a table of keys. */
#include "server/service/config.h"

#include "proto/util.h"
#include "server/base/users.h"

#include <errno.h>
#include <ini.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <syslog.h>

enum value_type {
    TEXT,
    WORD,   /* one of the choices, kept as text */
    CHOICE, /* one of the choices, kept as its position */
    FLAG,
    COUNT,
    AMOUNT, /* a count, or "unlimited" */
    SIZE,
    MODE,
    USER,
};

struct key {
    const char *name;
    enum value_type type;
    size_t offset, size;
    const char *initial;
    const char *choices;
};

#define FIELD(type, member) offsetof(struct type, member), sizeof(((struct type *)0)->member)
#define SETTING(member) FIELD(settings, member)
#define QUOTA_KEYS(type)                                                              \
    {"device_memory", SIZE, FIELD(type, quota[RESOURCE_DEVICE]), "unlimited", NULL},  \
        {"pinned_memory", SIZE, FIELD(type, quota[RESOURCE_PINNED]), "16G", NULL},    \
        {"names", AMOUNT, FIELD(type, quota[RESOURCE_NAMES]), "256", NULL}, {         \
        "connections", AMOUNT, FIELD(type, quota[RESOURCE_CONNECTIONS]), "4096", NULL \
    }

static const struct key top_keys[] = {
    {"socket", TEXT, SETTING(socket), "", NULL},
    {"backend", WORD, SETTING(backend), "auto", "auto cuda cpu"},
    {"device", TEXT, SETTING(device), "", NULL},
    {"socket_mode", MODE, SETTING(socket_mode), "0660", NULL},
    {"cache_folder", TEXT, SETTING(cache_folder), "", NULL},
    {"cache_size", SIZE, SETTING(cache_bytes), "256M", NULL},
    {"compile_seconds", COUNT, SETTING(compile_seconds), "60", NULL},
    {"compile_memory", SIZE, SETTING(compile_bytes), "4G", NULL},
    {"log_level", CHOICE, SETTING(log_level), "info", "error warning notice info debug"},
    {"tier", CHOICE, SETTING(tier), "auto", "auto interpreter fused"},
    {"spin", FLAG, SETTING(spin), "yes", NULL},
    {"pool_memory", SIZE, SETTING(pool_bytes), "unlimited", NULL},
    {"idle_slab_seconds", COUNT, SETTING(idle_slab_seconds), "10", NULL},
    {"max_connections", AMOUNT, SETTING(max_connections), "16384", NULL},
    {"drain_seconds", COUNT, SETTING(drain_seconds), "10", NULL},
    {"stuck_seconds", COUNT, SETTING(stuck_seconds), "60", NULL},
    {"user_kernels", FLAG, SETTING(user_kernels), "yes", NULL},
    {"max_sandboxes", COUNT, SETTING(max_sandboxes), "8", NULL},
    {"sandbox_idle_seconds", COUNT, SETTING(sandbox_idle_seconds), "60", NULL},
    {"kernel_deadline_ms", COUNT, SETTING(kernel_deadline_ms), "10000", NULL},
    {"max_kernel_deadline_ms", COUNT, SETTING(max_kernel_deadline_ms), "600000", NULL},
    {"trusted_folder", TEXT, SETTING(trusted_folder), "", NULL},
    QUOTA_KEYS(settings),
    {0},
};

/* The quotas come first, in the order of enum resource. */
static const struct key user_keys[] = {
    QUOTA_KEYS(user_settings),
    {"trusted", FLAG, FIELD(user_settings, trusted), NULL, NULL},
    {0},
};

static const struct key array_keys[] = {
    {"file", TEXT, FIELD(preload, file), NULL, NULL},
    {"owner", USER, FIELD(preload, owner), NULL, NULL},
    {"share", TEXT, FIELD(preload, share), NULL, NULL},
    {0},
};

/* The position of `word` among the space-separated `choices`, or -1. */
static int choose(const char *choices, const char *word) {
    for (int position = 0; *choices; position++) {
        size_t length = strcspn(choices, " ");
        if (strlen(word) == length && !strncasecmp(choices, word, length))
            return position;
        choices += length + (choices[length] == ' ');
    }
    return -1;
}

static bool parse_size(const char *text, uint64_t *size) {
    static const char units[] = "KMGT";
    char *rest;
    double amount = strtod(text, &rest);
    if (rest == text || !(amount >= 0))
        return false;
    rest += strspn(rest, " ");
    const char *unit = *rest ? strchr(units, *rest & ~0x20) : NULL;
    if (unit && *unit) {
        amount = ldexp(amount, 10 * (int)(unit - units + 1));
        rest++;
    }
    if (amount >= 0x1p63 || (*rest && choose("B iB", rest) < 0))
        return false;
    *size = (uint64_t)amount;
    return true;
}

static bool parse_count(const char *text, int base, uint64_t largest, uint64_t *count) {
    char *rest;
    *count = strtoull(text, &rest, base);
    return *text >= '0' && *text <= '9' && !*rest && *count <= largest;
}

/* Null, or what the value should have been. */
static const char *parse_value(const struct key *key, const char *text, void *field) {
    int position = key->choices ? choose(key->choices, text) : 0;
    if (position < 0)
        return key->choices;
    if ((key->type == AMOUNT || key->type == SIZE) && !strcasecmp(text, "unlimited")) {
        *(uint64_t *)field = UNLIMITED;
        return NULL;
    }
    switch (key->type) {
    case TEXT:
    case WORD:
        return (size_t)snprintf(field, key->size, "%s", text) < key->size ? NULL : "shorter text";
    case CHOICE:
        *(int *)field =
            position + (key->offset == offsetof(struct settings, log_level) ? LOG_ERR : 0);
        return NULL;
    case FLAG:
        position = choose("no yes false true off on 0 1", text);
        *(bool *)field = position % 2 == 1;
        return position < 0 ? "yes or no" : NULL;
    case COUNT:
    case AMOUNT:
        return parse_count(text, 10, INT32_MAX, field) ? NULL : "a whole number";
    case SIZE:
        return parse_size(text, field) ? NULL : "a size such as 512M or 1.5G, or unlimited";
    case MODE:
        return parse_count(text, 8, 0777, field) ? NULL : "an octal mode such as 0660";
    case USER:
        return user_parse(text, field) ? NULL : "a user's name or number";
    }
    return NULL;
}

/* Gives the key's position in its table, or -1. */
static int set_key(const struct key *keys, void *section, const char *name, const char *value,
                   struct error *error) {
    for (const struct key *key = keys; key->name; key++) {
        if (strcmp(key->name, name) != 0)
            continue;
        const char *wanted = parse_value(key, value, (char *)section + key->offset);
        if (!wanted)
            return (int)(key - keys);
        error_format(error, GPUOPS_INVALID, "%s takes %s%s, not '%.100s'", name,
                     key->choices ? "one of: " : "", wanted, value);
        return -1;
    }
    error_format(error, GPUOPS_INVALID, "unknown key '%.64s'%s", name,
                 keys == top_keys ? "" : " in this section; general keys go above all sections");
    return -1;
}

bool config_set(struct settings *settings, const char *key, const char *value,
                struct error *error) {
    return set_key(top_keys, settings, key, value, error) >= 0;
}

static bool set_user_key(struct settings *settings, const char *who, const char *name,
                         const char *value, struct error *error) {
    uid_t uid;
    if (!user_parse(who, &uid))
        return fail(error, GPUOPS_INVALID, "there is no user '%s'", who);
    struct user_settings *user = (struct user_settings *)settings_user(settings, uid);
    if (!user && settings->user_count == MAX_CONFIG_SECTIONS)
        return fail(error, GPUOPS_LIMIT, "more than %d users", MAX_CONFIG_SECTIONS);
    if (!user)
        user = &settings->users[settings->user_count++];
    user->uid = uid;
    int position = set_key(user_keys, user, name, value, error);
    if (position >= 0 && position < RESOURCE_COUNT)
        user->has_quota[position] = true;
    return position >= 0;
}

struct reading {
    FILE *file;
    struct settings *settings;
    int line, error_line;
    struct error error;
    /* The parser cuts long section names short, and does not say when a section starts. */
    char section[200];
    bool section_is_new;
    int preload_lines[MAX_CONFIG_SECTIONS];
};

static bool set_array_key(struct reading *reading, const char *array, const char *name,
                          const char *value) {
    struct settings *settings = reading->settings;
    struct error *error = &reading->error;
    if (reading->section_is_new) {
        if (settings->preload_count == MAX_CONFIG_SECTIONS)
            return fail(error, GPUOPS_LIMIT, "more than %d arrays", MAX_CONFIG_SECTIONS);
        reading->preload_lines[settings->preload_count] = reading->line;
        struct preload *preload = &settings->preloads[settings->preload_count++];
        *preload = (struct preload){.owner = geteuid(), .share = "none"};
        if (strlen(array) >= sizeof preload->name)
            return fail(error, GPUOPS_INVALID, "the name '%s' is too long", array);
        memcpy(preload->name, array, strlen(array));
    }
    struct preload *preload = &settings->preloads[settings->preload_count - 1];
    return set_key(array_keys, preload, name, value, error) >= 0;
}

static int on_key(void *context, const char *cut_section, const char *name, const char *value) {
    struct reading *reading = context;
    struct error *error = &reading->error;
    const char *section = reading->section;
    bool ok;
    if (!*cut_section)
        ok = config_set(reading->settings, name, value, error);
    else if (!strncmp(section, "user ", 5))
        ok = set_user_key(reading->settings, section + 5, name, value, error);
    else if (!strncmp(section, "array ", 6))
        ok = set_array_key(reading, section + 6, name, value);
    else
        ok = fail(error, GPUOPS_INVALID, "[%s] is neither [user NAME] nor [array NAME]", section);
    reading->section_is_new = false;
    if (!ok)
        reading->error_line = reading->line;
    return ok;
}

/* Drops indentation, which the parser would take for the last value's continuation. */
static char *read_line(char *line, int size, void *context) {
    struct reading *reading = context;
    if (reading->error_line || !fgets(line, size, reading->file))
        return NULL;
    reading->line++;
    if (!strchr(line, '\n') && !feof(reading->file)) {
        error_format(&reading->error, GPUOPS_LIMIT, "a line may have %d characters", size - 2);
        reading->error_line = reading->line;
        return NULL;
    }
    size_t indent = reading->line == 1 && !strncmp(line, "\xef\xbb\xbf", 3) ? 3 : 0;
    indent += strspn(line + indent, " \t");
    memmove(line, line + indent, strlen(line + indent) + 1);
    char *comment = strstr(line, " #");
    if (comment)
        *comment = '\0';
    if (sscanf(line, "[%199[^]]", reading->section) == 1)
        reading->section_is_new = true;
    return line;
}

bool config_load(const char *path, struct settings *settings, struct error *error) {
    memset(settings, 0, sizeof *settings);
    for (const struct key *key = top_keys; key->name; key++)
        parse_value(key, key->initial, (char *)settings + key->offset);
    const char *cache = getenv("CACHE_DIRECTORY"), *xdg = getenv("XDG_CACHE_HOME");
    const char *base = cache ? cache : xdg ? xdg : getenv("HOME");
    if (base)
        snprintf(settings->cache_folder, sizeof settings->cache_folder, "%s%s", base,
                 cache ? ""
                 : xdg ? "/gpuops"
                       : "/.cache/gpuops");
    if (!path)
        return true;

    struct reading reading = {.file = fopen(path, "re"), .settings = settings};
    if (!reading.file)
        return fail(error, GPUOPS_NOT_FOUND, "cannot read %s: %s", path, strerror(errno));
    int line = ini_parse_stream(read_line, &reading, on_key, &reading);
    int read_error = ferror(reading.file) ? errno : line < 0 ? ENOMEM : 0;
    fclose(reading.file);
    if (read_error)
        return fail(error, GPUOPS_INVALID, "cannot read %s: %s", path, strerror(read_error));
    if (line && line != reading.error_line)
        return fail(error, GPUOPS_INVALID, "%s, line %d: expected `key = value` or `[section]`",
                    path, line);
    if (reading.error_line)
        return fail(error, GPUOPS_INVALID, "%s, line %d: %.300s", path, reading.error_line,
                    reading.error.message);
    for (size_t i = 0; i < settings->preload_count; i++)
        if (!settings->preloads[i].file[0])
            return fail(error, GPUOPS_INVALID, "%s, line %d: [array %s] needs a `file`", path,
                        reading.preload_lines[i], settings->preloads[i].name);
    return true;
}

void config_reload(struct settings *settings, const struct settings *fresh) {
    const size_t first = offsetof(struct settings, log_level);
    memcpy((char *)settings + first, (const char *)fresh + first, sizeof *settings - first);
}
