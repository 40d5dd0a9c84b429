/* Arithmetic on sizes. Sizes come from files, so overflow is bad input and not a bug. */
#ifndef TAPER_BASE_INTEGER_H
#define TAPER_BASE_INTEGER_H

#include "base/error.h"

#include <stdint.h>

static inline int64_t checked_add(int64_t a, int64_t b) {
    int64_t sum;
    if (__builtin_add_overflow(a, b, &sum))
        reject("a size or index does not fit in 64 bits");
    return sum;
}

static inline int64_t checked_sub(int64_t a, int64_t b) {
    int64_t difference;
    if (__builtin_sub_overflow(a, b, &difference))
        reject("a size or index does not fit in 64 bits");
    return difference;
}

static inline int64_t checked_mul(int64_t a, int64_t b) {
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product))
        reject("a size or index does not fit in 64 bits");
    return product;
}

static inline int64_t min_int(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max_int(int64_t a, int64_t b) {
    return a > b ? a : b;
}

/* These three take b > 0. */
static inline int64_t floor_div(int64_t a, int64_t b) {
    return a / b - (a % b < 0);
}

static inline int64_t floor_mod(int64_t a, int64_t b) {
    return a % b + (a % b < 0 ? b : 0);
}

static inline int64_t gcd(int64_t a, int64_t b) {
    return b ? gcd(b, floor_mod(a, b)) : a;
}

static inline int64_t ceil_div(int64_t a, int64_t b) {
    return a / b + (a % b > 0);
}

#endif
