#include "fp32_product.h"

#include "simd.h"

#define MOST_ROWS 6
#define MOST_VECTORS (LANES == 16 ? 4 : 2)

/* A tile of one vector may be cut short at `columns`. */
INLINE void tile(int rows, int vectors, small_operands at, int64_t columns, int64_t depth, int add) {
    vec sums[MOST_ROWS][MOST_VECTORS];
    columns = vectors == 1 ? columns : LANES;
    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[row][v] = add ? load_upto(at.out + row * at.out_stride + v * LANES, columns) : splat(0);
    for (int64_t i = 0; i < depth; i++, at.left += at.depth_step, at.right += at.right_stride) {
        vec right[MOST_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) right[v] = load_upto(at.right + v * LANES, columns);
        UNROLL for (int row = 0; row < rows; row++)
            UNROLL for (int v = 0; v < vectors; v++) sums[row][v] = fused(splat(at.left[row * at.row_step]), right[v], sums[row][v]);
    }
    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int v = 0; v < vectors; v++) store_upto(at.out + row * at.out_stride + v * LANES, sums[row][v], columns);
}

INLINE void strip(int vectors, small_operands at, int64_t rows, int64_t columns, int64_t depth, int add) {
    while (rows) {
        /* Eight rows go as four and four, since a tile of two waits for its loads. */
        int taken = rows >= MOST_ROWS && rows != 8 ? MOST_ROWS : rows >= 4 ? 4 : rows >= 2 ? 2 : 1;
        if (taken == MOST_ROWS) tile(MOST_ROWS, vectors, at, columns, depth, add);
        else if (taken == 4) tile(4, vectors, at, columns, depth, add);
        else if (taken == 2) tile(2, vectors, at, columns, depth, add);
        else tile(1, vectors, at, columns, depth, add);
        at.left += taken * at.row_step;
        at.out += taken * at.out_stride;
        rows -= taken;
    }
}

void small_product(small_operands at, int64_t rows, int64_t columns, int64_t depth, int add) {
    while (columns > 0) {
        int vectors = columns >= MOST_VECTORS * LANES ? MOST_VECTORS : columns >= 2 * LANES ? 2 : 1;
        if (vectors == MOST_VECTORS) strip(MOST_VECTORS, at, rows, columns, depth, add);
        else if (vectors == 2) strip(2, at, rows, columns, depth, add);
        else strip(1, at, rows, columns, depth, add);
        at.right += vectors * LANES;
        at.out += vectors * LANES;
        columns -= vectors * LANES;
    }
}
