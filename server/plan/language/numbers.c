/* Records what a plan does with its free numbers, and repeats it for each run. */
#include "server/plan/language/numbers.h"

#include "server/plan/language/types.h"

_Static_assert(MAX_ARGUMENTS <= 64 && MAX_NUMBERS <= UINT8_MAX, "the fields are wide enough");

static struct value argument_value(const struct argument *argument) {
    switch (argument->kind) {
    case ARGUMENT_INT:
        return integer_value(argument->integer);
    case ARGUMENT_UINT:
        return integer_value(argument->natural);
    case ARGUMENT_FLOAT:
        return real_value(argument->real);
    default:
        return truth_value(argument->truth);
    }
}

static uint64_t variables_of(const struct numbers *numbers, struct value value) {
    return value.number ? numbers->all[value.number - 1].variables : 0;
}

struct value numbers_specialise(struct numbers *numbers, struct value value) {
    numbers->specialised |= variables_of(numbers, value);
    value.number = 0;
    return value;
}

/* Once the record is full, further values are fixed. */
static struct value add(struct numbers *numbers, struct number number) {
    number.value.number = 0;
    if (numbers->count == MAX_NUMBERS) {
        numbers->specialised |= number.variables;
        return number.value;
    }
    numbers->all[numbers->count++] = number;
    number.value.number = (uint8_t)numbers->count;
    return number.value;
}

struct value numbers_add_argument(struct numbers *numbers, const struct plan_request *request,
                                  uint32_t variable) {
    struct number number = {NUMBER_ARGUMENT, .a = (uint8_t)variable, .variables = 1ULL << variable,
                            .value = argument_value(&request->arguments[variable])};
    return request->free_variables & number.variables ? add(numbers, number) : number.value;
}

static uint8_t place_of(struct numbers *numbers, struct value value) {
    if (!value.number)
        value = add(numbers, (struct number){NUMBER_LITERAL, .value = value});
    return value.number - 1;
}

struct value numbers_operate(struct numbers *numbers, struct workspace *space, enum opcode opcode,
                             struct value a, struct value b) {
    struct number number = {NUMBER_OPERATION, .opcode = opcode,
                            .variables = variables_of(numbers, a) | variables_of(numbers, b),
                            .value = weak_operate(space, opcode, a, b)};
    if (!number.variables)
        return number.value;
    number.a = place_of(numbers, a);
    number.b = place_of(numbers, b);
    return add(numbers, number);
}

int numbers_add_constant(struct numbers *numbers, struct value weak, gpuops_dtype dtype) {
    if (!weak.number)
        return -1;
    struct number number = {NUMBER_CONSTANT, .dtype = dtype, .a = weak.number - 1,
                            .variables = variables_of(numbers, weak), .value = weak};
    for (size_t place = weak.number; place < numbers->count; place++) {
        const struct number *known = &numbers->all[place];
        if (known->source == NUMBER_CONSTANT && known->a == number.a && known->dtype == dtype)
            return (int)place;
    }
    return add(numbers, number).number - 1;
}

int numbers_add_row_count(struct numbers *numbers, uint64_t variables) {
    return add(numbers, (struct number){NUMBER_ROW_COUNT, .variables = variables}).number - 1;
}

uint64_t free_arrays(const struct plan_request *request) {
    uint64_t arrays = 0;
    for (uint64_t left = request->free_variables; left; left &= left - 1)
        if (request->arguments[__builtin_ctzll(left)].kind == ARGUMENT_ARRAY)
            arrays |= left & -left;
    return arrays;
}

void numbers_fix_other_row_counts(struct numbers *numbers, const struct plan_request *request) {
    uint64_t others = free_arrays(request);
    for (size_t place = 0; place < numbers->count; place++)
        if (numbers->all[place].source == NUMBER_ROW_COUNT)
            others &= ~numbers->all[place].variables;
    /* Their shapes had to match those of the rest. */
    if (others)
        numbers->specialised |= free_arrays(request);
}

static bool find_row_count(uint64_t variables, const struct argument *arguments, uint64_t *count) {
    *count = (uint64_t)arguments[__builtin_ctzll(variables)].type.shape[0];
    while (variables &= variables - 1)
        if ((uint64_t)arguments[__builtin_ctzll(variables)].type.shape[0] != *count)
            return false;
    return true;
}

static bool try_to_operate(const struct number *number, const struct value *values,
                           struct value *result) {
    struct error unused;
    struct workspace space;
    space.error = &unused;
    space.at = (struct position){0};
    space.subject = NULL;
    if (setjmp(space.escape))
        return false;
    *result = weak_operate(&space, number->opcode, values[number->a], values[number->b]);
    return result->kind == number->value.kind;
}

bool plan_bind_numbers(const struct plan *plan, const struct argument *arguments,
                       size_t variable_count, uint64_t *buffers) {
    struct value values[MAX_NUMBERS];
    for (size_t place = 0; place < plan->number_count; place++) {
        const struct number *number = &plan->numbers[place];
        switch (number->source) {
        case NUMBER_ARGUMENT:
            values[place] = argument_value(&arguments[number->a]);
            break;
        case NUMBER_LITERAL:
            values[place] = number->value;
            break;
        case NUMBER_ROW_COUNT:
            if (!find_row_count(number->variables, arguments,
                                &buffers[number_buffer(variable_count, place)]))
                return false;
            break;
        case NUMBER_OPERATION:
            if (!try_to_operate(number, values, &values[place]))
                return false;
            break;
        default:
            if (!weak_to_bits(&values[number->a], number->dtype,
                              &buffers[number_buffer(variable_count, place)]))
                return false;
        }
    }
    return true;
}

bool plan_number_has_buffer(const struct plan *plan, size_t place) {
    uint8_t source = plan->numbers[place].source;
    return source == NUMBER_ROW_COUNT || source == NUMBER_CONSTANT;
}
