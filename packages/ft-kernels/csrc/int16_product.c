/* Matrix products in int16. The left operand is packed once, for all the products that share it. Each thread packs
 * the right operand, usually a weight, a few panels at a time into its own cache.
 *
 * Each result is summed in one order, so it depends neither on the threads nor on the other rows.
 */
#include "products.h"
#include "quantise.h"
#include "threads.h"

/* The tile of sums that stays in registers. Both its sizes divide PANEL. */
#define TILE_ROWS (LANES == 16 ? 8 : 6)
#define TILE_VECTORS (LANES == 16 ? 3 : 2)
#define TASK_PANELS 2
/* So many blocks of a task's panels stay in the second-level cache. */
#define CACHED_BLOCKS 6

typedef struct {
    int32_t pairs[PANEL * PAIRS];
    float steps[PANEL];
} packed_block;

INLINE int64_t blocks_in(int64_t depth) { return depth ? parts_of(depth, block_length(depth)) : 0; }

/* A packed operand is blocks[panel][block]. */
size_t packed_bytes(const matrix *left) { return (size_t)(parts_of(lines_of(left), PANEL) * blocks_in(depth_of(left))) * sizeof(packed_block); }

typedef struct {
    const matrix *source;
    packed_block *packed;
} packing;

static void pack_panel(const void *job, int64_t panel, void *scratch) {
    const packing *p = job;
    int64_t depth = depth_of(p->source), length = block_length(depth);
    int64_t lines = round_up(least(PANEL, lines_of(p->source) - panel * PANEL), TILE_ROWS);
    packed_block *to = p->packed + panel * blocks_in(depth);
    for (int64_t first = 0; first < depth; first += length, to++)
        quantise_as_rows(p->source, panel * PANEL, lines, first, least(length, depth - first), to->pairs, to->steps, scratch);
}

int pack(const matrix *source, void *packed) {
    int64_t panels = depth_of(source) ? parts_of(lines_of(source), PANEL) : 0;
    return run_tasks(pack_panel, &(packing){source, packed}, panels, QUANTISING_BYTES);
}

/* Adds one block's products to `tile`, which has PANEL columns. */
INLINE void add_block(int vectors, const int32_t *left, const float *left_steps, const int32_t *right, const float *right_steps, int64_t pairs, float *tile) {
    ivec sums[TILE_ROWS][TILE_VECTORS] = {0};
    for (int64_t pair = 0; pair < pairs; pair++) {
        ivec columns[TILE_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) columns[v] = load_ints(right + pair * PANEL + v * LANES);
        UNROLL for (int row = 0; row < TILE_ROWS; row++) {
            ivec both = (ivec)WIDE(set1_epi32)(left[row * PAIRS + pair]);
            UNROLL for (int v = 0; v < vectors; v++) sums[row][v] = add_products(sums[row][v], both, columns[v]);
        }
    }
    UNROLL for (int row = 0; row < TILE_ROWS; row++)
        UNROLL for (int v = 0; v < vectors; v++) {
            float *at = tile + row * PANEL + v * LANES;
            store(at, fused(as_floats(sums[row][v]) * left_steps[row], load(right_steps + v * LANES), load(at)));
        }
}

/* A block of a term, with the task's panels of the right operand. */
typedef struct {
    const packed_block *left;
    int64_t left_stride, pairs;
    packed_block right[TASK_PANELS] __attribute__((aligned(64)));
} cached_block;

typedef struct {
    const term *terms;
    int64_t count;
    void *const *packed;
    const matrix *out;
    int64_t row_parts, most_blocks;
} product;

static void multiply_tile(const cached_block *blocks, int64_t count, int64_t panel, int64_t row, int64_t columns, float *tile) {
    for (const cached_block *block = blocks; block < blocks + count; block++) {
        const packed_block *left = block->left + row / PANEL * block->left_stride, *right = block->right + panel;
        const int32_t *rows = left->pairs + row % PANEL * PAIRS;
        const float *steps = left->steps + row % PANEL;
        int64_t at = 0;
        for (; at + (TILE_VECTORS - 1) * LANES < columns; at += TILE_VECTORS * LANES)
            add_block(TILE_VECTORS, rows, steps, right->pairs + at, right->steps + at, block->pairs, tile + at);
        for (; at < columns; at += LANES) add_block(1, rows, steps, right->pairs + at, right->steps + at, block->pairs, tile + at);
    }
}

static void multiply_cached(const product *p, const cached_block *blocks, int64_t count, int add, int64_t first_row, int64_t end_row, int64_t first_column) {
    float tile[TILE_ROWS * PANEL] __attribute__((aligned(64)));
    for (int64_t row = first_row; row < end_row; row += TILE_ROWS)
        for (int64_t panel = 0, column = first_column; panel < TASK_PANELS && column < p->out->columns; panel++, column += PANEL) {
            int64_t rows = least(TILE_ROWS, end_row - row), columns = least(PANEL, p->out->columns - column);
            UNROLL for (int i = 0; i < TILE_ROWS * PANEL; i += LANES) store(tile + i, splat(0));
            for (int64_t i = 0; i < rows; i++) {
                prefetch_run(p->out, row + i + add * TILE_ROWS, column, columns);
                if (add) read_run(p->out, row + i, column, columns, PANEL, tile + i * PANEL);
            }
            multiply_tile(blocks, count, panel, row, columns, tile);
            for (int64_t i = 0; i < rows; i++) write_run(p->out, row + i, column, columns, tile + i * PANEL);
        }
}

INLINE int64_t column_parts(const matrix *out) { return parts_of(out->columns, TASK_PANELS * PANEL); }

static void multiply_part(const void *job, int64_t task, void *scratch) {
    const product *p = job;
    cached_block *blocks = carve(&scratch, (size_t)p->most_blocks * sizeof(cached_block));
    int64_t part_rows = round_up(parts_of(p->out->rows, p->row_parts), TILE_ROWS), first_row = task / column_parts(p->out) * part_rows;
    int64_t end_row = least(first_row + part_rows, p->out->rows), first_column = task % column_parts(p->out) * TASK_PANELS * PANEL;
    int64_t cached = 0;
    const term *last = p->terms + p->count - 1;
    int add = last->add != 0;
    for (const term *t = p->terms; t <= last; t++) {
        int64_t depth = depth_of(&t->right), count = blocks_in(depth);
        for (int64_t index = 0; index < count; index++) {
            if (cached == p->most_blocks) {
                multiply_cached(p, blocks, cached, add, first_row, end_row, first_column);
                cached = 0;
                add = 1;
            }
            cached_block *block = &blocks[cached++];
            int64_t first = index * block_length(depth), length = least(block_length(depth), depth - first);
            block->left = (const packed_block *)p->packed[t - p->terms] + index;
            block->left_stride = count;
            block->pairs = parts_of(length, 2);
            for (int64_t panel = 0; panel < TASK_PANELS && first_column + panel * PANEL < p->out->columns; panel++) {
                packed_block *to = &block->right[panel];
                quantise_as_panel(&t->right, first_column + panel * PANEL, first, length, to->pairs, to->steps, scratch);
                for (int i = 0; i < PANEL; i += LANES) store(to->steps + i, load(to->steps + i) * (float)last->scale);
            }
        }
    }
    multiply_cached(p, blocks, cached, add, first_row, end_row, first_column);
}

static int64_t row_parts_for(const matrix *out, int64_t depth) {
    /* A thread that has rows of its own finds them in its own cache, but packs all of the right operand itself.
     * That pays where the rows are many beside that operand's size, and is needed where columns are too few. */
    int64_t worthwhile = out->rows / most(128, out->columns * depth / (out->columns + depth) / 2);
    int64_t needed = least(parts_of(thread_count(), column_parts(out)), parts_of(out->rows, PANEL));
    return most(needed, worthwhile >= thread_count() ? thread_count() : 1);
}

int multiply_in_int16(const term *terms, int64_t count, void *const *packed) {
    const matrix *out = &terms[count - 1].out;
    int64_t blocks = 0, depth = 0;
    if (!out->columns) return 0;
    for (int64_t i = 0; i < count; i++) {
        depth += depth_of(&terms[i].right);
        blocks += blocks_in(depth_of(&terms[i].right));
    }
    /* A bf16 result is rounded only once, so all its blocks are held together. */
    product job = {terms, count, packed, out, row_parts_for(out, depth), out->format == FP32 ? least(blocks, CACHED_BLOCKS) : blocks};
    return run_tasks(multiply_part, &job, column_parts(out) * job.row_parts, (size_t)job.most_blocks * sizeof(cached_block) + QUANTISING_BYTES);
}
