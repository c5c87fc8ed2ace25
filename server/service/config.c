/* The config file, as a table of keys. */
#include "server/service/config.h"

#include "proto/util.h"
#include "server/base/users.h"
#include "server/catalog/catalog.h"

#include <ctype.h>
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
    PATH,
    WORD,   /* one of the choices, kept as text */
    CHOICE, /* one of the choices, kept as its position */
    FLAG,
    COUNT,
    POSITIVE, /* a count of at least 1 */
    AMOUNT,   /* a count, or "unlimited" */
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
#define QUOTA_KEYS(type)                                                                   \
    {"device_memory", SIZE, FIELD(type, quota[RESOURCE_DEVICE]), "unlimited", NULL},       \
        {"pinned_memory", SIZE, FIELD(type, quota[RESOURCE_PINNED]), "16G", NULL},         \
        {"names", AMOUNT, FIELD(type, quota[RESOURCE_NAMES]), "256", NULL},                \
        {"connections", AMOUNT, FIELD(type, quota[RESOURCE_CONNECTIONS]), "4096", NULL}, { \
        "disk_space", SIZE, FIELD(type, quota[RESOURCE_DISK]), "unlimited", NULL           \
    }

static const struct key top_keys[] = {
    {"socket", PATH, SETTING(socket), "", NULL},
    {"backend", WORD, SETTING(backend), "auto", "auto cuda cpu"},
    {"device", TEXT, SETTING(device), "", NULL},
    {"socket_mode", MODE, SETTING(socket_mode), "0660", NULL},
    {"state_folder", PATH, SETTING(state_folder), "auto", NULL},
    {"cache_folder", PATH, SETTING(cache_folder), "", NULL},
    {"cache_size", SIZE, SETTING(cache_bytes), "256M", NULL},
    {"compile_seconds", POSITIVE, SETTING(compile_seconds), "60", NULL},
    {"compile_memory", SIZE, SETTING(compile_bytes), "4G", NULL},
    {"log_level", CHOICE, SETTING(log_level), "info", "error warning notice info debug"},
    {"tier", CHOICE, SETTING(tier), "auto", "auto interpreter fused"},
    {"spin", FLAG, SETTING(spin), "yes", NULL},
    {"pool_memory", SIZE, SETTING(pool_bytes), "unlimited", NULL},
    {"idle_slab_seconds", COUNT, SETTING(idle_slab_seconds), "10", NULL},
    {"max_connections", AMOUNT, SETTING(max_connections), "16384", NULL},
    {"drain_seconds", COUNT, SETTING(drain_seconds), "10", NULL},
    {"stuck_seconds", POSITIVE, SETTING(stuck_seconds), "60", NULL},
    {"park_seconds", COUNT, SETTING(park_seconds), "0", NULL},
    {"user_kernels", FLAG, SETTING(user_kernels), "yes", NULL},
    {"max_sandboxes", COUNT, SETTING(max_sandboxes), "8", NULL},
    {"sandbox_idle_seconds", COUNT, SETTING(sandbox_idle_seconds), "60", NULL},
    {"kernel_deadline_ms", POSITIVE, SETTING(kernel_deadline_ms), "10000", NULL},
    {"max_kernel_deadline_ms", POSITIVE, SETTING(max_kernel_deadline_ms), "600000", NULL},
    {"trusted_folder", PATH, SETTING(trusted_folder), "", NULL},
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
    {"file", PATH, FIELD(preload, file), NULL, NULL},
    {"owner", USER, FIELD(preload, owner), NULL, NULL},
    {"share", TEXT, FIELD(preload, share), NULL, NULL},
    {0},
};

static const struct key socket_keys[] = {
    {"user", USER, FIELD(tenant, uid), NULL, NULL},
    {"socket_mode", MODE, FIELD(tenant, socket_mode), NULL, NULL},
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
    /* Taken as it stands, it would be a relative path, and so depend on where the daemon starts. */
    if (key->type == PATH && *text && strchr("\"'~$", *text))
        return "a path as it is, with no quotes, '~' or variable";
    switch (key->type) {
    case TEXT:
    case PATH:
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
    case POSITIVE:
        return parse_count(text, 10, INT32_MAX, field) && *(uint64_t *)field
                   ? NULL
                   : "a whole number of at least 1";
    case SIZE:
        return parse_size(text, field) ? NULL : "a size such as 512M or 1.5G, or unlimited";
    case MODE:
        return parse_count(text, 8, 0777, field) ? NULL : "an octal mode such as 0660";
    case USER:
        return user_parse(text, field) ? NULL : "a user's name or number";
    }
    return NULL;
}

/* Null, with the error set, if there is none. */
static const struct key *find_key(const struct key *keys, const char *name, struct error *error) {
    for (const struct key *key = keys; key->name; key++)
        if (!strcmp(key->name, name))
            return key;
    error_format(error, GPUOPS_INVALID, "unknown key '%.64s'%s", name,
                 keys == top_keys ? "" : " in this section; general keys go above all sections");
    return NULL;
}

static bool set_key(const struct key *key, void *section, const char *value, struct error *error) {
    const char *wanted = parse_value(key, value, (char *)section + key->offset);
    return !wanted || fail(error, GPUOPS_INVALID, "%s takes %s%s, not '%.100s'", key->name,
                           key->choices ? "one of: " : "", wanted, value);
}

bool config_set(struct settings *settings, const char *name, const char *value,
                struct error *error) {
    const struct key *key = find_key(top_keys, name, error);
    return key && set_key(key, settings, value, error);
}

struct reading {
    struct settings *settings;
    const struct key *keys; /* of the current section */
    void *section;          /* where their values go */
    uint32_t given;         /* a bit for each of those that the section has had */
    int line;
    int preload_lines[MAX_CONFIG_SECTIONS], tenant_lines[MAX_CONFIG_SECTIONS];
};

static bool start_user(struct reading *reading, const char *who, struct error *error) {
    struct settings *settings = reading->settings;
    uid_t uid;
    if (!user_parse(who, &uid))
        return fail(error, GPUOPS_INVALID, "there is no user '%s'", who);
    struct user_settings *user = (struct user_settings *)settings_user(settings, uid);
    if (!user && settings->user_count == MAX_CONFIG_SECTIONS)
        return fail(error, GPUOPS_LIMIT, "more than %d users", MAX_CONFIG_SECTIONS);
    if (!user)
        user = &settings->users[settings->user_count++];
    user->uid = uid;
    reading->keys = user_keys;
    reading->section = user;
    return true;
}

static bool start_array(struct reading *reading, const char *name, struct error *error) {
    struct settings *settings = reading->settings;
    if (settings->preload_count == MAX_CONFIG_SECTIONS)
        return fail(error, GPUOPS_LIMIT, "more than %d arrays", MAX_CONFIG_SECTIONS);
    reading->preload_lines[settings->preload_count] = reading->line;
    struct preload *preload = &settings->preloads[settings->preload_count++];
    *preload = (struct preload){.owner = geteuid(), .share = "none"};
    if (!name_is_valid(name) || strchr(name, ':'))
        return fail(error, GPUOPS_INVALID, "a name is 1 to %d of A-Za-z0-9_.-, unlike '%.100s'",
                    MAX_NAME_LENGTH, name);
    memcpy(preload->name, name, strlen(name));
    reading->keys = array_keys;
    reading->section = preload;
    return true;
}

static bool start_socket(struct reading *reading, const char *path, struct error *error) {
    struct settings *settings = reading->settings;
    if (settings->tenant_count == MAX_CONFIG_SECTIONS)
        return fail(error, GPUOPS_LIMIT, "more than %d sockets", MAX_CONFIG_SECTIONS);
    struct tenant *tenant = &settings->tenants[settings->tenant_count];
    size_t length = strlen(path);
    if (path[0] != '/' || path[length - 1] == '/' || isspace((unsigned char)path[length - 1]))
        return fail(error, GPUOPS_INVALID, "'%.200s' is not the absolute path of a file", path);
    if (length >= sizeof tenant->socket)
        return fail(error, GPUOPS_LIMIT, "a socket's path may have %zu bytes, not %zu",
                    sizeof tenant->socket - 1, length);
    const struct tenant *twin = settings_tenant(settings, path);
    if (twin)
        return fail(error, GPUOPS_INVALID, "[socket %s] is on line %d already", path,
                    reading->tenant_lines[twin - settings->tenants]);
    reading->tenant_lines[settings->tenant_count++] = reading->line;
    /* Not the main socket's mode: all who may connect as themselves could then be this user. */
    *tenant = (struct tenant){.uid = (uid_t)-1, .socket_mode = 0600};
    memcpy(tenant->socket, path, length);
    reading->keys = socket_keys;
    reading->section = tenant;
    return true;
}

/* What inih makes of one line. Both `section` and `name` are empty for a comment. */
struct line {
    char section[INI_MAX_LINE], name[INI_MAX_LINE], value[INI_MAX_LINE];
};

/* inih reports only keys, so this one follows each line and shows the section that it began. */
#define END_KEY "\x01"

static int on_key(void *context, const char *section, const char *name, const char *value) {
    struct line *line = context;
    snprintf(line->section, sizeof line->section, "%s", section);
    if (!strcmp(name, END_KEY))
        return true;
    snprintf(line->name, sizeof line->name, "%s", name);
    snprintf(line->value, sizeof line->value, "%s", value);
    return *name != '\0';
}

static bool parse_line(const char *text, bool with_comments, struct line *line) {
    char both[INI_MAX_LINE + 8];
    snprintf(both, sizeof both, "%s\n" END_KEY "=", text);
    ini_allow_inline_comments = with_comments;
    ini_inline_comment_prefixes = ";#";
    *line = (struct line){0};
    if (ini_parse_string(both, on_key, line))
        return false;
    /* inih keeps only the start of a long heading. */
    const char *heading = *line->section ? strchr(text, '[') + 1 : "";
    snprintf(line->section, sizeof line->section, "%.*s", (int)strcspn(heading, "]"), heading);
    return true;
}

/* After a space, '#' or ';' may start a comment or be part of the path. */
static bool settle_path(const char *text, struct line *line, struct error *error) {
    struct line whole;
    if (!parse_line(text, false, &whole) || !strcmp(whole.value, line->value) || !*line->value)
        return true;
    if (!access(whole.value, F_OK)) {
        *line = whole;
        return true;
    }
    const char *mark = strpbrk(whole.value + strlen(line->value), "#;");
    bool looks_like_path =
        isdigit((unsigned char)mark[1]) || strcspn(mark, "/.") < strcspn(mark, " \t");
    return !looks_like_path ||
           fail(error, GPUOPS_INVALID,
                "'%.100s' may be a comment or part of the path, and the whole path does not exist: "
                "make it, or put a space after the '%c'",
                mark, *mark);
}

/* inih passes over whatever follows the heading on its line. */
static bool start_section(struct reading *reading, const char *heading, const char *rest,
                          struct error *error) {
    rest += strspn(rest, " \t");
    if (*rest && !strchr("#;", *rest))
        return fail(error, GPUOPS_INVALID, "'%.100s' follows a heading: give it a line of its own",
                    rest);
    reading->given = 0;
    if (!strncmp(heading, "user ", 5))
        return start_user(reading, heading + 5, error);
    if (!strncmp(heading, "array ", 6))
        return start_array(reading, heading + 6, error);
    if (!strncmp(heading, "socket ", 7))
        return start_socket(reading, heading + 7, error);
    return fail(error, GPUOPS_INVALID,
                "[%s] is neither [user NAME] nor [array NAME] nor [socket PATH]", heading);
}

/* The second may be meant for a heading that is missing, and would give one tenant's socket to
 * another. Elsewhere the last of a key counts. */
static bool note_given(struct reading *reading, const struct key *key, struct error *error) {
    uint32_t bit = reading->keys == socket_keys ? 1U << (key - reading->keys) : 0;
    if (reading->given & bit)
        return fail(error, GPUOPS_INVALID, "this section has `%s` already", key->name);
    reading->given |= bit;
    return true;
}

static bool take_line(struct reading *reading, const char *text, struct error *error) {
    struct line line;
    if (!parse_line(text, true, &line))
        return fail(error, GPUOPS_INVALID, "expected `key = value` or `[section]`");
    if (!*line.name)
        return text[strcspn(text, "[#;")] != '[' ||
               start_section(reading, line.section, strchr(text, ']') + 1, error);
    const struct key *key = find_key(reading->keys, line.name, error);
    if (!key || !note_given(reading, key, error) ||
        (key->type == PATH && !settle_path(text, &line, error)))
        return false;
    if (reading->keys == user_keys && key - user_keys < QUOTA_COUNT)
        ((struct user_settings *)reading->section)->has_quota[key - user_keys] = true;
    return set_key(key, reading->section, line.value, error);
}

/* A line ends in LF, CR LF or CR. */
static bool take_lines(struct reading *reading, FILE *file, struct error *error) {
    char text[INI_MAX_LINE - 1];
    size_t length = 0;
    for (int previous = 0, next = 0; next != EOF; previous = next) {
        next = getc(file);
        if (next == '\n' && previous == '\r')
            continue;
        if (next == '\n' || next == '\r' || next == EOF) {
            text[length] = '\0';
            if (!take_line(reading, text, error))
                return false;
            length = 0;
            reading->line++;
        } else if (!next) {
            return fail(error, GPUOPS_INVALID, "a NUL byte: save the file as UTF-8");
        } else if (length == sizeof text - 1) {
            return fail(error, GPUOPS_LIMIT, "a line may have %zu characters", length);
        } else {
            text[length++] = (char)next;
        }
    }
    return true;
}

static bool check_arrays(struct reading *reading, struct error *error) {
    const struct preload *preloads = reading->settings->preloads;
    for (size_t i = 0; i < reading->settings->preload_count; i++) {
        reading->line = reading->preload_lines[i];
        if (!preloads[i].file[0])
            return fail(error, GPUOPS_INVALID, "[array %s] needs a `file`", preloads[i].name);
        if (preloads[i].share[0] &&
            !audience_parse(preloads[i].share, &(struct audience){0}, error))
            return false;
        for (size_t j = 0; j < i; j++)
            if (preloads[j].owner == preloads[i].owner &&
                !strcmp(preloads[j].name, preloads[i].name))
                return fail(error, GPUOPS_INVALID, "[array %s] is on line %d already",
                            preloads[i].name, reading->preload_lines[j]);
    }
    return true;
}

static bool find_tenants_groups(struct reading *reading, struct error *error) {
    struct settings *settings = reading->settings;
    for (size_t i = 0, used = 0; i < settings->tenant_count; i++) {
        struct tenant *tenant = &settings->tenants[i];
        reading->line = reading->tenant_lines[i];
        if (tenant->uid == (uid_t)-1)
            return fail(error, GPUOPS_INVALID, "[socket %s] needs a `user`", tenant->socket);
        tenant->first_group = used;
        tenant->group_count = MAX_TENANT_GROUPS - used;
        if (!user_groups(tenant->uid, settings->tenant_groups + used, &tenant->group_count))
            return fail(error, GPUOPS_LIMIT, "the sockets' users have more than %d groups in all",
                        MAX_TENANT_GROUPS);
        used += tenant->group_count;
    }
    return true;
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

    FILE *file = fopen(path, "re");
    if (!file)
        return fail(error, GPUOPS_NOT_FOUND, "cannot read %s: %s", path, strerror(errno));
    struct reading reading = {
        .settings = settings, .keys = top_keys, .section = settings, .line = 1};
    struct error mistake;
    bool is_right = take_lines(&reading, file, &mistake) && check_arrays(&reading, &mistake) &&
                    find_tenants_groups(&reading, &mistake);
    int read_error = ferror(file) ? errno : 0;
    fclose(file);
    if (read_error)
        return fail(error, GPUOPS_INVALID, "cannot read %s: %s", path, strerror(read_error));
    return is_right ||
           fail(error, GPUOPS_INVALID, "%s, line %d: %.300s", path, reading.line, mistake.message);
}

void config_reload(struct settings *settings, const struct settings *fresh) {
    const size_t first = offsetof(struct settings, log_level);
    memcpy((char *)settings + first, (const char *)fresh + first, sizeof *settings - first);
}
