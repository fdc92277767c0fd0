/* One step of AdamW on bf16 weights and moments: computed in fp32, and rounded back stochastically, in one pass. */
#include <math.h>

#include "matrix.h"
#include "threads.h"

#define TASK_VALUES 65536
#define NOISE_PERIOD 65536

/* optimizer.py writes the same fields. */
typedef struct {
    uint16_t *weight, *mean, *square;
    const uint16_t *grad;
    /* It repeats, and has at least three periods. Each of the three results starts at its own place in it. */
    const int32_t *noise;
    int64_t starts[3], count;
    double step, rate, beta1, beta2, eps, decay;
} adamw;

INLINE vec read_upto(const uint16_t *from, int64_t left) {
    if (left >= LANES) return from_bf16(from);
    uint16_t last[LANES] = {0};
    memcpy(last, from, 2 * (size_t)left);
    return from_bf16(last);
}

static void step_values(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const adamw a = *(const adamw *)job;
    float kept = (float)(1 - a.rate * a.decay), size = (float)(a.rate / (1 - pow(a.beta1, a.step)));
    float unbias = (float)(1 / sqrt(1 - pow(a.beta2, a.step)));
    for (int64_t i = task * TASK_VALUES, end = least(i + TASK_VALUES, a.count); i < end; i += LANES) {
        vec grad = read_upto(a.grad + i, end - i), mean = read_upto(a.mean + i, end - i);
        mean += (grad - mean) * (float)(1 - a.beta1);
        vec square = read_upto(a.square + i, end - i) * (float)a.beta2 + grad * grad * (float)(1 - a.beta2);
        vec weight = read_upto(a.weight + i, end - i) * kept - size * mean / (root(square) * unbias + (float)a.eps);
        const int32_t *noise = a.noise + i % NOISE_PERIOD;
        store_shorts_upto(a.weight + i, as_bf16(weight, load_ints(noise + a.starts[0])), end - i);
        store_shorts_upto(a.mean + i, as_bf16(mean, load_ints(noise + a.starts[1])), end - i);
        store_shorts_upto(a.square + i, as_bf16(square, load_ints(noise + a.starts[2])), end - i);
    }
}

EXPORT int ft_adamw(const adamw *a) { return run_tasks(step_values, a, parts_of(a->count, TASK_VALUES), 0); }
