/* Numbers as people write them, and as arrays hold them. */
#include "client/ctl/number.h"

#include "proto/half.h"
#include "proto/util.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

enum {
    MAX_NUMBER_LENGTH = 1100 /* any f64, written out in full */
};

_Static_assert(LDBL_MANT_DIG >= 64, "a long double holds every 64-bit integer");

static const char digits[] = "0123456789";

static bool skip(const char **text, const char *token) {
    if (**text != *token || strncmp(*text, token, strlen(token)) != 0)
        return false;
    *text += strlen(token);
    return true;
}

static size_t copy_digits(const char **text, char **to) {
    size_t count = strspn(*text, digits);
    *to = mempcpy(*to, *text, count);
    *text += count;
    return count;
}

static void copy_thousands(const char **text, char **to, char decimal) {
    const char *marks[] = {decimal == '.' ? "," : ".", " ", "'", "\u00a0", "\u202f", "\u2019"};
    for (size_t i = 0; **text && i < COUNT_OF(marks); i++) {
        const char *start = *text;
        for (const char *group = start; skip(&group, marks[i]) && strspn(group, digits) == 3;) {
            copy_digits(&group, to);
            *text = group;
        }
        if (*text != start)
            return;
    }
}

/* Respells an unsigned number as strtod reads it, which alone would also take hexadecimal. */
static bool respell(const char *text, char decimal, char *to, bool *is_integer) {
    bool leading_zero = *text == '0';
    size_t count = copy_digits(&text, &to);
    if (count >= 1 && count <= 3 && !leading_zero)
        copy_thousands(&text, &to, decimal);
    *is_integer = !*text;
    if (*text == decimal) {
        text++;
        *to++ = '.';
        size_t fraction = copy_digits(&text, &to);
        if (decimal == ',' && !(count && fraction)) /* "1," is rather a number and a delimiter */
            return false;
        count += fraction;
    }
    if (*text == 'e' || *text == 'E') {
        *to++ = *text++;
        if (*text == '+' || *text == '-')
            *to++ = *text++;
        if (!copy_digits(&text, &to))
            return false;
    }
    *to = '\0';
    return count && !*text;
}

/* C lets a NaN have a note in brackets: MSVC prints -nan(ind), and once printed -1.#IND00. */
static bool parse_special(const char *word, bool negative, struct number *number) {
    bool is_old_msvc = skip(&word, "1.#"), is_nan, is_infinite;
    if (is_old_msvc) {
        size_t length = strcspn(word, "0");
        is_infinite = length == 3 && !strncmp(word, "INF", 3);
        is_nan = !strncmp(word, "IND", 3) || !strncmp(word, "QNAN", 4) || !strncmp(word, "SNAN", 4);
    } else {
        is_infinite =
            !strcasecmp(word, "inf") || !strcasecmp(word, "infinity") || !strcmp(word, "\u221e");
        is_nan = !strcasecmp(word, "nan") ||
                 (!strncasecmp(word, "nan(", 4) && !strcmp(word + strcspn(word, ") "), ")"));
    }
    *number = (struct number){NUMBER_REAL, .real = is_nan ? NAN : negative ? -INFINITY : INFINITY};
    return is_nan || is_infinite;
}

bool number_parse(const char *text, char decimal, struct number *number) {
    if (isalpha((unsigned char)*text) &&
        (!strcasecmp(text, "true") || !strcasecmp(text, "false"))) {
        *number = (struct number){NUMBER_TRUTH, .integer = tolower(*text) == 't'};
        return true;
    }
    bool negative = skip(&text, "-") || skip(&text, "\u2212");
    if (!negative)
        skip(&text, "+");

    char plain[MAX_NUMBER_LENGTH + 1];
    bool is_integer;
    if (strlen(text) > MAX_NUMBER_LENGTH || !respell(text, decimal, plain, &is_integer))
        return parse_special(text, negative, number);
    *number = (struct number){0};
    errno = 0;
    uint64_t magnitude = is_integer ? strtoull(plain, NULL, 10) : 0;
    if (is_integer && !errno && !(negative && magnitude > (uint64_t)INT64_MAX + 1)) {
        number->kind = negative || magnitude <= INT64_MAX ? NUMBER_INTEGER : NUMBER_NATURAL;
        number->natural = negative ? -magnitude : magnitude;
        return true;
    }
    number->kind = is_integer ? NUMBER_HUGE : NUMBER_REAL;
    number->real = (negative ? -1 : 1) * strtod(plain, NULL);
    if (isinf(number->real))
        number->residue = INFINITY;
    else if (fabs(number->real) >= 0x1p53)
        number->residue = (double)((negative ? -1 : 1) * strtold(plain, NULL) - number->real);
    return true;
}

double number_real(struct number number) {
    if (number.kind >= NUMBER_HUGE)
        return number.real;
    return number.kind == NUMBER_NATURAL ? (double)number.natural : (double)number.integer;
}

struct number number_load(gpuops_dtype dtype, const void *element) {
    struct number number = {NUMBER_REAL, .natural = 0};
    memcpy(&number.natural, element, dtype_size(dtype));
    unsigned unused_bits = 64 - 8 * dtype_size(dtype);
    if (dtype == GPUOPS_F16)
        number.real = f16_to_double(number.natural);
    else if (dtype == GPUOPS_BF16)
        number.real = bf16_to_double(number.natural);
    else if (dtype == GPUOPS_F32)
        number.real = float_from_bits(number.natural);
    else if (dtype_is_signed(dtype))
        number.integer = (int64_t)(number.natural << unused_bits) >> unused_bits;
    if (!dtype_is_float(dtype))
        number.kind = dtype == GPUOPS_U64 && number.integer < 0 ? NUMBER_NATURAL : NUMBER_INTEGER;
    return number;
}

static bool store_float(double real, gpuops_dtype dtype, void *element) {
    struct number bits = {.real = real};
    if (dtype == GPUOPS_F16)
        bits.natural = f16_from_double(real);
    else if (dtype == GPUOPS_BF16)
        bits.natural = bf16_from_double(real);
    else if (dtype == GPUOPS_F32)
        bits.natural = float_to_bits((float)real);
    memcpy(element, &bits.natural, dtype_size(dtype));
    return !isfinite(real) || isfinite(number_load(dtype, element).real);
}

bool number_store(struct number number, gpuops_dtype dtype, void *element) {
    if (isinf(number.residue))
        return false;
    if (dtype_is_float(dtype))
        return store_float(number_real(number), dtype, element);
    if (number.kind == NUMBER_HUGE)
        return false;
    if (number.kind == NUMBER_REAL) {
        long double real = (long double)number.real + number.residue;
        if (real != truncl(real) || real < -0x1p63 || real >= 0x1p64)
            return false;
        number = real < 0x1p63 ? (struct number){NUMBER_INTEGER, .integer = (int64_t)real}
                               : (struct number){NUMBER_NATURAL, .natural = (uint64_t)real};
    }
    memcpy(element, &number.natural, dtype_size(dtype));
    struct number stored = number_load(dtype, element);
    return stored.natural == number.natural &&
           (stored.kind == NUMBER_NATURAL) == (number.kind == NUMBER_NATURAL) &&
           (dtype != GPUOPS_BOOL || stored.natural <= 1);
}

bool number_is_integer_beyond_f64(struct number number) {
    if (number.kind >= NUMBER_HUGE)
        return number.kind == NUMBER_HUGE;
    long double exact =
        number.kind == NUMBER_NATURAL ? (long double)number.natural : (long double)number.integer;
    return exact != number_real(number);
}

gpuops_dtype number_dtype(enum number_kind kind) {
    static const gpuops_dtype dtypes[] = {
        [NUMBER_TRUTH] = GPUOPS_BOOL, [NUMBER_INTEGER] = GPUOPS_I64, [NUMBER_NATURAL] = GPUOPS_U64,
        [NUMBER_HUGE] = GPUOPS_I64,   [NUMBER_REAL] = GPUOPS_F64,
    };
    return dtypes[kind];
}

static void print_finite(struct number_text *result, gpuops_dtype dtype, const void *element) {
    double real = number_load(dtype, element).real;
    /* Any shorter text that reads back is one of this precision without its trailing zeros. */
    int precision = dtype == GPUOPS_F64 ? 15 : dtype == GPUOPS_F32 ? 6 : 2;
    uint64_t again;
    do {
        snprintf(result->text, sizeof result->text, "%.*g", precision++, real);
        store_float(strtod(result->text, NULL), dtype, &again);
    } while (memcmp(&again, element, dtype_size(dtype)) != 0);
    if (real == trunc(real) && fabs(real) < 1e16)
        snprintf(result->text, sizeof result->text, "%.1f", real);
}

struct number_text number_text(gpuops_dtype dtype, const void *element) {
    struct number number = number_load(dtype, element);
    struct number_text result;
    if (number.kind == NUMBER_NATURAL)
        snprintf(result.text, sizeof result.text, "%" PRIu64, number.natural);
    else if (number.kind == NUMBER_INTEGER)
        snprintf(result.text, sizeof result.text, "%" PRId64, number.integer);
    else if (isfinite(number.real))
        print_finite(&result, dtype, element);
    else
        snprintf(result.text, sizeof result.text, "%g", isnan(number.real) ? NAN : number.real);
    return result;
}
