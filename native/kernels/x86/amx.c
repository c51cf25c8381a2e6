/* The AVX-512 set, with AMX's tiles for the products of 16 tokens or more with quantized weights.
 *
 * A tile's sums are exact, and tile.h finishes them, so the bits are those of the AVX-512 set.
 * Scaling a sum takes a trip through memory. So in a block of 256, each weight is first multiplied by
 * its group's scale and cut into a high and a low byte, and the whole block is then two sums.
 *
 * Tiles 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights.
 */
#include "kernels/x86/zmm.h"

#include "kernels/tile.h"
#include "kernels/x86/tiles.h"
#include "system.h"

extern const np_kernels np_avx512;

enum { TOKENS = 16, RUNS = 4 }; /* in a tile; of small blocks, summed before any is finished */

typedef int16_t vs VECTOR;
typedef vi tile_sums[TOKENS][PANEL_VECTORS];

typedef struct {
    unpacked ready; /* its operands are the signed weights, or their low bytes */
    union {
        tile_sums runs[RUNS];
        struct {
            vi high[CHUNK / 4][PANEL_VECTORS];
            tile_sums low_sums, high_sums;
        };
    };
} workspace;

_Static_assert(sizeof(workspace) <= NP_MULTIPLY_SCRATCH, "the scratch must hold a chunk");

#define ROW sizeof(vi[PANEL_VECTORS])

INLINE void unpack_bytes(format f, const uint8_t *chunk, int columns, workspace *to) {
    for (size_t s = 0; s < (size_t)(columns / f.group); s++)
        ROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            if (f.block != CHUNK || s == 0) to->ready.deltas[s][v] = delta(f, chunk, s * (size_t)f.group, v);
            if (f.has_minimum) to->ready.minimums[s][v] = minimum(f, chunk, s, v);
            if (f.block == CHUNK) to->ready.scales[s][v][0] = scale(f, chunk, s, v);
        }
    for (size_t g = 0; g < (size_t)columns / 32; g++)
        ROLLED for (int v = 0; v < PANEL_VECTORS; v++) EACH(quad, 8) {
            size_t at = 8 * g + (size_t)quad;
            vu read = codes(f, chunk, g, 4u * (size_t)quad, v);
            if (f.block != CHUNK) {
                to->ready.operands[0][at][v] = (vi)((vb)read - (uint8_t)f.zero_point);
                continue;
            }
            vu by = (vu)to->ready.scales[4 * at / (size_t)f.group][v][0];
            vs both = (vs)((by & 0xFFFF) | by << 16);
            vu even = (vu)(((vs)(read & 0x00FF00FF) - (int16_t)f.zero_point) * both);
            vu odd = (vu)(((vs)(read >> 8 & 0x00FF00FF) - (int16_t)f.zero_point) * both);
            to->ready.operands[0][at][v] = (vi)((even & 0x00FF00FF) | (odd << 8 & 0xFF00FF00));
            to->high[at][v] = (vi)((even >> 8 & 0x00FF00FF) | (odd & 0xFF00FF00));
        }
}

static void sum_large_block(const record *records, workspace *w) {
    ZERO_TILE(0);
    ZERO_TILE(1);
    ZERO_TILE(2);
    ZERO_TILE(3);
    for (int at = 0; at < CHUNK / 4; at += 16) {
        LOAD_TILE(4, records->words + at, sizeof(record));
        LOAD_TILE(6, &w->ready.operands[0][at][0], ROW);
        DOT_UNSIGNED(0, 4, 6);
        LOAD_TILE(7, &w->ready.operands[0][at][1], ROW);
        DOT_UNSIGNED(1, 4, 7);
        LOAD_TILE(6, &w->high[at][0], ROW);
        DOT_SIGNED(2, 4, 6);
        LOAD_TILE(7, &w->high[at][1], ROW);
        DOT_SIGNED(3, 4, 7);
    }
    STORE_TILE(0, &w->low_sums[0][0], ROW);
    STORE_TILE(1, &w->low_sums[0][1], ROW);
    STORE_TILE(2, &w->high_sums[0][0], ROW);
    STORE_TILE(3, &w->high_sums[0][1], ROW);
}

#define SUM_RUN(first, second, tokens, at, sums)          \
    do {                                                  \
        ZERO_TILE(first);                                 \
        ZERO_TILE(second);                                \
        LOAD_TILE(tokens, records->words + (at), sizeof(record)); \
        LOAD_TILE(6, &w->ready.operands[0][at][0], ROW);  \
        DOT_SIGNED(first, tokens, 6);                     \
        LOAD_TILE(7, &w->ready.operands[0][at][1], ROW);  \
        DOT_SIGNED(second, tokens, 7);                    \
        STORE_TILE(first, &(sums)[0][0], ROW);            \
        STORE_TILE(second, &(sums)[0][1], ROW);           \
    } while (0)

/* Runs take the tiles in turn, so that one's sums are stored while the next's are made. */
static void sum_runs(const record *records, int column, int length, int count, workspace *w) {
    for (int run = 0, at = column / 4; run < count; run++, at += length / 4) {
        if (run % 2)
            SUM_RUN(2, 3, 5, at, w->runs[run]);
        else
            SUM_RUN(0, 1, 4, at, w->runs[run]);
    }
}

/* Sixteen tokens and a chunk. The tokens before `first` are already done. */
INLINE void multiply_tile(format f, const record *records, int first, int columns, workspace *w, float *out) {
    tile k = {.f = f, .tokens = 1, .vectors = PANEL_VECTORS, .ready = &w->ready};
    if (f.block == CHUNK) {
        sum_large_block(records, w);
        for (int t = first; t < TOKENS; t++) {
            vi totals[PANEL_VECTORS];
            EACH(v, PANEL_VECTORS) totals[v] = w->low_sums[t][v] + (vi)((vu)w->high_sums[t][v] << 8);
            k.records = records + t;
            finish_large_block(k, totals, out + t * NP_PANEL);
        }
        return;
    }
    for (int column = 0; column < columns; column += RUNS * f.group) {
        int runs = np_min(RUNS, (columns - column) / f.group);
        sum_runs(records, column, f.group, runs, w);
        for (int t = first; t < TOKENS; t++) {
            vf results[TILE_SIZE];
            k.records = records + t;
            load_results(k, out + t * NP_PANEL, results);
            for (int run = 0, at = column; run < runs; run++, at += f.group)
                finish_block(k, (size_t)at / 32, at % 32, w->runs[run][t], results);
            store_results(k, results, out + t * NP_PANEL);
        }
    }
}

INLINE void tiled_gemm(format f, const np_product *p, workspace *w) {
    tile_shapes shapes = {.palette = 1};
    int depth = f.block == CHUNK ? 64 : f.group, lines = np_ceil_div(chunk_bytes(f) / 64, np_ceil_div(p->count, TOKENS));
    for (int t = 0; t < 8; t++) {
        shapes.bytes[t] = (uint16_t)(t / 2 == 2 ? depth : 64);
        shapes.rows[t] = (uint8_t)(t / 2 == 3 ? depth / 4 : TOKENS);
    }
    CONFIGURE_TILES(&shapes);
    for (int stream = 0; stream < p->reading.streams; stream++) {
        const uint8_t *panel = p->panels[stream];
        float *out = p->out + (size_t)stream * p->stride;
        memset(out, 0, sizeof(float) * NP_PANEL * (size_t)p->count);
        for (int c = 0; c * CHUNK < p->input->columns; c++, panel += chunk_bytes(f)) {
            int columns = np_min(CHUNK, p->input->columns - c * CHUNK);
            uintptr_t ahead = (uintptr_t)panel + (size_t)(columns / f.block * f.bytes * NP_PANEL);
            unpack_bytes(f, panel, columns, w);
            for (int done = 0; done < p->count; done += TOKENS) {
                int t = np_min(done, p->count - TOKENS); /* the last tile overlaps the one before */
                ROLLED for (int line = 0; line < lines; line++, ahead += 64) prefetch_far(ahead);
                multiply_tile(f, record_at(p->input, c, p->first + t), done - t, columns, w, out + t * NP_PANEL);
            }
        }
    }
    RELEASE_TILES();
}

#define DEFINE(T) \
    static void gemm_##T(const np_product *p, void *scratch) { tiled_gemm(format_of(NP_##T), p, scratch); }
NP_QUANTIZED(DEFINE)

/* Asked at the first use, since it makes every signal stack of the process larger. */
static bool permitted(void) {
#ifdef NP_EMULATE_VNNI
    return true;
#else
    static int answer; /* 1 for yes and -1 for no */
    if (!__atomic_load_n(&answer, __ATOMIC_ACQUIRE)) __atomic_store_n(&answer, np_permit_tiles() ? 1 : -1, __ATOMIC_RELEASE);
    return __atomic_load_n(&answer, __ATOMIC_ACQUIRE) > 0;
#endif
}

static void multiply(const np_product *p, uint8_t *scratch) {
#define FORM(T) [NP_##T] = gemm_##T,
    static void (*const forms[])(const np_product *, void *) = {NP_QUANTIZED(FORM)};
    int type = held_as(p->input->type);
    if (p->count >= TOKENS && format_of(type).block > 1 && permitted())
        forms[type](p, scratch);
    else
        np_avx512.multiply(p, scratch);
}

const np_kernels *np_amx(void) {
    static np_kernels set;
    if (!set.name) {
        np_kernels own = np_avx512;
        own.name = "amx";
        own.multiply = multiply;
        set = own;
    }
    return &set;
}
