/* Attention over one page of one KV head, whose layout np_head gives.
 *
 * Keys are stored transposed, so scores and weighted values are both the product in floats.h. A
 * few queries read f16 directly and are bound by memory; many share one conversion to f32. Keys that
 * are stored by token are transposed in that conversion.
 */
#ifndef NP_KERNEL_ATTENTION_H
#define NP_KERNEL_ATTENTION_H

/* A head's keys, or its values. */
typedef struct {
    uint8_t *data;
    int type, size, padded; /* `padded` is the stored width */
    bool by_token;
} half_page;

INLINE half_page keys_of(np_head head) {
    return (half_page){head.data, head.type, head.head_size, np_padded_head(head.head_size), head.by_token};
}

INLINE half_page values_of(np_head head) {
    if (head.viewed) return (half_page){head.data, head.type, head.value_size, np_padded_head(head.head_size), true};
    return (half_page){head.data + np_half_bytes(head.type, head.head_size), head.type, head.value_size,
                       np_padded_head(head.value_size), true};
}

/* Store 32 of a token's dimensions, from `start`; those past the head's size are zeros. */
INLINE void store_block(half_page half, int token, int start, const float *x) {
    int padded = half.padded, count = half.size - start;
    uint8_t *base = half.data;
    int at = half.by_token ? token * padded + start : start * NP_PAGE + token, stride = half.by_token ? 1 : NP_PAGE;
    vf block[PANEL_VECTORS];
    EACH(v, PANEL_VECTORS)
        block[v] = v * LANES < count ? load_some(x + start + v * LANES, count - v * LANES) : (vf){0};
    uint16_t halves[32];
    if (half.type == NP_F16) {
        EACH(v, PANEL_VECTORS) store_f16(halves + v * LANES, block[v]);
        EACH(i, 32) ((uint16_t *)base)[at + i * stride] = halves[i];
        return;
    }
    vi largest = {0};
    EACH(v, PANEL_VECTORS) largest = max_i(largest, (vi)abs_f(block[v]));
    float peak = ((vf)splat_i(max_lanes_i(largest)))[0];
    store_f16(halves, splat(peak / 127));
    ((uint16_t *)(base + padded * NP_PAGE))[start / 32 * NP_PAGE + token] = halves[0];
    EACH(v, PANEL_VECTORS) {
        vi q = peak > 1e-30f && peak < INFINITY ? round_i(block[v] * (127 / peak)) : (vi){0};
        EACH(i, LANES) ((int8_t *)base)[at + (v * LANES + i) * stride] = (int8_t)q[i];
    }
}

static void store_token(np_head head, int token, const float *key, const float *value) {
    half_page keys = keys_of(head), values = values_of(head);
    for (int start = 0; start < keys.size; start += 32) store_block(keys, token, start, key);
    for (int start = 0; start < values.size && !head.viewed; start += 32) store_block(values, token, start, value);
}

/* Four rows of 32 values become 32 rows of four, NP_PAGE apart. */
INLINE void transpose_four(const float *from, float *to) {
    typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
    EACH(i, 8) {
        const four *in = (const four *)from + i;
        four a = in[0], b = in[8], c = in[16], d = in[24], *out = (four *)(to + 4 * i * NP_PAGE);
        four ab = {a[0], b[0], a[1], b[1]}, cd = {c[0], d[0], c[1], d[1]};
        four later_ab = {a[2], b[2], a[3], b[3]}, later_cd = {c[2], d[2], c[3], d[3]};
        out[0] = (four){ab[0], ab[1], cd[0], cd[1]};
        out[NP_PAGE / 4] = (four){ab[2], ab[3], cd[2], cd[3]};
        out[NP_PAGE / 2] = (four){later_ab[0], later_ab[1], later_cd[0], later_cd[1]};
        out[3 * NP_PAGE / 4] = (four){later_ab[2], later_ab[3], later_cd[2], later_cd[3]};
    }
}

/* 32 dimensions from `start` to f32: keys as [dimension][token], values as [token][`width`]. */
INLINE void widen_block(int type, half_page half, bool keys, int start, int width, uintptr_t ahead, float *to) {
    int size = type == NP_F16 ? 2 : 1;
    float scales[NP_PAGE], rows[4 * 32];
    if (type != NP_F16) {
        size_t at = (size_t)(half.padded * NP_PAGE + start / 32 * NP_PAGE * 2);
        widen(NP_F16, half.data + at, NP_PAGE, ahead + at, scales);
    }
    for (int first = 0; first < NP_PAGE; first += 4) {
        EACH(j, 4) {
            int i = first + j; /* a token, or else half of a dimension's tokens */
            const uint8_t *from = half.data + size * (half.by_token ? i * half.padded + start : start * NP_PAGE + 32 * i);
            float *out = !keys ? to + i * width : half.by_token ? rows + 32 * j : to + 32 * i;
            prefetch(ahead + (size_t)(size * (start * NP_PAGE + 32 * i)));
            EACH(v, PANEL_VECTORS) {
                if (type == NP_F16) {
                    store(out + v * LANES, load_f16(from + 2 * v * LANES));
                } else {
                    vf by = half.by_token ? splat(scales[i]) : load(scales + j % 2 * 32 + v * LANES);
                    store(out + v * LANES, to_float(load_i8(from + v * LANES)) * by);
                }
            }
        }
        if (keys && half.by_token) transpose_four(opaque(rows), to + first);
    }
}

/* Run a product whose b is a head's keys or values. A wide head goes in parts that fit the first cache. */
INLINE void product_cached(half_page half, bool keys, int rows, product p, float *scratch) {
    if (half.type == NP_F16 && rows <= 2 * FLOAT_ROWS && keys != half.by_token) {
        product_f16(rows, &p);
        return;
    }
    int padded = np_padded_head(half.size), most = padded <= 128 ? padded : 64;
    for (int start = 0; start < padded; start += most) {
        int count = np_min(most, padded - start);
        for (int i = 0; i < count; i += 32) {
            float *to = scratch + (keys ? i * NP_PAGE : i);
            if (half.type == NP_F16)
                widen_block(NP_F16, half, keys, start + i, count, p.ahead, to);
            else
                widen_block(NP_Q8_0, half, keys, start + i, count, p.ahead, to);
        }
        product some = p;
        some.b = (const uint8_t *)scratch;
        if (keys) {
            some.a += start;
            some.depth = np_min(count, half.size - start);
            some.fresh = start == 0;
        } else {
            some.out += start;
            some.width = some.b_stride = count;
        }
        product_f32(rows, &some);
    }
}

/* Mask one query's scores and raise its peak to theirs, rescaling what it has summed so far. */
INLINE void find_peak(const np_queries *queries, int row, int position, int padded, float *scores) {
    int first = queries->first[row] - position, last = queries->last[row] - position;
    if (queries->softcap > 0)
        for (int i = 0; i < NP_PAGE; i += LANES)
            store(scores + i, queries->softcap * tanh_f(load(scores + i) / queries->softcap));
    for (int i = 0; i < first; i++) scores[i] = -INFINITY;
    for (int i = last + 1; i < NP_PAGE; i++) scores[i] = -INFINITY;

    vf peaks[2] = {load(scores), load(scores + LANES)};
    EACH(i, NP_PAGE / LANES - 2) peaks[i % 2] = max_f(peaks[i % 2], load(scores + (i + 2) * LANES));
    float peak = max_lanes_f(max_f(peaks[0], peaks[1])), before = queries->peak[row];
    if (before == -INFINITY) { /* nothing has been summed */
        queries->peak[row] = peak;
    } else if (peak > before) {
        vf shrink = exp_negative(splat(before - peak));
        float *sums = queries->sums + row * padded;
        for (int i = 0; i < padded; i += LANES) store(sums + i, load(sums + i) * shrink);
        queries->total[row] *= shrink[0];
        queries->peak[row] = peak;
    }
}

/* Turn one query's scores into weights, relative to its peak. */
INLINE void weigh(const np_queries *queries, int row, float *scores) {
    vf total = {0}, shift = splat(queries->peak[row]);
    EACH(i, NP_PAGE / LANES) {
        vf weights = exp_negative(load(scores + i * LANES) - shift);
        store(scores + i * LANES, weights);
        total += weights;
    }
    queries->total[row] += sum_lanes(total);
}

static void attend(const np_queries *queries, np_head head, int position, const uint8_t *next,
                   float *scratch) {
    half_page keys = keys_of(head), values = values_of(head);
    int padded = np_padded_head(values.size), from = 0, to = queries->count;
    while (from < to && queries->last[from] < position) from++;
    while (from < to && queries->first[to - 1] >= position + NP_PAGE) to--;
    if (from == to) return;
    /* Tokens past the last query may be stale, even infinite, so their values are never read. */
    int rows = to - from, filled = np_min(NP_PAGE, queries->last[to - 1] + 1 - position);
    float *scores = scratch + NP_PAGE * keys.padded;

    product_cached(keys, true, rows,
                   (product){queries->q + from * keys.padded, keys.data, scores, keys.padded, NP_PAGE, NP_PAGE,
                             keys.size, NP_PAGE, (uintptr_t)(head.viewed ? next : values.data), true},
                   scratch);
    /* Two loops, so that no row's exponentials wait for a mispredicted branch on its peak. */
    for (int r = 0; r < rows; r++) find_peak(queries, from + r, position, padded, scores + r * NP_PAGE);
    for (int r = 0; r < rows; r++) weigh(queries, from + r, scores + r * NP_PAGE);
    product_cached(values, false, rows,
                   (product){scores, values.data, queries->sums + from * padded, NP_PAGE, values.padded, padded,
                             filled, padded, (uintptr_t)next, false},
                   scratch);
}

INLINE void score_sixteen(int heads, const float *q, int size, const float *keys, int count, float *scores) {
    vf sums[4][16 / LANES] = {{{0}}};
    for (int i = 0; i < size; i++)
        EACH(h, heads) EACH(v, 16 / LANES)
            sums[h][v] = madd(load(keys + i * count + v * LANES), splat(q[h * size + i]), sums[h][v]);
    EACH(h, heads) EACH(v, 16 / LANES) store(scores + v * LANES, load(scores + v * LANES) + activation(NP_RELU, sums[h][v]));
}

static inline void score_keys(const float *q, int heads, int size, const float *keys, int count, float *scores) {
    memset(scores, 0, sizeof(float) * (size_t)count);
    for (int at = 0; at < count; at += 16) {
        int head = 0;
        for (; head + 4 <= heads; head += 4) score_sixteen(4, q + head * size, size, keys + at, count, scores + at);
        for (; head < heads; head++) score_sixteen(1, q + head * size, size, keys + at, count, scores + at);
    }
}

#endif
