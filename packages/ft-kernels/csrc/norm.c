/* RMSNorm, with the residual addition before it or RoPE after it. A step whose pointers are NULL is left out. */
#include <math.h>

#include "matrix.h"
#include "threads.h"

/* norm.py writes the same fields. All streams are dense fp32. */
typedef struct {
    const float *hidden, *addend, *cos, *sin;
    float *out;
    /* Forward writes hidden + addend here, and backward a row of the weight's gradient for each task. */
    float *second_out;
    /* Backward only. `addend` is then the gradient that the residual stream already has. */
    const float *grad;
    int64_t rows, task_rows, width, heads, angles;
    double eps, offset;
    matrix weight;
} norm;

#define EACH_VECTOR(i, width) for (int64_t i = 0; i < (width); i += LANES)

static void read_gains(const norm *n, float *gains) {
    read_run(&n->weight, 0, 0, n->width, round_up(n->width, LANES), gains);
    EACH_VECTOR(i, n->width) store(gains + i, load(gains + i) + (float)n->offset);
}

INLINE float inverse_rms(const norm *n, const float *values) {
    vec squares = splat(0);
    EACH_VECTOR(i, n->width) squares = fused(load_upto(values + i, n->width - i), load_upto(values + i, n->width - i), squares);
    return 1 / sqrtf(sum_of(squares) / (float)n->width + (float)n->eps);
}

/* `from` may be `to`. A `direction` of -1 turns back. */
INLINE void turn(const norm *n, int64_t row, float direction, const float *from, float *to) {
    int64_t half = n->angles, token = row / n->heads;
    EACH_VECTOR(i, half) {
        vec cos = load_upto(n->cos + token * half + i, half - i), sin = load_upto(n->sin + token * half + i, half - i) * direction;
        vec first = load_upto(from + i, half - i), second = load_upto(from + half + i, half - i);
        store_upto(to + i, first * cos - second * sin, half - i);
        store_upto(to + half + i, second * cos + first * sin, half - i);
    }
    for (int64_t i = 2 * half; i < n->width; i++) to[i] = from[i];
}

static void forward_rows(const void *job, int64_t task, void *scratch) {
    const norm *n = job;
    int64_t width = n->width;
    float *gains = scratch;
    if (n->weight.data) read_gains(n, gains);
    for (int64_t row = task * n->task_rows; row < least((task + 1) * n->task_rows, n->rows); row++) {
        const float *values = n->hidden + row * width;
        float *out = n->out + row * width;
        if (n->addend) {
            const float *addend = n->addend + row * width;
            float *stream = n->second_out + row * width;
            EACH_VECTOR(i, width) store_upto(stream + i, load_upto(values + i, width - i) + load_upto(addend + i, width - i), width - i);
            values = stream;
        }
        if (n->weight.data) {
            float inverse = inverse_rms(n, values);
            EACH_VECTOR(i, width) store_upto(out + i, load_upto(values + i, width - i) * inverse * load(gains + i), width - i);
            values = out;
        }
        if (n->cos) turn(n, row, 1, values, out);
    }
}

static void backward_rows(const void *job, int64_t task, void *scratch) {
    const norm *n = job;
    int64_t width = n->width;
    float *gains = scratch, *of_weight = n->second_out ? n->second_out + task * width : NULL;
    if (n->weight.data) read_gains(n, gains);
    if (of_weight) memset(of_weight, 0, (size_t)width * sizeof(float));
    for (int64_t row = task * n->task_rows; row < least((task + 1) * n->task_rows, n->rows); row++) {
        const float *grad = n->grad + row * width;
        float *out = n->out + row * width;
        if (n->cos) {
            turn(n, row, -1, grad, out);
            grad = out;
        }
        if (!n->weight.data) continue;
        const float *values = n->hidden + row * width;
        float inverse = inverse_rms(n, values);
        vec along = splat(0);
        EACH_VECTOR(i, width) {
            vec product = load_upto(grad + i, width - i) * (load_upto(values + i, width - i) * inverse);
            along = fused(product, load(gains + i), along);
            if (of_weight) store_upto(of_weight + i, load_upto(of_weight + i, width - i) + product, width - i);
        }
        float share = sum_of(along) / (float)width * inverse;
        EACH_VECTOR(i, width) {
            vec own = (load_upto(grad + i, width - i) * load(gains + i) - load_upto(values + i, width - i) * share) * inverse;
            store_upto(out + i, n->addend ? own + load_upto(n->addend + row * width + i, width - i) : own, width - i);
        }
    }
}

EXPORT int ft_norm(const norm *n) {
    return run_tasks(n->grad ? backward_rows : forward_rows, n, parts_of(n->rows, n->task_rows), (size_t)round_up(n->width, LANES) * sizeof(float));
}
