/* A kernel's signature: sizes from the cubin, refined by the PTX, and then by the mangled name. */
#include "server/compiler/program/signature.h"

#include "proto/dtype.h"
#include "proto/limits.h"
#include "proto/util.h"
#include "server/compiler/kernel_names.h"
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

static bool is_users_kernel(struct cubin_symbol symbol) {
    return symbol.is_kernel && !strstr(symbol.name, PROBE_KERNEL);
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

static void apply_ptx_parameters(Gpuops__Signature *signature, const char *ptx) {
    const char *line, *at = find_declaration(ptx, ".entry ", signature->symbol, &line);
    for (size_t i = 0; at && i < signature->n_parameters && (at = strstr(at, ".param")); i++) {
        size_t length = strcspn(at, ",)");
        apply_declaration(signature->parameters[i], at, length);
        at += length;
    }
}

static void apply_ptx_variables(Gpuops__Signature *signature, const char *ptx) {
    const char *line, *at;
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

/* Null if memory ran out. */
static Gpuops__Slot *add_slot(Gpuops__Slot **list, size_t *count, uint64_t size) {
    Gpuops__Slot *slot = malloc(sizeof *slot);
    if (!slot)
        return NULL;
    gpuops__slot__init(slot);
    slot->size = size;
    return list[(*count)++] = slot;
}

/* Such as the text of an assert, the tables of sin(), and virtual tables. */
static bool is_compilers_own(const char *symbol) {
    return !strncmp(symbol, "__", 2) || !strncmp(symbol, "_ZT", 3);
}

/* The compiler puts what is static in a namespace of its own. */
static char *without_private_scopes(char *name) {
    for (char *scope; (!strncmp(name, "_INTERNAL_", strlen("_INTERNAL_")) || *name == '(') &&
                      (scope = strstr(name, "::"));)
        name = scope + 2;
    return name;
}

static char *listed_name(const Gpuops__Slot *variable) {
    static const char *const toolkits[] = {"cuda::", "cub::", "thrust::", "cooperative_groups::"};
    char *name = without_private_scopes(variable->spelling);
    for (size_t i = 0; i < COUNT_OF(toolkits); i++)
        if (!strncmp(name, toolkits[i], strlen(toolkits[i])))
            return "";
    return is_compilers_own(variable->symbol) || strchr(name, '$') ? "" : name;
}

static bool add_variable(const struct cubin *cubin, size_t index, Gpuops__Signature *signature) {
    struct cubin_symbol symbol = cubin_symbol(cubin, index);
    signature->data_bytes += MIN(symbol.size, MAX_ARRAY_BYTES);
    /* The compiler's own names, such as a string's, start otherwise. */
    if (signature->n_variables == MAX_VARIABLES || strchr("$.", *symbol.name))
        return true;
    Gpuops__Slot *variable = add_slot(signature->variables, &signature->n_variables, symbol.size);
    if (!variable)
        return false;
    variable->symbol = (char *)symbol.name;
    variable->spelling = demangle(symbol.name);
    variable->name = listed_name(variable);
    variable->writable = symbol.is_global && !is_compilers_own(symbol.name);
    variable->has_addresses = cubin_is_relocated(cubin, index);
    return true;
}

static bool add_kernel(const char *symbol, Gpuops__Signature *signature) {
    Gpuops__Slot *kernel = add_slot(signature->kernels, &signature->n_kernels, 0);
    if (!kernel)
        return false;
    kernel->symbol = (char *)symbol;
    kernel->spelling = demangle(symbol);
    return true;
}

/* Lists the kernels and the variables. */
static bool describe_image(const struct cubin *cubin, const char *ptx, Gpuops__Signature *signature,
                           struct error *error) {
    static Gpuops__Slot *variables[MAX_VARIABLES];
    *signature = (Gpuops__Signature)GPUOPS__SIGNATURE__INIT;
    signature->variables = variables;
    if (!(signature->kernels = calloc(cubin->symbol_count, sizeof(Gpuops__Slot *))))
        return fail_no_memory(error);
    for (size_t i = 0; i < cubin->symbol_count; i++) {
        struct cubin_symbol symbol = cubin_symbol(cubin, i);
        if ((is_users_kernel(symbol) && !add_kernel(symbol.name, signature)) ||
            (symbol.is_variable && !add_variable(cubin, i, signature)))
            return fail_no_memory(error);
    }
    if (ptx)
        apply_ptx_variables(signature, ptx);
    return true;
}

/* Stops one past MAX_ARGUMENTS parameters. False if memory ran out. */
static bool describe_entry(const struct cubin *cubin, size_t kernel, const char *ptx,
                           Gpuops__Signature *entry) {
    uint32_t sizes[MAX_ARGUMENTS + 1] = {0};
    size_t count = cubin_parameters(cubin, kernel, sizes, COUNT_OF(sizes));
    count = MIN(count, COUNT_OF(sizes));
    entry->symbol = (char *)cubin_symbol(cubin, kernel).name;
    entry->stack_bytes = cubin_stack_bytes(cubin, kernel);
    if (!(entry->parameters = calloc(count + 1, sizeof(Gpuops__Slot *))))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!add_slot(entry->parameters, &entry->n_parameters, sizes[i]))
            return false;
    if (ptx)
        apply_ptx_parameters(entry, ptx);
    return true;
}

bool describe_kernel(const char *name, const char *probed, const char *ptx,
                     Gpuops__Outcome *outcome, struct error *error) {
    static Gpuops__Signature signature;
    struct cubin cubin;
    size_t listed = 0, kernel = 0;
    if (!cubin_open(&cubin, outcome->image.data, outcome->image.len, error) ||
        !describe_image(&cubin, ptx, &signature, error) ||
        !kernel_name_find(&signature, probed ? probed : name, &listed, error))
        return false;
    const char *probe = NULL;
    for (size_t i = 0; i < cubin.symbol_count; i++) {
        struct cubin_symbol symbol = cubin_symbol(&cubin, i);
        if (symbol.is_kernel && symbol.name == signature.kernels[listed]->symbol)
            kernel = i;
        if (probed && symbol.is_kernel && !is_users_kernel(symbol))
            probe = symbol.name;
    }
    if (!describe_entry(&cubin, kernel, ptx, &signature))
        return fail_no_memory(error);
    if (!signature_check_parameter_count(&signature, error))
        return false;
    char *demangled = demangle(probe ? probe : signature.symbol);
    /* "void probe<void (*)(int*, int)>()": the kernel's parameters are in the group before. */
    if (probe)
        demangled[last_group(demangled) - demangled] = '\0';
    apply_types(&signature, demangled);
    outcome->signature = &signature;
    return true;
}

/* "void ns::gemm<16>(float*)" becomes "ns::gemm<16>", or "ns::gemm<16>(float*)". */
static char *kernel_name(const Gpuops__Slot *kernel, bool with_parameters) {
    char *text = strdup(kernel->spelling);
    if (!text)
        return NULL;
    remove_abi_tags(text);
    if (!with_parameters)
        text[last_group(text) - text] = '\0';
    const char *name = without_private_scopes(text + (strncmp(text, "void ", 5) != 0 ? 0 : 5));
    return memmove(text, name, strlen(name) + 1);
}

/* Gives each kernel the first of these that no other has: its plain name, that with its parameters,
 * and its symbol. */
static bool name_kernels(Gpuops__Signature *signature) {
    Gpuops__Slot **kernels = signature->kernels;
    size_t count = signature->n_kernels;
    bool is_unique[MAX_MODULE_KERNELS] = {0};
    for (int round = 0; round < 3; round++) {
        for (size_t i = 0; i < count; i++) {
            if (is_unique[i])
                continue;
            if (round)
                free(kernels[i]->name);
            kernels[i]->name = round < 2 ? kernel_name(kernels[i], round) : kernels[i]->symbol;
            if (!kernels[i]->name)
                return false;
        }
        for (size_t i = 0; i < count; i++) {
            size_t same = 0;
            for (size_t j = 0; !is_unique[i] && j < count; j++)
                same += !strcmp(kernels[i]->name, kernels[j]->name);
            is_unique[i] = same <= 1;
        }
    }
    return true;
}

bool describe_module(const char *ptx, Gpuops__Outcome *outcome, struct error *error) {
    static Gpuops__Signature signature, entries[MAX_MODULE_KERNELS], *list[MAX_MODULE_KERNELS];
    struct cubin cubin;
    if (!cubin_open(&cubin, outcome->image.data, outcome->image.len, error) ||
        !describe_image(&cubin, ptx, &signature, error))
        return false;
    if (signature.n_kernels > MAX_MODULE_KERNELS)
        return fail(error, GPUOPS_LIMIT, "a module may have %d kernels, not %zu",
                    MAX_MODULE_KERNELS, signature.n_kernels);
    signature.entries = list;
    for (size_t i = 0; signature.n_entries < signature.n_kernels; i++) {
        if (!is_users_kernel(cubin_symbol(&cubin, i)))
            continue;
        size_t listed = signature.n_entries++;
        Gpuops__Signature *entry = list[listed] = &entries[listed];
        gpuops__signature__init(entry);
        if (!describe_entry(&cubin, i, ptx, entry))
            return fail_no_memory(error);
        apply_types(entry, signature.kernels[listed]->spelling);
    }
    outcome->signature = &signature;
    return name_kernels(&signature) || fail_no_memory(error);
}

/* How the end of the source can name a variable. Null if it cannot, as for a function's own. */
static const char *name_in_source(const Gpuops__Slot *variable) {
    const char *name = without_private_scopes(variable->spelling);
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
        if (!name || !(is_array || variable->writable || *variable->name))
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

/* From the type of the variable's address: "int*", "float const (*) [2][3]" or "float4 (*) [2]". A
 * vector's components are a last axis. */
static void apply_element_type(Gpuops__Slot *variable, const char *type) {
    gpuops_dtype dtype = element_dtype(type);
    if (!dtype || !(variable->shape = calloc(GPUOPS_MAX_RANK, sizeof *variable->shape)))
        return;
    uint64_t rest = variable->size / dtype_size(dtype);
    for (const char *at = type;
         (at = strchr(at, '[')) && variable->n_shape + 1 < GPUOPS_MAX_RANK;) {
        uint64_t length = strtoull(++at, NULL, 10);
        if (!length)
            break;
        variable->shape[variable->n_shape++] = (int64_t)length;
        rest /= length;
    }
    if (rest != 1)
        variable->shape[variable->n_shape++] = (int64_t)rest;
    variable->element = (Gpuops__Dtype)dtype;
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
        else if (!strchr(type, '<'))
            apply_element_type(variable, type);
        if (variable->form == GPUOPS__SLOT__FORM__BYTES && variable->element)
            variable->dtype = variable->element;
    }
}

static bool apply_entry_probe(Gpuops__Signature *entry, size_t index, const char *ptx) {
    if (is_mangled(entry->symbol))
        return true;
    char start[64];
    snprintf(start, sizeof start, "_Z%zu" KERNEL_PROBE "ILi%zuE", strlen(KERNEL_PROBE), index);
    const char *at = strstr(ptx, start);
    char *symbol = at ? strndup(at, strcspn(at, "( \t\r\n")) : NULL;
    if (!symbol)
        return false;
    /* "void gpuops_probe_kernel<3, void (*)(int*, int)>()" */
    char *demangled = demangle(symbol);
    demangled[last_group(demangled) - demangled] = '\0';
    apply_types(entry, demangled);
    if (demangled != symbol)
        free(demangled);
    free(symbol);
    return true;
}

bool apply_kernel_probe(Gpuops__Signature *signature, const char *ptx) {
    for (size_t i = 0; i < signature->n_entries; i++)
        apply_entry_probe(signature->entries[i], i, ptx);
    for (size_t i = 0; i < signature->n_kernels; i++)
        if (!strcmp(signature->kernels[i]->symbol, signature->symbol))
            return apply_entry_probe(signature, i, ptx);
    return true;
}
