#include "quantise.h"

/* Rounding adds at most sqrt(BLOCK) / 2 to a block's length, which then stays under sqrt(2^31). */
#define MOST_LENGTH 46320.0f
#define MOST_VALUE 32767.0f
#define ROWS_AHEAD 32

/* The step of each lane's block. It is not finite if the block has a value that is not. */
INLINE vec steps_for(vec largest, vec squares, int64_t count) {
    /* Outside this range the squares have vanished or overflowed, so the length is bounded by the largest value. */
    ivec measured = (largest > 1e-15f) & (largest < 1e15f);
    vec by_length = choose(measured, root(squares) * (1 / MOST_LENGTH), largest * (__builtin_sqrtf((float)count) / MOST_LENGTH));
    vec steps = larger(larger(by_length, largest * (1 / MOST_VALUE)), splat(1e-37f));
    return choose(squares == squares, steps, squares);
}

/* For a matrix whose lines are its rows. LANES of them at a time, so that their steps are one vector. */
static void along_rows(const matrix *m, int64_t line, int64_t lines, int64_t first, int64_t count, int32_t *pairs, float *steps, float *values) {
    int64_t padded = round_up(count, 2 * LANES);
    for (int64_t start = 0; start < lines; start += LANES) {
        vec largest = splat(0), squares = splat(0);
        const float *rows[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            int64_t row = line + start + lane;
            int in_place = m->format == FP32 && count == padded && row < m->rows;
            prefetch_run(m, row + 4, first, count);
            if (!in_place) read_run(m, least(row, m->rows - 1), first, row < m->rows ? count : 0, padded, values + lane * BLOCK);
            rows[lane] = in_place ? floats_of(m, row) + first : values + lane * BLOCK;
            vec top[2] = {splat(0), splat(0)}, sum[2] = {splat(0), splat(0)};
            for (int64_t i = 0; i < padded; i += 2 * LANES)
                UNROLL for (int half = 0; half < 2; half++) {
                    vec some = load(rows[lane] + i + half * LANES);
                    top[half] = larger(top[half], magnitude(some));
                    sum[half] = fused(some, some, sum[half]);
                }
            largest = choose(LANE_INDICES == lane, splat(largest_of(larger(top[0], top[1]))), largest);
            squares = choose(LANE_INDICES == lane, splat(sum_of(sum[0] + sum[1])), squares);
        }
        vec own = steps_for(largest, squares, count), factors = 1 / own;
        store(steps + start, own);
        for (int lane = 0; lane < LANES; lane++)
            for (int64_t i = 0; i < padded; i += 2 * LANES) {
                ivec low = nearest(load(rows[lane] + i) * factors[lane]), high = nearest(load(rows[lane] + i + LANES) * factors[lane]);
                store_ints(pairs + (start + lane) * PAIRS + i / 2, as_shorts(low, high));
            }
    }
}

/* For a matrix whose lines are its columns, which are then the lanes. */
static void along_columns(const matrix *m, int64_t line, int64_t first, int64_t count, int32_t *pairs, float *steps, float *values) {
    enum { VECTORS = PANEL / LANES };
    int64_t lines = least(PANEL, m->columns - line);
    vec largest[VECTORS] = {0}, squares[VECTORS] = {0}, factors[VECTORS];
    for (int64_t i = 0; i < count; i++) {
        prefetch_run(m, first + i + ROWS_AHEAD, line, lines);
        if (lines == PANEL) read_run(m, first + i, line, PANEL, PANEL, values + i * PANEL);
        else read_run(m, first + i, line, lines, PANEL, values + i * PANEL);
        UNROLL for (int v = 0; v < VECTORS; v++) {
            vec some = load(values + i * PANEL + v * LANES);
            largest[v] = larger(largest[v], magnitude(some));
            squares[v] = fused(some, some, squares[v]);
        }
    }
    if (count % 2) memset(values + count * PANEL, 0, PANEL * sizeof(float));
    UNROLL for (int v = 0; v < VECTORS; v++) {
        store(steps + v * LANES, steps_for(largest[v], squares[v], count));
        factors[v] = 1 / load(steps + v * LANES);
    }
    for (int64_t i = 0; i < count; i += 2)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const float *at = values + i * PANEL + v * LANES;
            ivec even = nearest(load(at) * factors[v]), odd = nearest(load(at + PANEL) * factors[v]);
            store_ints(pairs + i / 2 * PANEL + v * LANES, (even & 0xFFFF) | shifted_up(odd));
        }
}

void quantise_as_rows(const matrix *m, int64_t line, int64_t lines, int64_t first, int64_t count, int32_t *pairs, float *steps, void *scratch) {
    float *values = scratch;
    int32_t *panel = (int32_t *)(values + BLOCK * PANEL);
    if (!m->transposed) {
        along_rows(m, line, lines, first, count, pairs, steps, values);
        return;
    }
    along_columns(m, line, first, count, panel, steps, values);
    transpose(panel, PANEL, pairs, PAIRS, round_up(parts_of(count, 2), LANES), round_up(lines, LANES));
}

void quantise_as_panel(const matrix *m, int64_t line, int64_t first, int64_t count, int32_t *pairs, float *steps, void *scratch) {
    float *values = scratch;
    int32_t *rows = (int32_t *)(values + BLOCK * PANEL);
    if (m->transposed) {
        along_columns(m, line, first, count, pairs, steps, values);
        return;
    }
    for (int64_t start = 0; start < least(PANEL, m->rows - line); start += LANES) {
        along_rows(m, line + start, LANES, first, count, rows, steps + start, values);
        transpose(rows, PAIRS, pairs + start, PANEL, LANES, round_up(parts_of(count, 2), LANES));
    }
}
