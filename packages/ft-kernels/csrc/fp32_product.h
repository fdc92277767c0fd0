/* A small fp32 product on one thread, with no packing. */
#pragma once

#include <stdint.h>

/* Element (row, i) of the left operand is left[row * row_step + i * depth_step], so it may be transposed. */
typedef struct {
    const float *left;
    int64_t row_step, depth_step;
    const float *right;
    int64_t right_stride;
    float *out;
    int64_t out_stride;
} small_operands;

/* out[rows][columns] = left[rows][depth] right[depth][columns], or that added to it. */
void small_product(small_operands at, int64_t rows, int64_t columns, int64_t depth, int add);
