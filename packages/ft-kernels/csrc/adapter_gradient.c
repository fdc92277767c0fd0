/* An adapter's gradient: narrow^T wide, where both have a row for each token. It is bound by reading `wide`. */
#include "fp32_product.h"
#include "matrix.h"
#include "threads.h"

/* The tokens are summed in so many parts whatever the threads, so that the result does not depend on those. */
#define PARTS 8
#define TASK_COLUMNS 512
#define TOKENS_AT_ONCE 16

typedef struct {
    const matrix *narrow, *wide, *out;
    /* sums[PARTS][narrow's columns][wide's columns] */
    float *sums;
} token_sum;

static void sum_part(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const token_sum *s = job;
    int64_t width = s->wide->columns, strips = parts_of(width, TASK_COLUMNS), part = task / strips, first = task % strips * TASK_COLUMNS;
    int64_t start = s->wide->rows * part / PARTS, end = s->wide->rows * (part + 1) / PARTS, token = start;
    do {
        small_operands at = {
            floats_of(s->narrow, token), 1, s->narrow->row_bytes / 4,
            floats_of(s->wide, token) + first, s->wide->row_bytes / 4,
            s->sums + part * s->narrow->columns * width + first, width,
        };
        small_product(at, s->narrow->columns, least(TASK_COLUMNS, width - first), least(TOKENS_AT_ONCE, end - token), token > start);
        token += TOKENS_AT_ONCE;
    } while (token < end);
}

static void add_parts(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const token_sum *s = job;
    int64_t width = s->wide->columns, rank = s->narrow->columns, end = least(width, (task + 1) * TASK_COLUMNS);
    for (int64_t column = task * TASK_COLUMNS; column < end; column += LANES)
        for (int64_t row = 0; row < rank; row++) {
            vec sum = splat(0);
            for (int64_t part = 0; part < PARTS; part++) sum += load_upto(s->sums + (part * rank + row) * width + column, end - column);
            if (!s->out->transposed) store_upto(floats_of(s->out, row) + column, sum, end - column);
            else for (int64_t lane = 0; lane < least(LANES, end - column); lane++) floats_of(s->out, column + lane)[row] = sum[lane];
        }
}

/* `operands` has narrow, wide and out for each of `count` gradients. */
EXPORT int ft_adapter_gradients(const matrix *operands, int64_t count) {
    for (const matrix *m = operands; m < operands + 3 * count; m += 3) {
        token_sum job = {m, m + 1, m + 2, reserve(FOR_CALL, (size_t)(PARTS * m[0].columns * m[1].columns) * sizeof(float))};
        int64_t strips = parts_of(m[1].columns, TASK_COLUMNS);
        if (!job.sums || run_tasks(sum_part, &job, PARTS * strips, 0) || run_tasks(add_parts, &job, strips, 0)) return 1;
    }
    return 0;
}
