/* A matrix in any format that weights and activations are stored in, read and written as runs of fp32. */
#pragma once

#include <string.h>

#include "simd.h"

enum { FP32, BF16, FP16, NF4 };

/* matrix.py writes the same eight fields. All but `transposed` describe what is stored. */
typedef struct {
    char *data;
    int64_t rows, columns, row_bytes, format, transposed;
    /* NF4 only: a code for each 64 values of a row, and a bf16 scale for each row. */
    const uint8_t *block_codes;
    const uint16_t *row_scales;
} matrix;

/* In a product, each line of one operand meets each line of the other, and is summed along its depth. */
INLINE int64_t lines_of(const matrix *m) { return m->transposed ? m->columns : m->rows; }
INLINE int64_t depth_of(const matrix *m) { return m->transposed ? m->rows : m->columns; }

INLINE char *address(const matrix *m, int64_t row, int64_t column) {
    return m->data + row * m->row_bytes + (m->format == FP32 ? 4 * column : m->format == NF4 ? column / 2 : 2 * column);
}

INLINE float *floats_of(const matrix *m, int64_t row) { return (float *)(m->data + row * m->row_bytes); }

INLINE void prefetch_run(const matrix *m, int64_t row, int64_t first, int64_t count) {
    if (row >= m->rows) return;
    for (const char *at = address(m, row, first); at < address(m, row, first + count) + 63; at += 64) __builtin_prefetch(at, 0, 2);
}

INLINE vec from_bf16(const void *from) { return (vec)shifted_up(load_shorts(from)); }

INLINE void read_nf4(const matrix *m, int64_t row, int64_t first, int64_t count, float *to) {
    static const float levels[16] = {
        -1.0f,      -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0.0f,
        0.0795803f, 0.1609302f,  0.2461123f,   0.33791524f, 0.44070983f,  0.562617f,    0.72295684f,   1.0f,
    };
    const uint8_t *block_codes = m->block_codes + row * parts_of(m->columns, 64);
    uint32_t bits = (uint32_t)m->row_scales[row] << 16;
    float unit;
    memcpy(&unit, &bits, 4);
    unit /= 255 * 255;
    for (int64_t i = 0; i < count;) {
        float code = block_codes[(first + i) / 64];
        vec scale = splat(code * code * unit);
        for (int64_t end = least(count, i + 64 - (first + i) % 64); i < end; i += LANES) {
            int64_t packed = 0;
            memcpy(&packed, m->data + row * m->row_bytes + (first + i) / 2, LANES / 2);
            __m128i bytes = _mm_cvtsi64_si128(packed);
            /* A byte's first value is its high half. */
            ivec codes = widened_bytes(_mm_unpacklo_epi8(bytes, bytes)) >> (4 - LANE_INDICES % 2 * 4);
            store(to + i, look_up(levels, codes) * scale);
        }
    }
}

/* Writes `count` values of a row to `to`, and then zeros up to `padded`. LANES divides `first` and `padded`. */
INLINE void read_run(const matrix *m, int64_t row, int64_t first, int64_t count, int64_t padded, float *to) {
    const char *from = address(m, row, first);
    int64_t whole = count / LANES * LANES, i = 0;
    if (m->format == FP32) {
        for (; i < count; i += LANES) store(to + i, load_upto((const float *)from + i, count - i));
    } else if (m->format == NF4) {
        read_nf4(m, row, first, count, to);
        for (i = count; i % LANES; i++) to[i] = 0;
    } else {
        if (m->format == BF16) for (; i < whole; i += LANES) store(to + i, from_bf16(from + 2 * i));
        else for (; i < whole; i += LANES) store(to + i, load_fp16(from + 2 * i));
        if (i < count) {
            uint16_t last[LANES] = {0};
            memcpy(last, from + 2 * i, 2 * (size_t)(count - i));
            store(to + i, m->format == BF16 ? from_bf16(last) : load_fp16(last));
            i += LANES;
        }
    }
    for (; i < padded; i += LANES) store(to + i, splat(0));
}

/* The upper halves of these bits, after `noise` is added to the lower. NaN stays NaN. */
INLINE ivec as_bf16(vec values, ivec noise) {
    ivec rounded = (ivec)WIDE(add_epi32)((native_ivec)values, (native_ivec)noise);
    return (ivec)choose(values == values, (vec)rounded, splat(__builtin_nanf(""))) >> 16;
}

INLINE void store_shorts_upto(void *to, ivec values, int64_t left) {
    ivec shorts = as_shorts(values, values);
    if (left >= LANES) memcpy(to, &shorts, 2 * LANES);
    else memcpy(to, &shorts, 2 * (size_t)left);
}

/* To fp32, or to the nearest bf16. `from` has room up to a multiple of LANES. */
INLINE void write_run(const matrix *m, int64_t row, int64_t first, int64_t count, const float *from) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec values = load(from + i);
        if (m->format == FP32) store_upto(floats_of(m, row) + first + i, values, count - i);
        else store_shorts_upto(address(m, row, first + i), as_bf16(values, 0x7FFF + ((ivec)values >> 16 & 1)), count - i);
    }
}
