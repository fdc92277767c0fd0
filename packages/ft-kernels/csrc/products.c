/* Runs several sums of products in order, so a later one may use an earlier one's result. */
#include "products.h"

#include "threads.h"

/* Packing the weights again for each such run of rows costs 2%, and bounds the packed operands' memory. */
#define MOST_ROWS 1536

/* The place of the first term that has the same left operand as this one. */
static int64_t first_use(const term *terms, int64_t place) {
    int64_t first = 0;
    while (memcmp(&terms[first].left, &terms[place].left, sizeof(matrix))) first++;
    return first;
}

static int run_in_int16(const term *terms, int64_t count) {
    size_t bytes = 0;
    for (int64_t i = 0; i < count; i++) bytes += first_use(terms, i) == i ? packed_bytes(&terms[i].left) + 64 : 0;
    void *unused = reserve(FOR_CALL, bytes), *packed[count];
    if (!unused) return 1;
    for (int64_t i = 0, start = 0; i < count; i++) {
        int64_t first = first_use(terms, i);
        packed[i] = first < i ? packed[first] : carve(&unused, packed_bytes(&terms[i].left));
        if (first == i && pack(&terms[i].left, packed[i])) return 1;
        if (!terms[i].is_last) continue;
        if (multiply_in_int16(terms + start, i + 1 - start, packed + start)) return 1;
        start = i + 1;
    }
    return 0;
}

static int run_for_few_tokens(const term *terms, int64_t count) {
    for (int64_t i = 0, start = 0; i < count; i++) {
        if (!terms[i].is_last) continue;
        float *tokens = reserve(FOR_CALL, few_tokens_bytes(terms + start, i + 1 - start));
        if (!tokens || multiply_few_tokens(terms + start, i + 1 - start, tokens)) return 1;
        start = i + 1;
    }
    return 0;
}

static void keep_lines(matrix *m, int64_t first, int64_t count) {
    m->data = m->transposed ? address(m, 0, first) : address(m, first, 0);
    *(m->transposed ? &m->columns : &m->rows) = count;
}

/* All left operands have the same number of lines. */
EXPORT int ft_products(const term *terms, int64_t count, int few_tokens) {
    int64_t lines = lines_of(&terms->left), runs = parts_of(lines, MOST_ROWS);
    for (int64_t run = 0; run < runs; run++) {
        term own[count];
        int64_t first = lines * run / runs, taken = lines * (run + 1) / runs - first;
        for (int64_t i = 0; i < count; i++) {
            own[i] = terms[i];
            keep_lines(&own[i].left, first, taken);
            if (own[i].is_last) keep_lines(&own[i].out, first, taken);
        }
        if ((few_tokens ? run_for_few_tokens : run_in_int16)(own, count)) return 1;
    }
    return 0;
}
