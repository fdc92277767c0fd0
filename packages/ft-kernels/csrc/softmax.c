/* The loss's softmax, a run of the vocabulary at a time. */
#include <math.h>

#include "matrix.h"
#include "threads.h"

#define TASK_VALUES 32768

/* For each position: the largest logit so far, and the sum of exponentials relative to it. */
typedef struct {
    const matrix *logits;
    float *largest, *total;
    /* If it has data, these sums are relative to the largest logit too, and shrink with the total. */
    const matrix *sums;
    int64_t task_rows;
} softmax;

static void add_run(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const softmax *s = job;
    int64_t width = s->logits->columns;
    for (int64_t row = task * s->task_rows; row < least((task + 1) * s->task_rows, s->logits->rows); row++) {
        float *logits = floats_of(s->logits, row);
        vec tops = splat(s->largest[row]), sum = splat(0);
        int64_t whole = width / LANES * LANES;
        vec last = choose(LANE_INDICES < (int32_t)(width - whole), load_masked(logits + whole, width - whole), splat(-INFINITY));
        for (int64_t i = 0; i < whole; i += LANES) tops = larger(load(logits + i), tops);
        float top = largest_of(larger(last, tops)), shrink = expf(s->largest[row] - top);
        for (int64_t i = 0; i < width; i += LANES) {
            vec weights = exponential((i < whole ? load(logits + i) : last) - top);
            store_upto(logits + i, weights, width - i);
            sum += weights;
        }
        s->largest[row] = top;
        s->total[row] = s->total[row] * shrink + sum_of(sum);
        if (!s->sums->data || shrink == 1) continue;
        float *sums = floats_of(s->sums, row);
        for (int64_t i = 0; i < s->sums->columns; i++) sums[i] *= shrink;
    }
}

/* Overwrites the logits with their exponentials. */
EXPORT int ft_softmax_run(const matrix *logits, float *largest, float *total, const matrix *sums) {
    int64_t task_rows = parts_of(TASK_VALUES, most(1, logits->columns));
    return run_tasks(add_run, &(softmax){logits, largest, total, sums, task_rows}, parts_of(logits->rows, task_rows), 0);
}
