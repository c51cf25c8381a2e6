/* A few tokens times quantized weights, which are decoded in registers. It should take the longer of
 * the reading and the arithmetic, not their sum.
 *
 * The work is cut into parts: one stream's panel, some of its rows, and up to FEW_TOKENS tokens. Each
 * part takes 64 columns in turn. So every stream moves on by about a kilobyte at a time, and the
 * processor's own prefetcher sees them all.
 */
#ifndef NP_GEMV_H
#define NP_GEMV_H

#include "kernels/tile.h"

#ifndef UNROLLS_GEMV
#define UNROLLS_GEMV true
#endif

#define MOST_PARTS (NP_STREAMS * ((NP_FEW + FEW_TOKENS - 1) / FEW_TOKENS) * (PANEL_VECTORS / TILE_VECTORS))

typedef struct {
    const uint8_t *chunk;
    const record *records;
    float *out;
    uintptr_t near, far;
    int first;
    vi totals[FEW_TOKENS * 2];
} part;

_Static_assert(MOST_PARTS * sizeof(part) <= NP_MULTIPLY_SCRATCH, "the scratch must hold the parts");

/* How far to move a prefetch's address for each byte that is read. One that is not wanted costs less
 * than a branch around it, and stays on the parts, which are in the first cache. */
typedef struct {
    size_t near, far;
} pace;

INLINE uintptr_t first_prefetch(format f, const uint8_t *from, int distance, const part *idle) {
    /* A large block is not read in order, so all of it must be on its way before it is started. */
    return distance ? (uintptr_t)from + (size_t)(distance + (f.block == CHUNK ? chunk_bytes(f) : 0)) : (uintptr_t)idle;
}

static __attribute__((noinline)) part *cut_into_parts(const np_product *p, int tokens, int vectors, part *parts) {
    format f = format_of(held_as(p->input->type));
    part *next = parts;
    for (int stream = 0; stream < p->reading.streams; stream++)
        for (int t = 0; t < p->count; t += tokens) {
            float *out = p->out + (size_t)stream * p->stride + t * NP_PANEL;
            memset(out, 0, sizeof(float) * NP_PANEL * (size_t)tokens);
            for (int v = 0; v < PANEL_VECTORS; v += vectors, next++) {
                const uint8_t *share = p->panels[stream] + 2 * share_bytes(f, v);
                next->chunk = p->panels[stream];
                next->records = record_at(p->input, 0, p->first + t);
                next->out = out + v * LANES;
                next->near = first_prefetch(f, share, p->reading.near, parts);
                next->far = first_prefetch(f, share, p->reading.far, parts);
                next->first = v;
                EACH(i, FEW_TOKENS * 2) next->totals[i] = (vi){0};
            }
        }
    return next;
}

INLINE tile tile_of(tile k, const part *p) {
    k.chunk = p->chunk;
    k.records = p->records;
    k.first = k.vectors == PANEL_VECTORS ? 0 : p->first;
    k.near = p->near;
    k.far = p->far;
    return k;
}

INLINE void move_on(format f, part *p, pace by, size_t groups) {
    p->near += by.near * groups * share_bytes(f, PANEL_VECTORS);
    p->far += by.far * groups * share_bytes(f, PANEL_VECTORS);
}

/* Groups g and g + 1 of a block of 256. */
INLINE void add_two_groups(tile shape, size_t g, part *p, const part *end, pace by) {
    ROLLED for (; p < end; p++) {
        tile k = tile_of(shape, p);
        vi held_totals[TILE_SIZE], *totals = is_roomy(k) ? held_totals : opaque(p->totals);
        dot_sum sums[TILE_SIZE];
        if (is_roomy(k)) EACH(i, k.tokens * k.vectors) totals[i] = p->totals[i];
        add_scaled_group(k, g, sums, totals);
        add_scaled_group(next_share(k), g + 1, sums, totals);
        if (is_roomy(k)) EACH(i, k.tokens * k.vectors) p->totals[i] = totals[i];
        move_on(k.f, p, by, 2);
    }
}

INLINE void gemv(format f, int tokens, const np_product *job, part *restrict parts) {
    tile k = {.f = f, .packed = true, .tokens = tokens, .vectors = tokens <= 2 ? DECODE_VECTORS : TILE_VECTORS};
    const part *end = cut_into_parts(job, tokens, k.vectors, parts);
    pace by = {job->reading.near != 0, job->reading.far != 0};
    for (int left = job->input->columns; left > 0; left -= CHUNK) {
        if (f.block == CHUNK) {
            /* Unrolled, the shifts are constants. More tokens share them, so those stay quick to compile. */
            if (tokens == 1 && UNROLLS_GEMV)
                EACH(pair, 4) add_two_groups(k, 2 * (size_t)pair, parts, end, by);
            else
                ROLLED for (size_t pair = 0; pair < 4; pair++) add_two_groups(k, 2 * pair, parts, end, by);
        } else {
            size_t groups = (size_t)np_min(CHUNK, left) / 32;
            ROLLED for (size_t g = 0; g < groups; g += 2) ROLLED for (part *p = parts; p < end; p++) {
                multiply_small_blocks(tile_of(k, p), g, g + 2 < groups ? g + 2 : groups, p->out);
                move_on(f, p, by, 2);
            }
        }
        ROLLED for (part *p = parts; p < end; p++) {
            if (f.block == CHUNK) {
                finish_large_block(tile_of(k, p), p->totals, p->out);
                EACH(i, k.tokens * k.vectors) p->totals[i] = (vi){0};
            }
            if (left > CHUNK) {
                p->chunk += chunk_bytes(f);
                p->records += job->input->tokens;
            }
        }
    }
}

#endif
