/* Rounding an operand to int16, with a step of its own for each block of each line.
 *
 * A block is scaled until its length (2-norm) is just under 2^15.5 or its largest value just under 2^15. By
 * Cauchy-Schwarz, no sum of products of two such blocks can then overflow an int32, in any order.
 */
#pragma once

#include "matrix.h"

/* The most values in a block, and the lines that are rounded together. */
#define BLOCK 512
#define PANEL 48
/* Two neighbours along the depth share an int32. */
#define PAIRS (BLOCK / 2)

/* Blocks are equally long, but for the last. */
INLINE int64_t block_length(int64_t depth) { return round_up(parts_of(depth, parts_of(depth, BLOCK)), 32); }

/* What the two functions below need as `scratch`. */
#define QUANTISING_BYTES (BLOCK * PANEL * sizeof(float) + PAIRS * PANEL * sizeof(int32_t))

/* Both round PANEL lines from `line`, of which those past the matrix are zero, and `count` values from `first`.
 * The first writes pairs[line][PAIRS], and only the first `lines`. The second writes pairs[pair][PANEL]. */
void quantise_as_rows(const matrix *m, int64_t line, int64_t lines, int64_t first, int64_t count, int32_t *pairs, float *steps, void *scratch);
void quantise_as_panel(const matrix *m, int64_t line, int64_t first, int64_t count, int32_t *pairs, float *steps, void *scratch);
