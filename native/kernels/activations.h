/* Activations rounded to int8, in the blocks of the weight type that they will be multiplied with.
 *
 * Here a run, which tile.h describes, is a whole group. Only x86/whole_bytes.h has shorter ones.
 */
#ifndef NP_ACTIVATIONS_H
#define NP_ACTIVATIONS_H

#include "kernels/blocks.h"

/* A token's activations for one chunk. An input is [chunk][token], so a tile reads one stream. */
typedef struct {
    int32_t corrections[16]; /* by run */
    union {
        float sums[16];        /* by group, if it has a minimum: the sum of the dequantized activations */
        int32_t multiples[16]; /* by run: see x86/whole_bytes.h */
    };
    float deltas[8]; /* by block */
    int32_t words[CHUNK / 4];
} record;

INLINE record *record_at(const np_input *input, int chunk, int token) {
    return (record *)input->data + (size_t)chunk * (size_t)input->tokens + (size_t)token;
}

INLINE void quantize_block(format f, const float *x, record *to, int column) {
#ifdef NP_WHOLE_BYTES_H
    if (is_wide(f)) {
        to->deltas[column / f.block] =
            quantize_by_sets(f, x, to->words + column / 4, to->corrections + column / 16, to->multiples + column / 16);
        return;
    }
#endif
    float crossed[CHUNK];
    if (is_crossed(f)) {
        for (size_t at = 0; at < CHUNK; at += 32) EACH(place, 32) crossed[at + (size_t)place] = x[at + crossed_column((size_t)place)];
        x = crossed;
    }
    /* Compared as integers, a NaN is the largest, so it reaches the delta and then the logits. */
    vi largest = {0};
    for (int i = 0; i < f.block; i += LANES) largest = max_i(largest, (vi)abs_f(load(x + i)));
#ifdef NP_WHOLE_BYTES_H
    if (f.reach * 127 * run_length(f) / 2 > INT16_MAX) largest = max_i(largest, heaviest_set(f, x));
#endif
    float peak = ((vf)splat_i(max_lanes_i(largest)))[0], step = peak * (1.0f / 127);
    bool usable = peak > 1e-30f && peak < INFINITY;
    vf inverse = splat(usable ? 127 / peak : 0);
    to->deltas[column / f.block] = step;
    for (int at = 0; at < f.block; at += f.group) {
        vi sums = {0};
        EACH(i, f.group / LANES) {
            vi q = usable ? round_i(load(x + at + i * LANES) * inverse) : (vi){0};
            store_words(to->words + (column + at + i * LANES) / 4, q);
            sums += q;
        }
        if (is_corrected(f)) to->corrections[(column + at) / f.group] = correction(f, sums);
        if (f.has_minimum) to->sums[(column + at) / f.group] = step * sum_lanes(to_float(sums));
    }
}

INLINE void prepare_quantized(format f, const np_input *input, int token, const float *x) {
    for (int column = 0; column < input->columns; column += f.block)
        quantize_block(f, x + column, record_at(input, column / CHUNK, token), column % CHUNK);
    if (token == input->tokens - 1 && token > 0) /* the last tile reads past the last token */
        memset(record_at(input, np_ceil_div(input->columns, CHUNK), 0), 0, NP_TILE_TOKENS * sizeof(record));
}

#endif
