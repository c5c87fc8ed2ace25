/* A kernel's signature: sizes from the cubin, refined by the PTX, and then by the mangled name. */
#include "server/compiler/program/signature.h"

#include "proto/dtype.h"
#include "proto/limits.h"
#include "proto/util.h"
#include "server/compiler/module.h"
#include "server/compiler/program/cubin.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#define VARIABLE_PROBE "gpuops_probe_variable"
#define KERNEL_PROBE "gpuops_probe_kernel"

/* From the C++ runtime, whose header is not for C. */
char *__cxa_demangle(const char *mangled, char *buffer, size_t *length, int *status);

/* As the demangler spells them, and then the stems of CUDA's vector types. */
static const struct {
    const char *spelling;
    gpuops_dtype dtype;
} c_types[] = {
    {"bool", GPUOPS_BOOL},      {"char", GPUOPS_I8},
    {"signed char", GPUOPS_I8}, {"unsigned char", GPUOPS_U8},
    {"short", GPUOPS_I16},      {"unsigned short", GPUOPS_U16},
    {"int", GPUOPS_I32},        {"unsigned int", GPUOPS_U32},
    {"long", GPUOPS_I64},       {"unsigned long", GPUOPS_U64},
    {"long long", GPUOPS_I64},  {"unsigned long long", GPUOPS_U64},
    {"__half", GPUOPS_F16},     {"__nv_bfloat16", GPUOPS_BF16},
    {"float", GPUOPS_F32},      {"double", GPUOPS_F64},
    {"uchar", GPUOPS_U8},       {"ushort", GPUOPS_U16},
    {"uint", GPUOPS_U32},       {"ulong", GPUOPS_U64},
    {"longlong", GPUOPS_I64},   {"ulonglong", GPUOPS_U64},
};

char *take_probe(char *ptx) {
    char *found = strstr(ptx, PROBE_VARIABLE " = ");
    if (!found)
        return NULL;
    const char *value = found + strlen(PROBE_VARIABLE " = ");
    char *symbol = strndup(value, strcspn(value, ";\n")), *line = found;
    while (line > ptx && line[-1] != '\n')
        line--;
    memset(line, ' ', strcspn(line, "\n"));
    return symbol;
}

static char *demangle(const char *symbol) {
    int status;
    char *text = strncmp(symbol, "_Z", 2) ? NULL : __cxa_demangle(symbol, NULL, NULL, &status);
    return text ? text : (char *)symbol;
}

/* The parenthesis that opens the last group in `text`, or else its end. */
static const char *last_group(const char *text) {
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

/* Numba's names have tags, as in "add[abi:v1](...)". */
static char *without_abi_tags(char *demangled) {
    for (char *tag, *end; (tag = strstr(demangled, "[abi:")) && (end = strchr(tag, ']'));)
        memmove(tag, end + 1, strlen(end + 1) + 1);
    return demangled;
}

/* 0 for no match. A whole name counts for more than one that leaves out a namespace. */
static int match_quality(const char *symbol, const char *name) {
    if (!strcmp(symbol, name))
        return 3;
    char *demangled = demangle(symbol);
    const char *text = demangled == symbol ? symbol : without_abi_tags(demangled);
    const char *group = last_group(text);
    bool is_template = group > text && group[-1] == '>';
    const char *end = strchr(name, '(') ? text + strlen(text) : group;
    if (is_template && !strchr(name, '<'))
        end = strchrnul(text, '<');
    if (!ends_with_name(text, end, name))
        return 0;
    return (size_t)(end - text) == strlen(name) ? 2 : 1;
}

static bool is_users_kernel(struct cubin_symbol symbol) {
    return symbol.is_kernel && !strstr(symbol.name, PROBE_KERNEL);
}

static bool find_kernel(const struct cubin *cubin, const char *name, size_t *index,
                        struct error *error) {
    int best = 0, matches = 0;
    for (size_t i = 0; i < cubin->symbol_count; i++) {
        struct cubin_symbol symbol = cubin_symbol(cubin, i);
        int quality = is_users_kernel(symbol) ? match_quality(symbol.name, name) : -1;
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
    for (size_t i = 0; i < cubin->symbol_count; i++) {
        struct cubin_symbol symbol = cubin_symbol(cubin, i);
        if (is_users_kernel(symbol) && match_quality(symbol.name, name) == best)
            snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s", *list ? "; " : "",
                     demangle(symbol.name));
    }
    if (best)
        return fail(error, GPUOPS_INVALID, "'%.100s' is ambiguous; name one of: %s", name, list);
    return fail(error, GPUOPS_NOT_FOUND, "there is no kernel '%.100s'; the file has: %s", name,
                *list ? list : "none (name a template with its arguments, like gemm<16>)");
}

/* From a declaration like ".param .u32 name" or ".const .align 4 .b8 name[16]". */
static void apply_declaration(Gpuops__Slot *slot, const char *start, size_t length) {
    char *text = strndup(start, length);
    if (!text)
        return;
    if (strchr(text, '[')) {
        slot->form = GPUOPS__SLOT__FORM__BYTES;
        if (strstr(text, ".f32") || strstr(text, ".f64"))
            slot->dtype = strstr(text, ".f32") ? GPUOPS__DTYPE__F32 : GPUOPS__DTYPE__F64;
    } else if (strstr(text, ".ptr")) {
        slot->form = GPUOPS__SLOT__FORM__POINTER;
    } else if (strstr(text, ".f32") || strstr(text, ".f64")) {
        slot->form = GPUOPS__SLOT__FORM__SCALAR;
        slot->dtype = slot->size == sizeof(float) ? GPUOPS__DTYPE__F32 : GPUOPS__DTYPE__F64;
    } else {
        for (const char *dot = text; (dot = strchr(dot, '.')); dot++)
            if ((dot[1] == 'u' || dot[1] == 's') && isdigit((unsigned char)dot[2]))
                slot->form = GPUOPS__SLOT__FORM__INTEGER;
    }
    free(text);
}

/* Where `symbol` ends, on the first line that has `directive` before it. Sets *line. */
static const char *find_declaration(const char *ptx, const char *directive, const char *symbol,
                                    const char **line) {
    for (const char *at = ptx; *symbol && (at = strstr(at, symbol)); at++) {
        const char *end = at + strlen(symbol), *newline = memrchr(ptx, '\n', (size_t)(at - ptx));
        *line = newline ? newline : ptx;
        if (at > ptx && isspace((unsigned char)at[-1]) && strchr(" \t\r\n([;=", *end) &&
            memmem(*line, (size_t)(at - *line), directive, strlen(directive)))
            return end;
    }
    return NULL;
}

static void apply_ptx(Gpuops__Signature *signature, const char *ptx) {
    const char *line, *at = find_declaration(ptx, ".entry ", signature->symbol, &line);
    for (size_t i = 0; at && i < signature->n_parameters && (at = strstr(at, ".param")); i++) {
        size_t length = strcspn(at, ",)");
        apply_declaration(signature->parameters[i], at, length);
        at += length;
    }
    for (size_t i = 0; i < signature->n_variables; i++) {
        Gpuops__Slot *variable = signature->variables[i];
        if ((at = find_declaration(ptx, ".const ", variable->symbol, &line)) ||
            (at = find_declaration(ptx, ".global ", variable->symbol, &line))) {
            apply_declaration(variable, line, (size_t)(at - line) + 1);
            /* Headers declare many that no code uses. */
            variable->writable = variable->writable && strstr(at, variable->symbol);
        }
    }
    /* That is how a kernel finds the memory that a grid synchronises through. */
    signature->cooperative = strstr(ptx, "%envreg") != NULL;
}

static gpuops_dtype dtype_spelt(const char *start, size_t length) {
    for (size_t i = 0; i < COUNT_OF(c_types); i++)
        if (strlen(c_types[i].spelling) == length && !memcmp(c_types[i].spelling, start, length))
            return c_types[i].dtype;
    return 0;
}

/* Of "float const*", "float (*) [4]" or "float4*". */
static gpuops_dtype element_dtype(const char *type) {
    size_t length = strcspn(type, "*(");
    static const char *const qualifiers[] = {" ", " volatile", " const"};
    for (size_t i = 0; i < COUNT_OF(qualifiers); i++) {
        size_t size = strlen(qualifiers[i]);
        if (length > size && !memcmp(type + length - size, qualifiers[i], size))
            length -= size;
    }
    gpuops_dtype dtype = dtype_spelt(type, length);
    if (!dtype && length && strchr("1234", type[length - 1]))
        dtype = dtype_spelt(type, length - 1);
    return dtype;
}

static void apply_type(Gpuops__Slot *slot, char *type) {
    slot->spelling = type;
    const char *star = strrchr(type, '*');
    gpuops_dtype dtype = dtype_spelt(type, strlen(type));
    if (dtype && dtype_size(dtype) == slot->size) {
        slot->form = GPUOPS__SLOT__FORM__SCALAR;
        slot->dtype = (Gpuops__Dtype)dtype;
    } else if (star && !strchr(star, '>') && slot->size == sizeof(uint64_t)) {
        slot->form = GPUOPS__SLOT__FORM__POINTER;
        if (star == strchr(type, '*'))
            slot->dtype = (Gpuops__Dtype)element_dtype(type);
    }
}

static void apply_types(Gpuops__Signature *signature, const char *demangled) {
    const char *at = last_group(demangled);
    char *types[MAX_ARGUMENTS + 1];
    size_t count = 0;
    while (count < COUNT_OF(types) && (*at == '(' || *at == ',')) {
        const char *start = at + 1 + (at[1] == ' ');
        int depth = 0;
        for (at = start; *at && (depth || !strchr(",)", *at)); at++)
            depth += (*at == '(' || *at == '<') - (*at == ')' || *at == '>');
        types[count++] = strndup(start, (size_t)(at - start));
    }
    /* Numba passes an array as several parameters, so its names do not line up with them. */
    for (size_t i = 0; i < count; i++)
        if (types[i] && count == signature->n_parameters)
            apply_type(signature->parameters[i], types[i]);
        else
            free(types[i]);
}

static void add_slot(Gpuops__Slot *slots, Gpuops__Slot **list, size_t *count, uint64_t size) {
    Gpuops__Slot *slot = list[*count] = &slots[*count];
    ++*count;
    gpuops__slot__init(slot);
    slot->size = size;
}

/* Such as the text of an assert, the tables of sin(), and virtual tables. */
static bool is_compilers_own(const char *symbol) {
    return !strncmp(symbol, "__", 2) || !strncmp(symbol, "_ZT", 3);
}

static bool list_kernels(const struct cubin *cubin, Gpuops__Signature *signature) {
    if (!(signature->kernels = calloc(cubin->symbol_count, sizeof(Gpuops__Slot *))))
        return false;
    for (size_t i = 0; i < cubin->symbol_count; i++) {
        struct cubin_symbol symbol = cubin_symbol(cubin, i);
        if (!is_users_kernel(symbol))
            continue;
        Gpuops__Slot *slot = signature->kernels[signature->n_kernels++] = malloc(sizeof *slot);
        if (!slot)
            return false;
        gpuops__slot__init(slot);
        slot->symbol = (char *)symbol.name;
        slot->spelling = demangle(symbol.name);
    }
    return true;
}

bool describe_kernel(const char *name, const char *probed, const char *ptx,
                     Gpuops__Outcome *outcome, struct error *error) {
    static Gpuops__Slot *parameters[MAX_ARGUMENTS], *variables[MAX_VARIABLES];
    static Gpuops__Slot parameter_slots[MAX_ARGUMENTS], variable_slots[MAX_VARIABLES];
    static Gpuops__Signature signature;
    gpuops__signature__init(&signature);
    struct cubin cubin;
    size_t kernel = 0;
    if (!cubin_open(&cubin, outcome->image.data, outcome->image.len, error) ||
        !find_kernel(&cubin, probed ? probed : name, &kernel, error))
        return false;
    signature.symbol = (char *)cubin_symbol(&cubin, kernel).name;
    signature.stack_bytes = cubin_stack_bytes(&cubin, kernel);
    signature.parameters = parameters;
    signature.variables = variables;

    uint32_t sizes[MAX_ARGUMENTS] = {0};
    size_t count = cubin_parameters(&cubin, kernel, sizes, MAX_ARGUMENTS);
    if (count > MAX_ARGUMENTS)
        return fail(error, GPUOPS_LIMIT, "the kernel has %zu parameters, over the limit of %d",
                    count, MAX_ARGUMENTS);
    for (size_t i = 0; i < count; i++)
        add_slot(parameter_slots, parameters, &signature.n_parameters, sizes[i]);

    const char *typed = signature.symbol;
    for (size_t i = 0; i < cubin.symbol_count; i++) {
        struct cubin_symbol symbol = cubin_symbol(&cubin, i);
        if (probed && symbol.is_kernel && !is_users_kernel(symbol))
            typed = symbol.name;
        if (!symbol.is_variable)
            continue;
        signature.data_bytes += MIN(symbol.size, MAX_ARRAY_BYTES);
        /* The compiler's own names, such as a string's, start otherwise. */
        if (signature.n_variables == MAX_VARIABLES || strchr("$.", *symbol.name))
            continue;
        add_slot(variable_slots, variables, &signature.n_variables, symbol.size);
        Gpuops__Slot *variable = variables[signature.n_variables - 1];
        variable->symbol = (char *)symbol.name;
        variable->spelling = demangle(symbol.name);
        variable->writable = symbol.is_global && !is_compilers_own(symbol.name);
        variable->has_addresses = cubin_is_relocated(&cubin, i);
    }
    if (!list_kernels(&cubin, &signature))
        return fail_no_memory(error);
    if (ptx)
        apply_ptx(&signature, ptx);
    char *demangled = demangle(typed);
    /* "void probe<void (*)(int*, int)>()": the kernel's parameters are in the group before. */
    if (typed != signature.symbol)
        demangled[last_group(demangled) - demangled] = '\0';
    apply_types(&signature, demangled);
    outcome->signature = &signature;
    return true;
}

/* How the end of the source can name a variable. Null if it cannot, as for a function's own. */
static const char *name_in_source(const Gpuops__Slot *variable) {
    const char *name = variable->spelling, *scope;
    /* The compiler puts static variables in a namespace of its own. */
    while ((!strncmp(name, "_INTERNAL_", strlen("_INTERNAL_")) || *name == '(') &&
           (scope = strstr(name, "::")))
        name = scope + 2;
    return is_compilers_own(variable->symbol) || strpbrk(name, "($.") ? NULL : name;
}

static bool is_mangled(const char *symbol) {
    return !strncmp(symbol, "_Z", 2);
}

char *type_probe(const Gpuops__Signature *signature, bool with_kernels) {
    char *text = NULL;
    size_t size, count = 0;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return NULL;
    fputs("template <class> struct gpuops_constness { enum { value = 0 }; };\n"
          "template <class T> struct gpuops_constness<const T *> { enum { value = 1 }; };\n"
          "template <int, int, class> __global__ void " VARIABLE_PROBE "() {}\n"
          "template <int, class> __global__ void " KERNEL_PROBE "() {}\n",
          stream);
    for (size_t i = 0; with_kernels && i < signature->n_kernels; i++) {
        const char *symbol = signature->kernels[i]->symbol;
        if (is_mangled(symbol))
            continue;
        fprintf(stream, "template __global__ void " KERNEL_PROBE "<%zu, decltype(&%s)>();\n", i,
                symbol);
        count++;
    }
    for (size_t i = 0; i < signature->n_variables; i++) {
        const Gpuops__Slot *variable = signature->variables[i];
        const char *name = name_in_source(variable);
        /* The toolkit's headers have many empty objects, of one byte. */
        bool is_array = variable->form == GPUOPS__SLOT__FORM__BYTES && variable->size > 1;
        if (!name || !(is_array || variable->writable))
            continue;
        fprintf(stream,
                "template __global__ void " VARIABLE_PROBE
                "<%zu, gpuops_constness<decltype(&%s)>::value, decltype(&%s)>();\n",
                i, name, name);
        count++;
    }
    if (!fclose(stream) && count)
        return text;
    free(text);
    return NULL;
}

void apply_variable_probe(Gpuops__Signature *signature, const char *ptx) {
    for (const char *at = ptx; (at = strstr(at, ".entry "));) {
        at += strlen(".entry ");
        char symbol[1024], *type;
        snprintf(symbol, sizeof symbol, "%.*s", (int)strcspn(at, "( \t\r\n"), at);
        /* "void gpuops_probe_variable<3, 1, float const (*) [2]>()" */
        const char *probe = strstr(demangle(symbol), VARIABLE_PROBE "<");
        if (!probe)
            continue;
        size_t index = strtoul(probe + strlen(VARIABLE_PROBE "<"), &type, 10);
        bool is_const = !strncmp(type, ", 1, ", strlen(", 1, "));
        if (index >= signature->n_variables ||
            (!is_const && strncmp(type, ", 0, ", strlen(", 0, ")) != 0))
            continue;
        type += strlen(", 0, ");
        Gpuops__Slot *variable = signature->variables[index];
        if (is_const)
            variable->writable = false;
        if (strchr(type, '*') != strrchr(type, '*'))
            variable->has_addresses = true;
        else if (variable->form == GPUOPS__SLOT__FORM__BYTES && !strchr(type, '<'))
            variable->dtype = (Gpuops__Dtype)element_dtype(type);
    }
}

bool apply_kernel_probe(Gpuops__Signature *signature, const char *ptx) {
    if (is_mangled(signature->symbol))
        return true;
    size_t index = 0;
    while (strcmp(signature->kernels[index]->symbol, signature->symbol) != 0)
        index++;
    char start[64];
    snprintf(start, sizeof start, "_Z%zu" KERNEL_PROBE "ILi%zuE", strlen(KERNEL_PROBE), index);
    const char *at = strstr(ptx, start);
    char *symbol = at ? strndup(at, strcspn(at, "( \t\r\n")) : NULL;
    if (!symbol)
        return false;
    /* "void gpuops_probe_kernel<3, void (*)(int*, int)>()" */
    char *demangled = demangle(symbol);
    demangled[last_group(demangled) - demangled] = '\0';
    apply_types(signature, demangled);
    if (demangled != symbol)
        free(demangled);
    free(symbol);
    return true;
}
