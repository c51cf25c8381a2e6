/* The layout of each block type. An encoder takes a span of 256 values: one block of a K type, or
   eight blocks of another. It writes their bytes, and the values that those stand for. */
#include "quantize.h"

#include <math.h>
#include <string.h>

#include "search.h"

enum { LONGEST_ENCODING = 8 * 34 };

/* Stores the nearest half-precision number, and returns its value. */
static float put_half(uint8_t *out, float value) {
    const float size = fabsf(value);
    float rounded = INFINITY;
    uint32_t bits = 0x7C00;
    if (size < 65520) {
        const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
        const float units = rintf(ldexpf(size, 10 - exponent));
        rounded = ldexpf(units, exponent - 10);
        bits = ((uint32_t)(exponent + 14) << 10) + (uint32_t)units;
    }
    out[0] = (uint8_t)bits, out[1] = (uint8_t)(bits >> 8 | (signbit(value) ? 0x80 : 0));
    return copysignf(rounded, value);
}

static int clamped(float value, int lowest, int highest) {
    return value > (float)highest ? highest : value > (float)lowest ? (int)rintf(value) : lowest;
}

/* | step | 32 signed bytes |. With 255 levels, a search gains next to nothing. */
static void encode_q8_0(const span *in, uint8_t *out, float *stored) {
    const float *x = in->x;
    for (int block = 0; block < SPAN / 32; block++, x += 32, stored += 32, out += 34) {
        float peak = 0;
        for (int i = 0; i < 32; i++) peak = fabsf(x[i]) > peak ? fabsf(x[i]) : peak;
        const float exact = peak / 127, per_step = exact > 1e-30f ? 1 / exact : 0;
        const float step = put_half(out, exact);
        for (int i = 0; i < 32; i++) {
            const int level = (int)(x[i] * per_step + copysignf(0.49999997f, x[i]));
            out[2 + i] = (uint8_t)level, stored[i] = step * (float)level;
        }
    }
}

/* | step | base, if any | the 32 fifth bits, if any | 16 bytes: level i low, level i + 16 high | */
static void encode_small(const span *in, uint8_t *out, float *stored, int bits, bool based) {
    const int count = 1 << bits, lowest = based ? 0 : -count / 2;
    const int fifths = based ? 4 : 2, nibbles = fifths + (bits == 5 ? 4 : 0), bytes = nibbles + 16;
    for (int at = 0; at < SPAN; at += LANES * 32) {
        groups g;
        uint8_t levels[LANES * 32];
        load_groups(&g, in, at, 32, lowest, lowest + count - 1);
        lines line = based ? fit_affine(&g, QUICK, true) : fit_symmetric(&g, QUICK);
        for (int lane = 0; lane < LANES; lane++) {
            line.step[lane] = put_half(out + lane * bytes, line.step[lane]);
            if (based) line.base[lane] = put_half(out + lane * bytes + 2, line.base[lane]);
        }
        round_to(&g, line, levels, stored + at);
        for (const uint8_t *q = levels; q < levels + LANES * 32; q += 32, out += bytes) {
            for (int i = 0; i < 16; i++) out[nibbles + i] = (q[i] & 15) | (q[i + 16] & 15) << 4;
            for (int i = 0; bits == 5 && i < 32; i++) out[fifths + i / 8] |= q[i] >> 4 << i % 8;
        }
    }
}

/* A K type stores each group's line as whole multiples of a line that the block shares. */
typedef struct {
    int lowest, highest; /* the range of a multiple */
    float step, base;
} units;

/* Tries the multiples around each fitted line, for rounding a line moves its best levels too. */
static lines nearest_multiples(const groups *g, lines fitted, units unit, int *steps, int *bases) {
    const int reach = unit.base != 0;
    lanes step = {0}, base = {0}, least = {INFINITY, INFINITY, INFINITY, INFINITY};
    lines best = {0};
    for (int lane = 0; lane < LANES; lane++) {
        step[lane] = clamped(fitted.step[lane] / unit.step, unit.lowest, unit.highest);
        if (reach) base[lane] = clamped(fitted.base[lane] / unit.base, unit.lowest, unit.highest);
    }
    for (int up = -1; up <= 1; up++) {
        for (int across = -reach; across <= reach; across++) {
            const lanes s = step + (float)up, b = base + (float)across;
            const lanes error = misfit(g, (lines){.step = s * unit.step, .base = b * unit.base});
            for (int lane = 0; lane < LANES; lane++) {
                const bool fits = s[lane] >= unit.lowest && s[lane] <= unit.highest &&
                                  b[lane] >= unit.lowest && b[lane] <= unit.highest;
                if (fits && error[lane] < least[lane]) {
                    least[lane] = error[lane];
                    best.step[lane] = s[lane], best.base[lane] = b[lane];
                }
            }
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        steps[lane] = (int)best.step[lane], bases[lane] = (int)best.base[lane];
    }
    return (lines){.step = best.step * unit.step, .base = best.base * unit.base};
}

/* | step | -base | 12 bytes: 6-bit multiples of both, for 8 groups of 32 |
   | if 5 bits, 32 bytes: bit g of byte i is the fifth of level i in group g |
   | 4 x 32 bytes: an even group low, the next one high | */
static void encode_affine_k(const span *in, uint8_t *out, float *stored, int bits) {
    enum { GROUPS = 8, SETS = GROUPS / LANES, SET = SPAN / SETS };
    groups g[SETS];
    lines fitted[SETS];
    float step = 0, depth = 0;
    for (int set = 0; set < SETS; set++) {
        load_groups(&g[set], in, set * SET, 32, 0, (1 << bits) - 1);
        fitted[set] = fit_affine(&g[set], THOROUGH, false);
        for (int lane = 0; lane < LANES; lane++) {
            step = fmaxf(step, fitted[set].step[lane]);
            depth = fmaxf(depth, -fitted[set].base[lane]);
        }
    }
    const units unit = {
        .highest = 63, .step = put_half(out, step / 63), .base = -put_half(out + 2, depth / 63)};
    int s[GROUPS], b[GROUPS];
    uint8_t q[SPAN];
    for (int set = 0; set < SETS; set++) {
        const int first = set * LANES;
        const lines line = nearest_multiples(&g[set], fitted[set], unit, s + first, b + first);
        round_to(&g[set], line, q + set * SET, stored + set * SET);
    }
    for (int i = 0; i < 4; i++) {
        out[4 + i] = (uint8_t)(s[i] | s[i + 4] >> 4 << 6);
        out[8 + i] = (uint8_t)(b[i] | b[i + 4] >> 4 << 6);
        out[12 + i] = (uint8_t)((s[i + 4] & 15) | (b[i + 4] & 15) << 4);
    }
    uint8_t *fifths = out + 16, *nibbles = fifths + (bits == 5 ? 32 : 0);
    for (int group = 0; group < GROUPS; group++) {
        for (int i = 0; i < 32; i++) {
            nibbles[group / 2 * 32 + i] |= (q[group * 32 + i] & 15) << group % 2 * 4;
            if (bits == 5) fifths[i] |= q[group * 32 + i] >> 4 << group;
        }
    }
}

/* | 2 x 64 bytes of low nibbles | 2 x 32 bytes of top bit pairs | 16 signed multiples | step |
   Each half holds four runs of 32 levels. Runs 0 and 1 have the low nibbles of its 64 bytes. */
static void encode_q6_k(const span *in, uint8_t *out, float *stored) {
    enum { GROUPS = 16, SETS = GROUPS / LANES, SET = SPAN / SETS };
    groups g[SETS];
    lines fitted[SETS];
    float peak = 0;
    for (int set = 0; set < SETS; set++) {
        load_groups(&g[set], in, set * SET, 16, -32, 31);
        fitted[set] = fit_symmetric(&g[set], THOROUGH);
        for (int lane = 0; lane < LANES; lane++) {
            if (fabsf(fitted[set].step[lane]) > fabsf(peak)) peak = fitted[set].step[lane];
        }
    }
    const units unit = {.lowest = -128, .highest = 127, .step = put_half(out + 208, peak / -128)};
    uint8_t q[SPAN];
    for (int set = 0; set < SETS; set++) {
        int steps[LANES], bases[LANES];
        const lines line = nearest_multiples(&g[set], fitted[set], unit, steps, bases);
        round_to(&g[set], line, q + set * SET, stored + set * SET);
        for (int i = 0; i < LANES; i++) out[192 + set * LANES + i] = (uint8_t)steps[i];
    }
    for (int half = 0; half < 2; half++) {
        for (int run = 0; run < 4; run++) {
            for (int i = 0; i < 32; i++) {
                const uint8_t level = q[half * 128 + run * 32 + i];
                out[half * 64 + run % 2 * 32 + i] |= (level & 15) << run / 2 * 4;
                out[128 + half * 32 + i] |= level >> 4 << run * 2;
            }
        }
    }
}

static void encode_q4_0(const span *in, uint8_t *o, float *s) { encode_small(in, o, s, 4, false); }
static void encode_q5_0(const span *in, uint8_t *o, float *s) { encode_small(in, o, s, 5, false); }
static void encode_q5_1(const span *in, uint8_t *o, float *s) { encode_small(in, o, s, 5, true); }
static void encode_q4_k(const span *in, uint8_t *o, float *s) { encode_affine_k(in, o, s, 4); }
static void encode_q5_k(const span *in, uint8_t *o, float *s) { encode_affine_k(in, o, s, 5); }

/* By GGUF's number for the type. An encoder finds its output zeroed. */
static const struct {
    void (*encode)(const span *in, uint8_t *out, float *stored);
    size_t span_bytes;
} encoders[] = {
    [2] = {encode_q4_0, 8 * 18}, [6] = {encode_q5_0, 8 * 22}, [7] = {encode_q5_1, 8 * 24},
    [8] = {encode_q8_0, 8 * 34}, [12] = {encode_q4_k, 144},   [13] = {encode_q5_k, 176},
    [14] = {encode_q6_k, 210},
};

static void add_energy(np_energy *energy, const float *x, const float *stored) {
    double signal[LANES] = {0}, kept[LANES] = {0}, noise[LANES] = {0};
    for (int at = 0; at < SPAN; at += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            const double a = x[at + lane], b = stored[at + lane];
            signal[lane] += a * a, kept[lane] += b * b, noise[lane] += (a - b) * (a - b);
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        energy->signal += signal[lane], energy->stored += kept[lane], energy->noise += noise[lane];
    }
}

__attribute__((visibility("default"))) int np_quantize(int type, const float *values, size_t count,
                                                       const float *importance, size_t columns,
                                                       uint8_t *out, np_energy *energy) {
    if ((size_t)type >= sizeof encoders / sizeof *encoders || !encoders[type].encode) return 0;
    for (size_t at = 0; at < count; at += SPAN) {
        const size_t taken = count - at < SPAN ? count - at : SPAN;
        const size_t bytes = encoders[type].span_bytes * taken / SPAN;
        span in = {0};
        float stored[SPAN];
        uint8_t encoded[LONGEST_ENCODING] = {0};
        memcpy(in.x, values + at, taken * sizeof(float));
        for (size_t i = 0; i < SPAN; i += 32) {
            memcpy(in.importance + i, importance + (at + i) % columns, 32 * sizeof(float));
        }
        encoders[type].encode(&in, encoded, stored);
        add_energy(energy, in.x, stored);
        memcpy(out, encoded, bytes);
        out += bytes;
    }
    return 1;
}
