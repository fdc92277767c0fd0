/* The gated activations, in one pass each way. */
#include "matrix.h"
#include "threads.h"

#define TASK_VALUES 32768

typedef struct {
    const matrix *gate, *up;
    /* These are dense. Without `grad` it runs forward, and `out` gets the result. */
    const float *grad;
    float *out, *of_up;
    int gelu;
    int64_t task_rows;
} gating;

static void gate_rows(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const gating g = *(const gating *)job;
    int64_t width = g.gate->columns;
    for (int64_t row = task * g.task_rows; row < least((task + 1) * g.task_rows, g.gate->rows); row++) {
        const float *gates = floats_of(g.gate, row), *ups = floats_of(g.up, row);
        for (int64_t i = 0, at = row * width; i < width; i += LANES, at += LANES) {
            vec x = load_upto(gates + i, width - i), up = load_upto(ups + i, width - i);
            /* Both are x sigmoid(z). For GELU, 1 + tanh(u) is 2 sigmoid(2u), and 1.59... is 2 sqrt(2 / pi). */
            vec z = g.gelu ? 1.5957691216f * x * (1 + 0.044715f * x * x) : x, opening = 1 / (1 + exponential(-z));
            if (!g.grad) {
                store_upto(g.out + at, x * opening * up, width - i);
                continue;
            }
            vec steepness = g.gelu ? 1.5957691216f * (1 + 0.134145f * x * x) : splat(1), grad = load_upto(g.grad + at, width - i);
            store_upto(g.out + at, grad * up * opening * (1 + x * (1 - opening) * steepness), width - i);
            store_upto(g.of_up + at, grad * x * opening, width - i);
        }
    }
}

EXPORT int ft_gated(const matrix *gate, const matrix *up, const float *grad, float *out, float *of_up, int gelu) {
    int64_t task_rows = parts_of(TASK_VALUES, most(1, gate->columns));
    return run_tasks(gate_rows, &(gating){gate, up, grad, out, of_up, gelu, task_rows}, parts_of(gate->rows, task_rows), 0);
}
