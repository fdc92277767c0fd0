/* Sums of matrix products, left right^T, in int16 or, for a few tokens, in fp32. */
#pragma once

#include "matrix.h"

/* products.py writes the same fields. A sum's terms follow each other, and its last says where it goes. */
typedef struct {
    matrix left, right, out;
    double scale;
    int64_t add, is_last;
} term;

size_t packed_bytes(const matrix *left);
int pack(const matrix *left, void *packed);
/* `packed` has each term's left operand, from `pack`. */
int multiply_in_int16(const term *terms, int64_t count, void *const *packed);

/* No operand may be transposed, and the sum cannot be added to `out`. */
size_t few_tokens_bytes(const term *terms, int64_t count);
int multiply_few_tokens(const term *terms, int64_t count, float *room);
