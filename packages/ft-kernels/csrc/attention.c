/* Causal attention over a flat stream of documents, in fp32, without holding its scores.
 *
 * The queries of all heads that share a key head are taken together, QUERIES at a time, and lie along the lanes.
 * So keys and values are used where they are, and softmax needs no sums across lanes.
 */
#include <math.h>
#include <string.h>

#include "fp32_product.h"
#include "simd.h"
#include "threads.h"

#define QUERIES 64
#define KEYS 48
#define KEYS_AHEAD 6
#define ADDED_VALUES 16384

/* attention.py writes the same fields. LANES divides `width`, the size of a head. */
typedef struct {
    const float *query, *key, *value;
    float *out, *log_sum;
    const int32_t *offsets;
    /* `shared` tokens open every document, and only the first document holds them. */
    int64_t documents, shared, window, heads, key_heads, width;
    double scale;
    /* Backward only. Each of `parts` but the first adds up its gradients of keys and values in `spare`. */
    const float *grad;
    float *of_query, *of_key, *of_value, *spare;
    int64_t parts;
    /* Generation only. A document's queries are then the last of its `lengths` tokens, and `table` has a row for each
     * document with the places of all its keys and values. */
    const int64_t *table, *lengths;
    int64_t table_stride;
} attention;

typedef struct {
    /* `lanes` is `count`, rounded up to whole vectors. */
    int64_t count, lanes, start, prefix, key_head;
    const int64_t *slots;
    /* Each query's row in a (tokens x heads) matrix, and its position in its document. */
    int64_t rows[QUERIES];
    int32_t positions[QUERIES];
} queries;

typedef struct {
    int64_t position, count, offset, stride;
    const float *key, *value;
} keys;

static int64_t bands_in(const attention *a, int64_t document) {
    return parts_of((a->offsets[document + 1] - a->offsets[document]) * (a->heads / a->key_heads), QUERIES);
}

static int64_t all_bands(const attention *a) {
    int64_t bands = 0;
    for (int64_t document = 0; document < a->documents; document++) bands += bands_in(a, document);
    return bands;
}

static queries find_band(const attention *a, int64_t band, int64_t key_head) {
    int64_t document = 0, group = a->heads / a->key_heads;
    for (; band >= bands_in(a, document); document++) band -= bands_in(a, document);
    int64_t start = a->offsets[document], all = (a->offsets[document + 1] - start) * group;
    int64_t count = least(QUERIES, all - band * QUERIES);
    queries q = {count, round_up(count, LANES), start, document ? a->shared : 0, key_head, NULL, {0}, {0}};
    if (a->table) {
        q.prefix = a->lengths[document] - all / group;
        q.slots = a->table + document * a->table_stride;
    }
    for (int64_t i = 0; i < QUERIES; i++) {
        int64_t index = least(band * QUERIES + i, all - 1);
        q.rows[i] = (start + index / group) * a->heads + key_head * group + index % group;
        q.positions[i] = (int32_t)(q.prefix + index / group);
    }
    return q;
}

/* The run of keys from this position on. It has none once the queries have seen all theirs.
 * Those that lie scattered in a cache are brought together in `copies`. */
static keys keys_from(const attention *a, const queries *q, int64_t position, float *copies) {
    int64_t stride = a->key_heads * a->width, end = q->positions[QUERIES - 1] + 1;
    if (q->slots) {
        keys k = {position, least(KEYS, end - position), 0, a->width, copies, copies + KEYS * a->width};
        for (int64_t key = 0; key < k.count; key++)
            for (int64_t j = 0, at = q->slots[position + key] * stride + q->key_head * a->width; j < a->width; j += LANES) {
                store(copies + key * a->width + j, load(a->key + at + j));
                store(copies + (KEYS + key) * a->width + j, load(a->value + at + j));
            }
        return k;
    }
    int in_prefix = position < q->prefix;
    int64_t offset = (in_prefix ? position : q->start + position - q->prefix) * stride + q->key_head * a->width;
    return (keys){position, least(KEYS, (in_prefix ? q->prefix : end) - position), offset, stride, a->key + offset, a->value + offset};
}

#define EACH_RUN(k, a, q, copies) \
    for (keys k = keys_from(a, q, most(0, (q)->positions[0] - (a)->window + 1), copies); k.count; k = keys_from(a, q, k.position + k.count, copies))

/* The queries' rows of a stream, as rows[QUERIES][width] and as columns[width][QUERIES]. */
static void gather(const attention *a, const queries *q, const float *stream, float scale, float *rows, float *columns) {
    for (int64_t i = 0; i < q->lanes; i++)
        for (int64_t j = 0; j < a->width; j += LANES)
            store(rows + i * a->width + j, i < q->count ? load(stream + q->rows[i] * a->width + j) * scale : splat(0));
    transpose(rows, a->width, columns, QUERIES, q->lanes, a->width);
}

static void scatter(const attention *a, const queries *q, const float *columns, const float *scales, float *rows, float *stream) {
    transpose(columns, QUERIES, rows, a->width, a->width, q->lanes);
    for (int64_t i = 0; i < q->count; i++)
        for (int64_t j = 0; j < a->width; j += LANES) store(stream + q->rows[i] * a->width + j, load(rows + i * a->width + j) * scales[i]);
}

/* out[key][query] = stream[key] . columns[query] */
static void against_keys(const attention *a, const queries *q, keys k, const float *stream, const float *columns, float *out) {
    small_product((small_operands){stream, k.stride, 1, columns, QUERIES, out, QUERIES}, k.count, q->lanes, a->width, 0);
}

/* columns[query] += the sum over the keys of weights[key][query] stream[key] */
static void add_to_queries(const attention *a, const queries *q, keys k, const float *stream, const float *weights, float *columns) {
    small_product((small_operands){stream, 1, k.stride, weights, QUERIES, columns, QUERIES}, a->width, q->lanes, k.count, 1);
}

/* stream[key] += the sum over the queries of weights[key][query] rows[query] */
static void add_to_keys(const attention *a, const queries *q, keys k, const float *weights, const float *rows, float *stream) {
    small_product((small_operands){weights, QUERIES, 1, rows, a->width, stream + k.offset, k.stride}, k.count, a->width, q->count, 1);
}

static void score(const attention *a, const queries *q, keys k, const float *columns, float *scores) {
    against_keys(a, q, k, k.key, columns, scores);
    for (int64_t key = 0; key < k.count; key++) {
        int32_t position = (int32_t)(k.position + key);
        if (position <= q->positions[0] && q->positions[QUERIES - 1] - position < a->window) continue;
        for (int64_t i = 0; i < q->lanes; i += LANES) {
            ivec distance = load_ints(q->positions + i) - position;
            float *at = scores + key * QUERIES + i;
            store(at, choose((distance >= 0) & (distance < (int32_t)a->window), load(at), splat(-INFINITY)));
        }
    }
}

static void forward_band(const void *job, int64_t task, void *scratch) {
    const attention *a = job;
    size_t bytes = QUERIES * (size_t)a->width * sizeof(float);
    float *rows = carve(&scratch, bytes), *columns = carve(&scratch, bytes), *out = carve(&scratch, bytes);
    float *scores = carve(&scratch, KEYS * QUERIES * sizeof(float));
    float largest[QUERIES], total[QUERIES] = {0};
    queries q = find_band(a, task / a->key_heads, task % a->key_heads);
    gather(a, &q, a->query, (float)a->scale, rows, columns);
    memset(out, 0, bytes);
    for (int i = 0; i < QUERIES; i++) largest[i] = -3e38f;
    EACH_RUN(k, a, &q, scratch) {
        score(a, &q, k, columns, scores);
        for (int64_t i = 0; i < q.lanes; i += LANES) {
            vec top = load(largest + i), sum = splat(0);
            for (int64_t key = 0; key < k.count; key++) top = larger(top, load(scores + key * QUERIES + i));
            for (int64_t key = 0; key < k.count; key++) {
                vec weights = exponential(load(scores + key * QUERIES + i) - top);
                store(scores + key * QUERIES + i, weights);
                sum += weights;
            }
            /* What was summed so far is relative to the earlier largest score. */
            vec shrink = exponential(load(largest + i) - top);
            for (int64_t j = 0; j < a->width; j++) store(out + j * QUERIES + i, load(out + j * QUERIES + i) * shrink);
            store(total + i, fused(load(total + i), shrink, sum));
            store(largest + i, top);
        }
        add_to_queries(a, &q, k, k.value, scores, out);
    }
    for (int64_t i = 0; i < q.count; i++) {
        a->log_sum[q.rows[i]] = largest[i] + logf(total[i]);
        total[i] = 1 / total[i];
    }
    scatter(a, &q, out, total, rows, a->out);
}

static void backward_band(const attention *a, const queries *q, float *of_key, float *of_value, void *scratch) {
    size_t bytes = QUERIES * (size_t)a->width * sizeof(float);
    float *rows = carve(&scratch, bytes), *columns = carve(&scratch, bytes), *of_query = carve(&scratch, bytes);
    float *grad_rows = carve(&scratch, bytes), *grad_columns = carve(&scratch, bytes);
    float *weights = carve(&scratch, KEYS * QUERIES * sizeof(float)), *of_scores = scratch;
    float log_sum[QUERIES], mean[QUERIES], scales[QUERIES];
    gather(a, q, a->query, (float)a->scale, rows, columns);
    gather(a, q, a->grad, 1, grad_rows, grad_columns);
    memset(of_query, 0, bytes);
    for (int64_t i = 0; i < q->lanes; i++) {
        vec sum = splat(0);
        for (int64_t j = 0; j < a->width; j += LANES) sum = fused(load(grad_rows + i * a->width + j), load(a->out + q->rows[i] * a->width + j), sum);
        mean[i] = sum_of(sum);
        log_sum[i] = i < q->count ? a->log_sum[q->rows[i]] : 0;
        scales[i] = (float)a->scale;
    }
    EACH_RUN(k, a, q, NULL) {
        score(a, q, k, columns, weights);
        against_keys(a, q, k, k.value, grad_columns, of_scores);
        for (int64_t at = 0; at < k.count * QUERIES; at += LANES) {
            if (at % QUERIES >= q->lanes) continue;
            vec own = exponential(load(weights + at) - load(log_sum + at % QUERIES));
            store(weights + at, own);
            store(of_scores + at, own * (load(of_scores + at) - load(mean + at % QUERIES)));
        }
        add_to_keys(a, q, k, weights, grad_rows, of_value);
        add_to_keys(a, q, k, of_scores, rows, of_key);
        add_to_queries(a, q, k, k.key, of_scores, of_query);
    }
    scatter(a, q, of_query, scales, rows, a->of_query);
}

static int64_t key_values(const attention *a) { return a->offsets[a->documents] * a->key_heads * a->width; }

/* A part takes every n-th band, so all have about equal work, and no two threads add to the same gradient. */
static void backward_part(const void *job, int64_t task, void *scratch) {
    const attention *a = job;
    int64_t part = task / a->key_heads, key_head = task % a->key_heads;
    float *of_key = part ? a->spare + 2 * (part - 1) * key_values(a) : a->of_key, *of_value = part ? of_key + key_values(a) : a->of_value;
    for (int64_t at = key_head * a->width; at < key_values(a); at += a->key_heads * a->width) {
        memset(of_key + at, 0, (size_t)a->width * sizeof(float));
        memset(of_value + at, 0, (size_t)a->width * sizeof(float));
    }
    for (int64_t band = part, bands = all_bands(a); band < bands; band += a->parts) {
        queries q = find_band(a, band, key_head);
        backward_band(a, &q, of_key, of_value, scratch);
    }
}

static void add_parts(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const attention *a = job;
    int64_t size = key_values(a), end = least(size, (task + 1) * ADDED_VALUES);
    for (const float *own = a->spare; own < a->spare + 2 * (a->parts - 1) * size; own += 2 * size)
        for (int64_t i = task * ADDED_VALUES; i < end; i += LANES) {
            store(a->of_key + i, load(a->of_key + i) + load(own + i));
            store(a->of_value + i, load(a->of_value + i) + load(own + size + i));
        }
}

static size_t scratch_for(const attention *a, size_t streams, size_t scores) {
    return (streams * (size_t)a->width + scores * KEYS) * QUERIES * sizeof(float);
}

/* In generation, each text has one new token. Too few for the lanes, so those run along the head instead, and all
 * heads are taken together, which reads each slot of the cache once and in order. */
static void forward_token(const void *job, int64_t text, void *scratch) {
    const attention *a = job;
    int64_t width = a->width, group = a->heads / a->key_heads, stride = a->key_heads * width;
    int64_t count = least(a->lengths[text], a->window), padded = round_up(count, LANES);
    const int64_t *slots = a->table + text * a->table_stride + a->lengths[text] - count;
    const float *query = a->query + text * a->heads * width;
    float *scores = scratch, *out = a->out + text * a->heads * width;
    for (int64_t key = 0; key < count; key++) {
        const float *row = a->key + slots[key] * stride, *later = a->key + slots[least(key + KEYS_AHEAD, count - 1)] * stride;
        for (int64_t j = 0; j < stride; j += 16) __builtin_prefetch(later + j);
        for (int64_t head = 0, member = 0; head < a->heads; head++) {
            vec sum = splat(0);
            for (int64_t j = 0; j < width; j += LANES) sum = fused(load(query + head * width + j), load(row + j), sum);
            scores[head * padded + key] = sum_of(sum) * (float)a->scale;
            if (++member == group) row += width, member = 0;
        }
    }
    for (float *own = scores; own < scores + a->heads * padded; own += padded) {
        vec top = splat(-3e38f), sum = splat(0);
        for (int64_t key = count; key < padded; key++) own[key] = -INFINITY;
        for (int64_t key = 0; key < padded; key += LANES) top = larger(load(own + key), top);
        top = splat(largest_of(top));
        for (int64_t key = 0; key < padded; key += LANES) {
            store(own + key, exponential(load(own + key) - top));
            sum += load(own + key);
        }
        for (int64_t key = 0; key < padded; key += LANES) store(own + key, load(own + key) / sum_of(sum));
    }
    memset(out, 0, (size_t)(a->heads * width) * sizeof(float));
    for (int64_t key = 0; key < count; key++) {
        const float *row = a->value + slots[key] * stride, *later = a->value + slots[least(key + KEYS_AHEAD, count - 1)] * stride;
        for (int64_t j = 0; j < stride; j += 16) __builtin_prefetch(later + j);
        for (int64_t head = 0, member = 0; head < a->heads; head++) {
            vec weight = splat(scores[head * padded + key]);
            for (int64_t j = 0; j < width; j += LANES) store(out + head * width + j, fused(weight, load(row + j), load(out + head * width + j)));
            if (++member == group) row += width, member = 0;
        }
    }
}

EXPORT int ft_attention(const attention *a) {
    if (a->table && a->offsets[a->documents] == a->documents && a->documents >= thread_count())
        return run_tasks(forward_token, a, a->documents, (size_t)(a->heads * round_up(a->table_stride, LANES)) * sizeof(float));
    return run_tasks(forward_band, a, all_bands(a) * a->key_heads, scratch_for(a, 5, 1));
}

EXPORT int ft_attention_backward(const attention *a) {
    if (run_tasks(backward_part, a, a->parts * a->key_heads, scratch_for(a, 5, 2))) return 1;
    return a->parts > 1 && run_tasks(add_parts, a, parts_of(key_values(a), ADDED_VALUES), 0);
}
