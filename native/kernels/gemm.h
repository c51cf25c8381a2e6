/* Many tokens times quantized weights, which is bound by integer multiplies.
 *
 * A chunk is unpacked once, into the first cache, and tiles of TILE_TOKENS x TILE_VECTORS run over it.
 * Each tile first prefetches its share of the next chunk, so that unpacking never waits for memory.
 */
#ifndef NP_GEMM_H
#define NP_GEMM_H

#include "kernels/tile.h"

INLINE void unpack_scale(format f, const uint8_t *chunk, size_t s, int v, vi *to) {
    vi by = scale(f, chunk, s, v);
    if (RUNNING_SUMS && s + 1 < (size_t)(CHUNK / f.group)) by -= scale(f, chunk, s + 1, v);
    *to = dot_scale(f, by);
#ifdef PAIRED_TOKENS
    pair_scales(to);
#endif
}

INLINE void unpack(format f, const uint8_t *chunk, int columns, unpacked *to) {
    for (size_t g = 0; g < (size_t)columns / 32; g++) {
        _Pragma("GCC unroll 2") for (int v = 0; v < PANEL_VECTORS; v++) {
            vi(*steps)[TILE_VECTORS] = to->operands[v / TILE_VECTORS] + g * 8;
            EACH(quad, 8) steps[quad][v % TILE_VECTORS] = operand(f, codes(f, chunk, g, 4u * (size_t)quad, v));
#ifdef PAIRED_TOKENS
            EACH(i, 4) pair_operands(&steps[2 * i][v % TILE_VECTORS], &steps[2 * i + 1][v % TILE_VECTORS]);
#endif
            EACH(i, 32 / f.group) {
                size_t s = g * (size_t)(32 / f.group) + (size_t)i;
                if (f.block != CHUNK || s == 0) to->deltas[s][v] = delta(f, chunk, s * (size_t)f.group, v);
                if (f.block == CHUNK) unpack_scale(f, chunk, s, v, to->scales[s][v]);
                if (f.has_minimum) to->minimums[s][v] = minimum(f, chunk, s, v);
            }
        }
    }
}

INLINE void multiply_unpacked(tile k, int columns, float *out) {
    if (k.f.block != CHUNK) {
        multiply_small_blocks(k, 0, (size_t)columns / 32, out);
        return;
    }
    vi storage[TILE_SIZE], *totals = is_roomy(k) ? storage : opaque(storage);
    dot_sum sums[TILE_SIZE];
    EACH(i, k.tokens * k.vectors) {
        totals[i] = (vi){0};
        sums[i] = dot_start(k.f, 0);
    }
    ROLLED for (size_t g = 0; g < 8; g++) add_scaled_group(k, g, sums, totals);
    finish_large_block(k, totals, out);
}

INLINE void gemm(format f, const uint8_t *panel, const np_input *input, int first, int count, float *restrict out,
                 unpacked *restrict ready) {
    int tiles = np_ceil_div(count, TILE_TOKENS), lines = np_ceil_div(chunk_bytes(f) / 64, tiles * (PANEL_VECTORS / TILE_VECTORS));
    memset(out, 0, sizeof(float) * NP_PANEL * TILE_TOKENS * (size_t)tiles);
    for (int c = 0; c * CHUNK < input->columns; c++, panel += chunk_bytes(f)) {
        int columns = np_min(CHUNK, input->columns - c * CHUNK);
        uintptr_t ahead = (uintptr_t)panel + (size_t)(columns / f.block * f.bytes * NP_PANEL);
        unpack(f, panel, columns, ready);
        for (int t = 0; t < count; t += TILE_TOKENS)
            ROLLED for (int v = 0; v < PANEL_VECTORS; v += TILE_VECTORS) {
                ROLLED for (int line = 0; line < lines; line++, ahead += 64) prefetch_far(ahead);
                multiply_unpacked((tile){.f = f, .tokens = TILE_TOKENS, .vectors = TILE_VECTORS, .ready = ready,
                                         .first = v, .records = record_at(input, c, first + t)},
                                  columns, out + t * NP_PANEL + v * LANES);
            }
    }
}

#endif
