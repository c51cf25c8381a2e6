/* Quantized weights times quantized activations.
 *
 * One token decodes the weights in registers, and is bound by memory. Several tokens unpack a chunk
 * once, into the first cache, and run a register tile of TILE_TOKENS x TILE_VECTORS over it, bound by
 * integer multiplies. Both are `multiply_tile`, so both give the same bits.
 *
 * A step multiplies a vector of weights (lanes are rows) by a word of four of a token's int8
 * activations. An instruction set supplies:
 *
 *   run_length(f)              columns that it can sum before the sum must be widened
 *   operand(f, codes)          weights ready for a step
 *   store_words(to, q)         LANES activations, as words
 *   seed(f, lane_sums)         where a run's sum starts, if is_seeded(f), to take away f.offset
 *   dot_start, dot_step        a dot_sum over a run; load_words fetches four words for the steps
 *   dot_total, dot_add_scaled  the sum as int32; total + that * dot_scale(scale)
 */
#ifndef NP_QUANTIZED_H
#define NP_QUANTIZED_H

#include "kernels/activations.h"
#include "kernels/blocks.h"

/* With running sums, a tile never clears its sums between runs. It multiplies each by the step from
 * its scale to the next one instead, which gives the same total: Abel's summation by parts.
 * Its operands must then have no offset, so only one token's sums are seeded. */
#ifndef RUNNING_SUMS
#define RUNNING_SUMS false
#endif

/* A set that pairs tokens has its own layout of operands, scales and totals: see arm/i8mm.c. */
#ifdef PAIRED_TOKENS
#define SCALE_FORMS 2
#else
#define SCALE_FORMS 1
#endif

typedef struct {
    vi scales[16][PANEL_VECTORS][SCALE_FORMS];
    vf deltas[8][PANEL_VECTORS], minimums[16][PANEL_VECTORS];
    vi operands[PANEL_VECTORS / TILE_VECTORS][CHUNK / 4][TILE_VECTORS];
} unpacked;

_Static_assert(sizeof(unpacked) <= NP_MULTIPLY_SCRATCH, "the scratch must hold a chunk");
_Static_assert(TILE_TOKENS <= NP_TILE_TOKENS, "a tile may not overrun the padding");

/* A large block is not read in order, so all of it must be on its way before it is started. */
INLINE int look_ahead(format f) { return np_max(LOOK_AHEAD, f.block == CHUNK ? chunk_bytes(f) + 1024 : 0); }

/* Prefetch the share of a chunk that one quad of some vectors is. Bursts of them would stall the core. */
INLINE void prefetch_quad(format f, const uint8_t *chunk, size_t g, int quad, int first, int vectors, int distance) {
    int each_vector = chunk_bytes(f) / 8 / PANEL_VECTORS, lines = np_ceil_div(each_vector * vectors, 64);
    const uint8_t *share = chunk + g * (size_t)(chunk_bytes(f) / 8) + first * each_vector;
    uintptr_t ahead = (uintptr_t)opaque(share) + (size_t)distance;
    EACH(line, lines) if (line * 8 / lines == quad) prefetch(ahead + 64u * (size_t)line);
}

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
        EACH(quad, 8) prefetch_quad(f, chunk, g, quad, 0, PANEL_VECTORS, look_ahead(f));
        _Pragma("GCC unroll 2") for (int v = 0; v < PANEL_VECTORS; v++) {
            vi(*steps)[TILE_VECTORS] = to->operands[v / TILE_VECTORS] + g * 8;
            EACH(quad, 8) steps[quad][v % TILE_VECTORS] = operand(f, codes(f, chunk, g, 4u * (size_t)quad, v));
#ifdef PAIRED_TOKENS
            EACH(i, 4) pair_operands(&steps[2 * i][v % TILE_VECTORS], &steps[2 * i + 1][v % TILE_VECTORS]);
#endif
            if (f.block != CHUNK || g == 0) to->deltas[g][v] = delta(f, chunk, 32 * g, v);
            EACH(i, 32 / f.group) {
                size_t s = g * (size_t)(32 / f.group) + (size_t)i;
                if (f.block == CHUNK) unpack_scale(f, chunk, s, v, to->scales[s][v]);
                if (f.has_minimum) to->minimums[s][v] = minimum(f, chunk, s, v);
            }
        }
    }
}

/* What a tile works on. Everything but the pointers and `first` is a compile-time constant. */
typedef struct {
    format f;
    bool packed;         /* weights come from `chunk`; otherwise from `ready` */
    int tokens, vectors; /* the tile's shape */
    const uint8_t *chunk;
    const unpacked *ready;
    int first;           /* its first vector of rows */
    const record *records;
    int look_ahead;      /* in bytes, if packed */
} tile;

/* Accumulators are [token * vectors + vector]. */
#define TILE_SIZE (TILE_TOKENS * TILE_VECTORS > PANEL_VECTORS ? TILE_TOKENS * TILE_VECTORS : PANEL_VECTORS)

INLINE size_t run_at(format f, size_t g, int start) {
    return g * (size_t)(32 / run_length(f)) + (size_t)(start / run_length(f));
}

/* Where a second set of accumulators has no registers, a plain trip to memory beats spilling. */
INLINE bool is_roomy(tile k) { return 2 * k.tokens * k.vectors + 4 <= REGISTERS; }

/* Add to the sums the run of columns that starts at 32 * g + start. */
INLINE void sum_run(tile k, size_t g, int start, bool restart, dot_sum *sums) {
    format f = k.f;
    /* A word that two runs share is read again, rather than held and spilled. */
    if (k.packed) __asm__ volatile("" : "+r"(k.chunk));
    size_t run = run_at(f, g, start), first_step = g * 8 + (size_t)start / 4;
    bool seeded = is_seeded(f) && (k.packed || !RUNNING_SUMS);
    EACH(t, restart ? k.tokens : 0) EACH(v, k.vectors)
        sums[t * k.vectors + v] = dot_start(f, seeded ? k.records[t].seeds[run] : 0);
    EACH(four, run_length(f) / 16) {
        dot_words a[TILE_TOKENS];
        EACH(t, k.tokens) a[t] = load_words(k.records[t].words + first_step + 4 * four);
        const vi(*ready)[TILE_VECTORS] =
            k.packed ? NULL : k.ready->operands[k.first / TILE_VECTORS] + first_step + 4 * four;
#ifdef PAIRED_TOKENS
        if (!k.packed) {
            paired_steps(sums, ready, a);
            continue;
        }
#endif
        EACH(j, 4) {
            bool first = restart && four + j == 0;
            if (k.packed) {
                size_t i = (size_t)(start + (4 * four + j) * 4);
                prefetch_quad(f, k.chunk, g, (int)i / 4, k.first, k.vectors, k.look_ahead);
                EACH(v, k.vectors) {
                    vu w = codes(f, k.chunk, g, i, k.first + v);
                    sums[v] = dot_step(f, sums[v], seeded ? (vi)w : operand(f, w), a[0], j, first);
                }
            } else {
                vi w[TILE_VECTORS];
                EACH(v, k.vectors) w[v] = held(ready[j][v]);
                EACH(t, k.tokens) EACH(v, k.vectors)
                    sums[t * k.vectors + v] = dot_step(f, sums[t * k.vectors + v], w[v], a[t], j, first);
            }
        }
    }
}

/* Add 32 columns, each run times its integer scale, to a 256-value block's totals. */
INLINE void add_scaled_group(tile k, size_t g, dot_sum *sums, vi *totals) {
    format f = k.f;
    EACH(run, 32 / run_length(f)) {
        sum_run(k, g, run * run_length(f), k.packed || !RUNNING_SUMS, sums);
        size_t s = g * (size_t)(32 / f.group) + (size_t)(run * run_length(f) / f.group);
        EACH(v, k.vectors) {
            vi by[SCALE_FORMS];
            EACH(form, SCALE_FORMS)
                by[form] = k.packed ? dot_scale(f, scale(f, k.chunk, s, k.first + v))
                                    : k.ready->scales[s][k.first + v][form];
            EACH(t, k.tokens) {
                int i = t * k.vectors + v;
                const int32_t *multiples = k.records[t].multiples + run_at(f, g, run * run_length(f));
                totals[i] = dot_add_scaled(f, totals[i], sums[i], multiples, by[t % SCALE_FORMS]);
            }
        }
        if (!is_roomy(k)) __asm__ volatile("" ::: "memory");
    }
}

/* results += delta * totals + minimums * sums, for the block that starts at column 32 * g. */
INLINE void finish_block(tile k, size_t g, vi *totals, vf *results) {
    format f = k.f;
#ifdef PAIRED_TOKENS
    if (!k.packed) unpair_totals(totals);
#endif
    EACH(v, k.vectors) {
        vf d = k.packed ? delta(f, k.chunk, 32 * g, k.first + v) : k.ready->deltas[g][k.first + v];
        EACH(t, k.tokens) {
            int i = t * k.vectors + v;
            results[i] = madd(to_float(totals[i]), d * k.records[t].deltas[g], results[i]);
        }
    }
    EACH(i, f.has_minimum ? f.block / f.group : 0) {
        size_t s = g + (size_t)i;
        EACH(v, k.vectors) {
            vf m = k.packed ? minimum(f, k.chunk, s, k.first + v) : k.ready->minimums[s][k.first + v];
            EACH(t, k.tokens) results[t * k.vectors + v] = madd(m, splat(k.records[t].sums[s]), results[t * k.vectors + v]);
        }
    }
}

INLINE void load_results(tile k, const float *out, vf *results) {
    EACH(t, k.tokens) EACH(v, k.vectors) results[t * k.vectors + v] = load(out + t * NP_PANEL + v * LANES);
}

INLINE void store_results(tile k, const vf *results, float *out) {
    EACH(t, k.tokens) EACH(v, k.vectors) store(out + t * NP_PANEL + v * LANES, results[t * k.vectors + v]);
}

INLINE void multiply_large_block(tile k, float *out) {
    vi storage[TILE_SIZE], *totals = is_roomy(k) ? storage : opaque(storage);
    dot_sum sums[TILE_SIZE];
    EACH(i, k.tokens * k.vectors) {
        totals[i] = (vi){0};
        sums[i] = dot_start(k.f, 0);
    }
    if (k.packed) {
        EACH(g, 8) add_scaled_group(k, (size_t)g, sums, totals); /* unrolled, the shifts are constants */
    } else {
        _Pragma("GCC unroll 1") for (size_t g = 0; g < 8; g++) add_scaled_group(k, g, sums, totals);
    }
    if (k.packed) __asm__ volatile("" : "+r"(k.chunk)); /* read the scales again, rather than spill them */
    vf results[TILE_SIZE];
    load_results(k, out, results);
    finish_block(k, 0, totals, results);
    store_results(k, results, out);
}

INLINE void multiply_small_blocks(tile k, size_t first, size_t end, float *out) {
    vf results[TILE_SIZE];
    if (is_roomy(k)) load_results(k, out, results);
    _Pragma("GCC unroll 1") for (size_t g = first; g < end; g++) {
        dot_sum sums[TILE_SIZE];
        vi totals[TILE_SIZE];
        EACH(run, 32 / run_length(k.f)) {
            int start = run * run_length(k.f);
            sum_run(k, g, start, true, sums);
            EACH(t, k.tokens) EACH(v, k.vectors) {
                int i = t * k.vectors + v;
                vi total = dot_total(k.f, sums[i], k.records[t].multiples + run_at(k.f, g, start));
                totals[i] = run ? totals[i] + total : total;
            }
        }
        if (!is_roomy(k)) load_results(k, out, results);
        finish_block(k, g, totals, results);
        if (!is_roomy(k)) store_results(k, results, out);
    }
    if (is_roomy(k)) store_results(k, results, out);
}

INLINE void multiply_tile(tile k, int columns, float *out) {
    if (k.f.block == CHUNK)
        multiply_large_block(k, out);
    else
        multiply_small_blocks(k, 0, (size_t)columns / 32, out);
}

INLINE void multiply_one(format f, const uint8_t *panel, const np_input *input, int token,
                         float *restrict out) {
    EACH(v, PANEL_VECTORS) store(out + v * LANES, (vf){0});
    for (int c = 0; c * CHUNK < input->columns; c++, panel += chunk_bytes(f)) {
        const record *records = record_at(input, c, token);
        _Pragma("GCC unroll 1") for (int v = 0; v < PANEL_VECTORS; v += DECODE_VECTORS)
            multiply_tile((tile){f, true, 1, DECODE_VECTORS, panel, NULL, v, records, look_ahead(f)},
                          np_min(CHUNK, input->columns - c * CHUNK), out + v * LANES);
    }
}

/* As `multiply_one`, for two panels of small blocks, a block of each in turn. */
INLINE void multiply_pair(format f, const uint8_t *const panels[2], const np_input *input, int token,
                          float *restrict out) {
    EACH(v, 2 * PANEL_VECTORS) store(out + v * LANES, (vf){0});
    for (int c = 0; c * CHUNK < input->columns; c++) {
        const record *records = record_at(input, c, token);
        size_t blocks = (size_t)np_min(CHUNK, input->columns - c * CHUNK) / 32;
        _Pragma("GCC unroll 1") for (size_t i = 0; i < 2 * blocks; i++) {
            const uint8_t *chunk = panels[i % 2] + (size_t)c * (size_t)chunk_bytes(f);
            multiply_small_blocks((tile){f, true, 1, PANEL_VECTORS, chunk, NULL, 0, records, 1024}, i / 2,
                                  i / 2 + 1, out + i % 2 * NP_PANEL);
        }
    }
}

INLINE void multiply_many(format f, const uint8_t *panel, const np_input *input, int first, int count,
                          float *restrict out, unpacked *restrict ready) {
    memset(out, 0, sizeof(float) * NP_PANEL * (size_t)(np_ceil_div(count, TILE_TOKENS) * TILE_TOKENS));
    for (int c = 0; c * CHUNK < input->columns; c++, panel += chunk_bytes(f)) {
        int columns = np_min(CHUNK, input->columns - c * CHUNK);
        unpack(f, panel, columns, ready);
        for (int t = 0; t < count; t += TILE_TOKENS) {
            const record *records = record_at(input, c, first + t);
            _Pragma("GCC unroll 1") for (int v = 0; v < PANEL_VECTORS; v += TILE_VECTORS)
                multiply_tile((tile){f, false, TILE_TOKENS, TILE_VECTORS, NULL, ready, v, records, 0},
                              columns, out + t * NP_PANEL + v * LANES);
        }
    }
}

#endif
