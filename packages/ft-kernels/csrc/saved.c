/* Activations that wait for backward as int16, with a step for each GROUP values. */
#include "simd.h"
#include "threads.h"

#define GROUP 64
#define TASK_GROUPS 512

typedef struct {
    float *values, *steps;
    int16_t *codes;
    int64_t groups;
} saved;

static void compress_groups(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const saved s = *(const saved *)job;
    for (int64_t group = task * TASK_GROUPS; group < least((task + 1) * TASK_GROUPS, s.groups); group++) {
        const float *values = s.values + group * GROUP;
        /* `spoilt` becomes NaN if any value is not finite. */
        vec top = splat(1e-30f), spoilt = splat(0);
        UNROLL for (int i = 0; i < GROUP; i += LANES) {
            top = larger(top, magnitude(load(values + i)));
            spoilt = fused(load(values + i), splat(0), spoilt);
        }
        float step = largest_of(top) * (1.0f / 32767), factor = 1 / step;
        s.steps[group] = step + sum_of(spoilt);
        UNROLL for (int i = 0; i < GROUP; i += 2 * LANES)
            store_ints(s.codes + group * GROUP + i, as_shorts(nearest(load(values + i) * factor), nearest(load(values + i + LANES) * factor)));
    }
}

static void expand_groups(const void *job, int64_t task, void *scratch) {
    (void)scratch;
    const saved s = *(const saved *)job;
    for (int64_t group = task * TASK_GROUPS; group < least((task + 1) * TASK_GROUPS, s.groups); group++) {
        vec step = splat(s.steps[group]);
        UNROLL for (int i = 0; i < GROUP; i += LANES) store(s.values + group * GROUP + i, as_floats(load_shorts(s.codes + group * GROUP + i)) * step);
    }
}

EXPORT int ft_compress(float *values, float *steps, int16_t *codes, int64_t groups) {
    return run_tasks(compress_groups, &(saved){values, steps, codes, groups}, parts_of(groups, TASK_GROUPS), 0);
}

EXPORT int ft_expand(float *values, float *steps, int16_t *codes, int64_t groups) {
    return run_tasks(expand_groups, &(saved){values, steps, codes, groups}, parts_of(groups, TASK_GROUPS), 0);
}
