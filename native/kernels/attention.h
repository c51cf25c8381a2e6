/* Attention over one page of one KV head, whose layout np_head gives.
 *
 * Keys are stored transposed, so scores and weighted values are both the product in floats.h. A
 * few queries read f16 directly and are bound by memory; many share one conversion to f32.
 */
#ifndef NP_KERNEL_ATTENTION_H
#define NP_KERNEL_ATTENTION_H

INLINE size_t values_offset(np_head head) { return np_head_bytes(head.type, head.head_size) / 2; }

/* Store 32 of a token's dimensions, from `start`; those past the head's size are zeros. */
INLINE void store_block(np_head head, bool keys, int token, int start, const float *x) {
    int padded = np_padded_head(head.head_size), count = head.head_size - start;
    uint8_t *base = head.data + (keys ? 0 : values_offset(head));
    int at = keys ? start * NP_PAGE + token : token * padded + start, stride = keys ? NP_PAGE : 1;
    vf block[PANEL_VECTORS];
    EACH(v, PANEL_VECTORS)
        block[v] = v * LANES < count ? load_some(x + start + v * LANES, count - v * LANES) : (vf){0};
    uint16_t halves[32];
    if (head.type == NP_F16) {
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
    for (int start = 0; start < head.head_size; start += 32) {
        store_block(head, true, token, start, key);
        store_block(head, false, token, start, value);
    }
}

INLINE void widen_q8(const uint8_t *from, bool keys, int padded, uintptr_t ahead, float *to) {
    for (int start = 0; start < padded; start += 32) {
        const uint8_t *halves = from + padded * NP_PAGE + start / 32 * NP_PAGE * 2;
        float scales[NP_PAGE];
        widen(NP_F16, halves, NP_PAGE, ahead + (size_t)(halves - from), scales);
        for (int i = 0; i < 32 * NP_PAGE; i += 32) {
            int at = keys ? start * NP_PAGE + i : i / 32 * padded + start;
            prefetch(ahead + (size_t)(start * NP_PAGE + i));
            EACH(v, PANEL_VECTORS) {
                vf by = keys ? load(scales + i % NP_PAGE + v * LANES) : splat(scales[i / 32]);
                store(to + at + v * LANES, to_float(load_i8(from + at + v * LANES)) * by);
            }
        }
    }
}

/* Run a product whose b is a head's keys or values. */
INLINE void product_cached(np_head head, bool keys, int rows, product p, float *scratch) {
    int padded = np_padded_head(head.head_size);
    if (head.type == NP_F16 && rows <= 2 * FLOAT_ROWS) {
        product_f16(rows, &p);
        return;
    }
    if (head.type == NP_F16)
        widen(NP_F16, p.b, p.depth * p.width, p.ahead, scratch);
    else
        widen_q8(p.b, keys, padded, p.ahead, scratch);
    p.b = (const uint8_t *)scratch;
    product_f32(rows, &p);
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
    int padded = np_padded_head(head.head_size), from = 0, to = queries->count;
    while (from < to && queries->last[from] < position) from++;
    while (from < to && queries->first[to - 1] >= position + NP_PAGE) to--;
    if (from == to) return;
    /* Tokens past the last query may be stale, even infinite, so their values are never read. */
    int rows = to - from, filled = np_min(NP_PAGE, queries->last[to - 1] + 1 - position);
    float *scores = scratch + NP_PAGE * padded;
    const uint8_t *values = head.data + values_offset(head);

    product_cached(head, true, rows,
                   (product){queries->q + from * padded, head.data, scores, padded, NP_PAGE, NP_PAGE,
                             head.head_size, NP_PAGE, (uintptr_t)values, true},
                   scratch);
    /* Two loops, so that no row's exponentials wait for a mispredicted branch on its peak. */
    for (int r = 0; r < rows; r++) find_peak(queries, from + r, position, padded, scores + r * NP_PAGE);
    for (int r = 0; r < rows; r++) weigh(queries, from + r, scores + r * NP_PAGE);
    product_cached(head, false, rows,
                   (product){scores, values, queries->sums + from * padded, NP_PAGE, padded, padded,
                             filled, padded, (uintptr_t)next, false},
                   scratch);
}

#endif
