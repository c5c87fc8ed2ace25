/* Checks a launch's arguments against the kernel's signature, and lays them out. */
#include "server/requests/launch_arguments.h"

#include "kernels/scalar.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
    /* What cudaMalloc gives, and so what kernels count on. */
    PART_ALIGNMENT = 256,
};

/* One argument on its way to a parameter or a variable. */
struct argument {
    struct request *request;
    struct bound_launches *bound;
    struct arguments *arguments;
    const Gpuops__Value *value;
    const Gpuops__Slot *slot;
    bool is_read;    /* the variable is copied to the value */
    uint32_t number; /* of a parameter, from 1; 0 for a symbol */
    uint32_t target; /* as in a binding */
};

__attribute__((format(printf, 2, 3))) static bool refuse(const struct argument *argument,
                                                         const char *format, ...) {
    char cause[256];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    struct error *error = &argument->request->job.error;
    const char *spelling = argument->slot->spelling;
    if (!argument->number)
        return fail(error, GPUOPS_INVALID, "symbol '%.100s' %s", spelling, cause);
    if (*spelling)
        return fail(error, GPUOPS_INVALID, "parameter %u (%.100s) %s", argument->number, spelling,
                    cause);
    return fail(error, GPUOPS_INVALID, "parameter %u %s", argument->number, cause);
}

static bool check_dtype(const struct argument *argument, gpuops_dtype given) {
    gpuops_dtype wanted = (gpuops_dtype)argument->slot->dtype;
    /* Plain char is C's byte, whatever its sign. */
    bool is_byte =
        given == GPUOPS_U8 && (!argument->number || !strncmp(argument->slot->spelling, "char", 4));
    if (wanted && given != wanted && !(wanted == GPUOPS_I8 && is_byte))
        return refuse(argument, "takes %s, not %s", dtype_name(wanted), dtype_name(given));
    return true;
}

/* For what is stored in the slot itself, rather than pointed to. `given` may be 0. */
static bool check_contents(const struct argument *argument, gpuops_dtype given, uint64_t size) {
    const Gpuops__Slot *slot = argument->slot;
    if (given && !check_dtype(argument, given))
        return false;
    if (slot->form == GPUOPS__SLOT__FORM__INTEGER && dtype_is_float(given))
        return refuse(argument, "takes an integer, not %s", dtype_name(given));
    if (argument->is_read && given && slot->element && given != (gpuops_dtype)slot->element)
        return refuse(argument, "is %s, not %s", dtype_name((gpuops_dtype)slot->element),
                      dtype_name(given));
    bool may_be_short = !argument->number && (slot->form == GPUOPS__SLOT__FORM__BYTES ||
                                              slot->form == GPUOPS__SLOT__FORM__OPAQUE);
    if (size > slot->size || (size < slot->size && !may_be_short))
        return refuse(argument, "takes %" PRIu64 " bytes, not %" PRIu64, slot->size, size);
    return true;
}

static bool may_be_address(const Gpuops__Slot *slot) {
    return slot->size == sizeof(uint64_t) && slot->form != GPUOPS__SLOT__FORM__SCALAR &&
           slot->form != GPUOPS__SLOT__FORM__BYTES;
}

static void add_binding(const struct argument *argument, struct buffer *buffer, uint64_t offset,
                        uint64_t size) {
    struct arguments *arguments = argument->arguments;
    bool is_named = argument->value->place_case == GPUOPS__VALUE__PLACE_NAMED;
    /* So an empty array is a null pointer. */
    if (size)
        arguments->bindings[arguments->binding_count++] =
            (struct binding){buffer,
                             offset,
                             size,
                             is_named ? argument->value->named : NULL,
                             argument->target,
                             !argument->number,
                             argument->is_read};
}

/* Its binding gets the block once that exists. */
static bool add_part(const struct argument *argument, const void *data, uint64_t size,
                     Gpuops__Value *reply) {
    struct request *request = argument->request;
    struct bound_launches *bound = argument->bound;
    request->inline_bytes += size;
    if (request->inline_bytes > MAX_INLINE_BYTES)
        return fail(&request->job.error, GPUOPS_LIMIT,
                    "a launch may hold %s of data: put more than that in arrays",
                    size_text(MAX_INLINE_BYTES).text);
    uint64_t offset = round_up(bound->block_bytes, PART_ALIGNMENT);
    bound->parts[bound->part_count++] = (struct inline_part){data, offset, size, reply};
    if (size)
        bound->block_bytes = offset + size;
    if (size && reply)
        bound->returned_bytes = bound->block_bytes;
    add_binding(argument, NULL, offset, size);
    return true;
}

static bool check_array(const struct argument *argument, const struct array_type *type) {
    /* Any variable can be read as bytes. */
    if (argument->is_read && type->dtype == GPUOPS_U8)
        return check_contents(argument, 0, array_type_bytes(type));
    if (!argument->number)
        return check_contents(argument, type->dtype, array_type_bytes(type));
    if (!may_be_address(argument->slot))
        return refuse(argument, "is no pointer: it takes a scalar or bytes, not an array");
    return check_dtype(argument, type->dtype);
}

static bool bind_data(const struct argument *argument) {
    const Gpuops__Value *value = argument->value;
    struct array_type type;
    if (!array_type_init(&type, value->dtype, value->n_shape, value->shape,
                         &argument->request->job.error) ||
        !check_array(argument, &type))
        return false;
    if ((unsigned)value->access > GPUOPS_OUT)
        return refuse(argument, "has the unknown access %d", value->access);
    uint64_t size = array_type_bytes(&type);
    bool has_data = value->access != GPUOPS__VALUE__ACCESS__OUT;
    if (has_data && value->data.len != size)
        return refuse(argument, "has %zu bytes of data, but its shape takes %" PRIu64,
                      value->data.len, size);
    Gpuops__Value *reply = NULL;
    if (argument->is_read || (argument->number && value->access != GPUOPS__VALUE__ACCESS__IN)) {
        if (!(reply = request_reply_value(argument->request, &type)))
            return false;
        reply->place_case = GPUOPS__VALUE__PLACE_DATA;
    }
    return add_part(argument, has_data ? value->data.data : NULL, size, reply);
}

static bool bind_array(const struct argument *argument) {
    struct array array;
    if (!request_array(argument->request, argument->value, &array) ||
        !check_array(argument, &array.type))
        return false;
    add_binding(argument, array.buffer, array.offset, array_type_bytes(&array.type));
    return true;
}

static bool place_bytes(const struct argument *argument, const void *bytes, uint64_t size) {
    if (!argument->number)
        return add_part(argument, bytes, size, NULL);
    if (size)
        memcpy(argument->arguments->parameters + argument->target, bytes, size);
    return true;
}

static bool bind_bytes(const struct argument *argument) {
    const Gpuops__Value *value = argument->value;
    gpuops_dtype dtype = (gpuops_dtype)value->dtype;
    if (argument->slot->form == GPUOPS__SLOT__FORM__POINTER)
        return refuse(argument, "is a pointer: it takes an array");
    if (dtype && !dtype_is_valid(dtype))
        return refuse(argument, "has the unknown dtype %d", value->dtype);
    return check_contents(argument, dtype, value->parameter.len) &&
           place_bytes(argument, value->parameter.data, value->parameter.len);
}

/* `dtype` is 0 for an integer of either sign. */
static bool integer_fits(union scalar number, bool is_negative, gpuops_dtype dtype, uint64_t size) {
    uint64_t largest = dtype == GPUOPS_BOOL ? 1 : UINT64_MAX >> (64 - 8 * size);
    if (is_negative)
        return (!dtype || dtype_is_signed(dtype)) && ~number.u <= largest / 2;
    return number.u <= (dtype_is_signed(dtype) ? largest / 2 : largest);
}

/* A scalar with no dtype of its own takes the slot's. */
static bool bind_number(const struct argument *argument) {
    const Gpuops__Value *value = argument->value;
    const Gpuops__Slot *slot = argument->slot;
    union scalar number = {.u = value->natural};
    gpuops_dtype given = GPUOPS_U64, wanted = (gpuops_dtype)slot->dtype;
    if (value->place_case == GPUOPS__VALUE__PLACE_TRUTH)
        number.u = value->truth != 0;
    else if (value->place_case == GPUOPS__VALUE__PLACE_REAL)
        given = GPUOPS_F64;
    else if (value->place_case == GPUOPS__VALUE__PLACE_INTEGER && value->integer < 0)
        given = GPUOPS_I64;

    if (slot->form == GPUOPS__SLOT__FORM__POINTER)
        return (given == GPUOPS_U64 && !number.u) ||
               refuse(argument, "is a pointer: it takes an array, or 0 for null");
    if (slot->form != GPUOPS__SLOT__FORM__SCALAR && slot->form != GPUOPS__SLOT__FORM__INTEGER)
        return refuse(argument,
                      "has %" PRIu64 " bytes, of no type that the image names: give bytes, or a "
                      "scalar with a dtype, such as i32:7",
                      slot->size);
    uint64_t *bytes = request_alloc(argument->request, 1, sizeof *bytes);
    if (!bytes)
        return false;
    if (dtype_is_float(wanted)) {
        union scalar narrow = scalar_cast(wanted, given, number);
        double asked = scalar_cast(GPUOPS_F64, given, number).d;
        if (isfinite(asked) && isinf(scalar_cast(GPUOPS_F64, wanted, narrow).d))
            return refuse(argument, "cannot hold %g", asked);
        scalar_store(wanted, bytes, 0, narrow);
    } else if (given == GPUOPS_F64)
        return refuse(argument, "takes an integer, not %g", value->real);
    else if (integer_fits(number, given == GPUOPS_I64, wanted, slot->size))
        *bytes = number.u;
    else
        return refuse(argument, "cannot hold %s%" PRIu64, given == GPUOPS_I64 ? "-" : "",
                      given == GPUOPS_I64 ? -number.u : number.u);
    return place_bytes(argument, bytes, slot->size);
}

static bool bind_argument(const struct argument *argument) {
    Gpuops__Value__PlaceCase place = argument->value->place_case;
    if (argument->is_read && place != GPUOPS__VALUE__PLACE_DATA &&
        place != GPUOPS__VALUE__PLACE_ARRAY && place != GPUOPS__VALUE__PLACE_REGION)
        return refuse(argument, "can be read only into memory or a device array");
    switch (place) {
    case GPUOPS__VALUE__PLACE_DATA:
        return bind_data(argument);
    case GPUOPS__VALUE__PLACE_PARAMETER:
        return bind_bytes(argument);
    case GPUOPS__VALUE__PLACE_INTEGER:
    case GPUOPS__VALUE__PLACE_NATURAL:
    case GPUOPS__VALUE__PLACE_REAL:
    case GPUOPS__VALUE__PLACE_TRUTH:
        return bind_number(argument);
    default:
        return bind_array(argument);
    }
}

/* By its whole name, or else without its namespace where that leaves just one. */
static bool find_variable(const Gpuops__Signature *signature, struct argument *argument) {
    const char *name = argument->value->name;
    size_t matches = 0;
    uint32_t listed = UINT32_MAX;
    for (uint32_t i = 0; i < signature->n_variables; i++) {
        const Gpuops__Slot *slot = signature->variables[i];
        const char *colon = strrchr(slot->spelling, ':');
        bool is_whole = !strcmp(slot->spelling, name) || !strcmp(slot->symbol, name);
        if (!is_whole && !strcmp(slot->name, name))
            listed = i;
        if (!is_whole && listed != i && (!colon || strcmp(colon + 1, name) != 0))
            continue;
        argument->slot = slot;
        argument->target = i;
        if (is_whole)
            return true;
        matches++;
    }
    if (listed != UINT32_MAX) {
        argument->slot = signature->variables[argument->target = listed];
        return true;
    }
    struct error *error = &argument->request->job.error;
    if (matches > 1)
        return fail(error, GPUOPS_INVALID, "symbol '%.100s' is in several namespaces", name);
    return matches ||
           fail(error, GPUOPS_NOT_FOUND,
                "the kernel's file has no __constant__ or __device__ variable '%.100s'", name);
}

static bool read_extent(const char *what, const uint32_t *given, size_t count, uint32_t extent[3],
                        struct error *error) {
    if (!count || count > 3 || !given[0])
        return fail(error, GPUOPS_INVALID, "a launch needs a %s of 1 to 3 lengths, each at least 1",
                    what);
    for (size_t axis = 0; axis < 3; axis++)
        extent[axis] = axis < count && given[axis] ? given[axis] : 1;
    return true;
}

static bool check_count(const Gpuops__Launch *launch, const struct module *module,
                        struct error *error) {
    size_t count = 0, wanted = module_signature(module)->n_parameters;
    for (size_t i = 0; i < launch->n_args; i++)
        count += !*launch->args[i]->name;
    if (count && module_is_whole(module))
        return fail(error, GPUOPS_INVALID, "each of a module's variables goes by its name");
    return count == wanted ||
           fail(error, GPUOPS_INVALID, "the kernel takes %zu argument%s, not %zu", wanted,
                wanted == 1 ? "" : "s", count);
}

static bool bind_launch(struct request *request, struct bound_launches *bound, uint32_t index) {
    const Gpuops__Launch *launch = bound->messages[index];
    const struct sandbox_kernel *kernel = bound->calls[index].kernel;
    const struct module *module = &kernel->module;
    struct arguments *arguments = &bound->calls[index].arguments;
    struct geometry *geometry = &arguments->geometry;
    struct error *error = &request->job.error;
    geometry->shared_bytes = launch->shared_bytes;
    arguments->settings_only = module_is_whole(module);
    if (!arguments->settings_only &&
        (!read_extent("grid", launch->grid, launch->n_grid, geometry->grid, error) ||
         !read_extent("block", launch->block, launch->n_block, geometry->block, error)))
        return false;
    if (!check_count(launch, module, error) ||
        !(arguments->parameters = request_alloc(request, module->parameter_bytes + 1, 1)) ||
        !(arguments->bindings = request_alloc(request, launch->n_args + 1, sizeof(struct binding))))
        return false;

    uint32_t number = 0, offset = 0;
    for (size_t i = 0; i < launch->n_args; i++) {
        const Gpuops__Value *value = launch->args[i];
        struct argument argument = {.request = request,
                                    .bound = bound,
                                    .arguments = arguments,
                                    .value = value,
                                    .is_read = arguments->settings_only &&
                                               value->access == GPUOPS__VALUE__ACCESS__OUT};
        if (!*value->name) {
            argument.slot = module_signature(module)->parameters[number];
            argument.number = ++number;
            argument.target = offset;
            offset += (uint32_t)argument.slot->size;
        } else if (!find_variable(module_signature(&kernel->owner->module), &argument)) {
            return false;
        }
        if (!bind_argument(&argument))
            return false;
    }
    return true;
}

static bool make_block(struct request *request, struct bound_launches *bound) {
    struct array block;
    if (!request_device_array(
            request, &(struct array_type){GPUOPS_U8, 1, {(int64_t)bound->block_bytes}}, &block))
        return false;
    bound->block = block.buffer;
    for (uint32_t i = 0; i < bound->count; i++) {
        struct arguments *arguments = &bound->calls[i].arguments;
        for (uint32_t j = 0; j < arguments->binding_count; j++)
            if (!arguments->bindings[j].buffer)
                arguments->bindings[j].buffer = block.buffer;
    }
    return true;
}

bool launches_bind(struct request *request, struct bound_launches *bound) {
    size_t count = 0;
    for (uint32_t i = 0; i < bound->count; i++)
        count += bound->messages[i]->n_args;
    if (!(bound->parts = request_alloc(request, count + 1, sizeof *bound->parts)))
        return false;
    for (uint32_t i = 0; i < bound->count; i++)
        if (!bind_launch(request, bound, i)) {
            launch_error_number(&request->job.error, i, bound->count);
            return false;
        }
    return !bound->block_bytes || make_block(request, bound);
}
