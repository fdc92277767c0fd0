/* Products for a few tokens, as in generation. They are bound by reading the weights, so each weight is read once,
 * in the order in which it is stored, and multiplied in fp32. A token's result does not depend on the others. */
#include "products.h"
#include "threads.h"

#define TILE_TOKENS (LANES == 16 ? 4 : 2)
#define TILE_ROWS 4
#define TASK_ROWS 96

/* The terms lie side by side in rows of `depth`, each padded to whole vectors. */
typedef struct {
    const term *terms;
    int64_t count, depth;
    const matrix *out;
    float scale;
    const float *tokens;
} product;

INLINE void read_terms(const product *p, int right, int64_t row, float *to) {
    for (const term *t = p->terms; t < p->terms + p->count; t++) {
        const matrix *m = right ? &t->right : &t->left;
        read_run(m, row, 0, m->columns, round_up(m->columns, LANES), to);
        to += round_up(m->columns, LANES);
    }
}

INLINE void tile(int tokens, const product *p, int64_t token, const float *weights, int64_t row, int64_t rows) {
    vec sums[TILE_TOKENS][TILE_ROWS] = {0};
    for (int64_t i = 0; i < p->depth; i += LANES)
        UNROLL for (int t = 0; t < tokens; t++) {
            vec values = load(p->tokens + (token + t) * p->depth + i);
            UNROLL for (int r = 0; r < TILE_ROWS; r++) sums[t][r] = fused(values, load(weights + r * p->depth + i), sums[t][r]);
        }
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            if (r < rows) floats_of(p->out, token + t)[row + r] = sum_of(sums[t][r]) * p->scale;
}

static void multiply_rows(const void *job, int64_t task, void *scratch) {
    const product *p = job;
    float *weights = scratch;
    int64_t end = least((task + 1) * TASK_ROWS, p->out->columns);
    for (int64_t row = task * TASK_ROWS; row < end; row += TILE_ROWS) {
        for (int64_t r = 0; r < TILE_ROWS; r++) {
            prefetch_run(&p->terms->right, row + r + TILE_ROWS, 0, least(1024, p->terms->right.columns));
            read_terms(p, 1, least(row + r, end - 1), weights + r * p->depth);
        }
        int64_t token = 0;
        for (; token + TILE_TOKENS <= p->out->rows; token += TILE_TOKENS) tile(TILE_TOKENS, p, token, weights, row, end - row);
        for (; token < p->out->rows; token++) tile(1, p, token, weights, row, end - row);
    }
}

static int64_t padded_depth(const term *terms, int64_t count) {
    int64_t depth = 0;
    for (int64_t i = 0; i < count; i++) depth += round_up(terms[i].left.columns, LANES);
    return depth;
}

size_t few_tokens_bytes(const term *terms, int64_t count) { return (size_t)(terms->left.rows * padded_depth(terms, count)) * sizeof(float); }

int multiply_few_tokens(const term *terms, int64_t count, float *room) {
    const term *last = terms + count - 1;
    product job = {terms, count, padded_depth(terms, count), &last->out, (float)last->scale, room};
    for (int64_t token = 0; token < last->out.rows; token++) read_terms(&job, 0, token, room + token * job.depth);
    return run_tasks(multiply_rows, &job, parts_of(last->out.columns, TASK_ROWS), TILE_ROWS * (size_t)job.depth * sizeof(float));
}
