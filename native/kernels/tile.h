/* A register tile of quantized weights times quantized activations. gemv.h decodes the weights in
 * registers, and gemm.h unpacks them first. Both do their arithmetic here, so both give the same bits.
 *
 * A step multiplies a vector of weights (lanes are rows) by a word of four of a token's int8
 * activations. An instruction set supplies:
 *
 *   run_length(f)              columns that it can sum before the sum must be widened
 *   operand(f, codes)          weights ready for a step
 *   store_words(to, q)         LANES activations, as words
 *   correction(f, lane_sums)         where a run's sum starts, if is_corrected(f), to take away f.zero_point
 *   dot_start, dot_step        a dot_sum over a run; load_words fetches four words for the steps
 *   dot_total, dot_add_scaled  the sum as int32; total + that * dot_scale(scale)
 */
#ifndef NP_TILE_H
#define NP_TILE_H

#include "kernels/activations.h"
#include "kernels/blocks.h"

/* With running sums, a tile never clears its sums between runs. It multiplies each by the step from
 * its scale to the next one instead, which gives the same total: Abel's summation by parts.
 * Its operands must then have no zero point, so only the sums of packed weights are corrected. */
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
    vf deltas[16][PANEL_VECTORS], minimums[16][PANEL_VECTORS];
    vi operands[PANEL_VECTORS / TILE_VECTORS][CHUNK / 4][TILE_VECTORS];
} unpacked;

_Static_assert(sizeof(unpacked) <= NP_MULTIPLY_SCRATCH, "the scratch must hold a chunk");
_Static_assert(TILE_TOKENS <= NP_TILE_TOKENS, "a tile may not overrun the padding");

/* What a tile works on. Everything but the pointers and `first` is a compile-time constant. */
typedef struct {
    format f;
    bool packed;         /* weights come from `chunk`; otherwise from `ready` */
    int tokens, vectors; /* the tile's shape */
    const uint8_t *chunk;
    const unpacked *ready;
    int first;           /* its first vector of rows */
    const record *records;
    uintptr_t near, far; /* if packed, what to prefetch during this group */
} tile;

#ifndef FEW_TOKENS
#define FEW_TOKENS 4 /* the most in a tile of packed weights */
#endif

/* Accumulators are [token * vectors + vector]. */
#define TILE_SIZE 16
_Static_assert(TILE_TOKENS * TILE_VECTORS <= TILE_SIZE, "a tile must fit");

/* The bytes of a chunk that stand for 32 columns of a tile's rows. */
INLINE size_t share_bytes(format f, int vectors) { return (size_t)(chunk_bytes(f) / 8 * vectors / PANEL_VECTORS); }

/* Prefetch an eighth of a share. Bursts would stall the core. */
INLINE void prefetch_quad(tile k, int quad) {
    int lines = np_ceil_div((int)share_bytes(k.f, k.vectors), 64);
    EACH(line, lines) if (line * 8 / lines == quad) {
        prefetch(k.near + 64u * (size_t)line);
        prefetch_far(k.far + 64u * (size_t)line);
    }
}

INLINE tile next_share(tile k) {
    k.near += share_bytes(k.f, k.vectors);
    k.far += share_bytes(k.f, k.vectors);
    return k;
}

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
    bool corrected = is_corrected(f) && (k.packed || !RUNNING_SUMS);
    EACH(t, restart ? k.tokens : 0) EACH(v, k.vectors)
        sums[t * k.vectors + v] = dot_start(f, corrected ? k.records[t].corrections[run] : 0);
    EACH(four, run_length(f) / 16) {
        dot_words a[NP_TILE_TOKENS];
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
                prefetch_quad(k, (int)i / 4);
                EACH(v, k.vectors) {
                    vu read = codes(f, k.chunk, g, i, k.first + v);
                    vi w = corrected ? (vi)read : operand(f, read);
                    if (k.tokens > 1) w = held(w);
                    EACH(t, k.tokens) sums[t * k.vectors + v] = dot_step(f, sums[t * k.vectors + v], w, a[t], j, first);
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

/* results += delta * totals + minimums * sums, for the columns from 32 * g + start that share a delta. */
INLINE void finish_block(tile k, size_t g, int start, vi *totals, vf *results) {
    format f = k.f;
#ifdef PAIRED_TOKENS
    if (!k.packed) unpair_totals(totals);
#endif
    EACH(v, k.vectors) {
        vf d = k.packed ? delta(f, k.chunk, 32 * g + (size_t)start, k.first + v)
                        : k.ready->deltas[g * (size_t)(32 / f.group) + (size_t)(start / f.group)][k.first + v];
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

/* The end of a block of 256, whose totals are complete. */
INLINE void finish_large_block(tile k, vi *totals, float *out) {
    vf results[TILE_SIZE];
    load_results(k, out, results);
    finish_block(k, 0, 0, totals, results);
    store_results(k, results, out);
}

INLINE void multiply_small_blocks(tile k, size_t first, size_t end, float *out) {
    vf results[TILE_SIZE];
    if (is_roomy(k)) load_results(k, out, results);
    ROLLED for (size_t g = first; g < end; g++, k = next_share(k)) {
        dot_sum sums[TILE_SIZE];
        vi totals[TILE_SIZE];
        EACH(run, 32 / run_length(k.f)) {
            int start = run * run_length(k.f);
            sum_run(k, g, start, true, sums);
            EACH(t, k.tokens) EACH(v, k.vectors) {
                int i = t * k.vectors + v;
                vi total = dot_total(k.f, sums[i], k.records[t].multiples + run_at(k.f, g, start));
                totals[i] = start % k.f.group ? totals[i] + total : total;
            }
            if ((start + run_length(k.f)) % k.f.group) continue;
            if (!is_roomy(k)) load_results(k, out, results);
            finish_block(k, g, start / k.f.group * k.f.group, totals, results);
            if (!is_roomy(k)) store_results(k, results, out);
        }
    }
    if (is_roomy(k)) store_results(k, results, out);
}

#endif
