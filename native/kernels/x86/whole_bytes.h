/* Activations for whole-byte weights on AVX2, made small enough to be summed in 16 bits.
 *
 * A run is 16 columns. Each 16-bit lane sums a set of eight of them:
 *
 *     columns   0 1 2 3   4 5 6 7   8 9 . .   . . . .
 *     set       a a b b   a a b b   a a b b   a a b b
 *
 * No weight is above 128 in size. So a lane's sum fits if the set's activations add up to at most
 * 255 in size, and vpmaddubsw does not saturate if no two neighbours add up to more than 128. Each
 * set has the finest step that allows both. That step is a whole multiple of the block's delta, and
 * the vpmaddwd that widens the lanes applies the multiple. An outlier then coarsens only its own set,
 * so a model's activations lose less than they do with one step for 32 columns.
 */
#ifndef NP_WHOLE_BYTES_H
#define NP_WHOLE_BYTES_H

#define SET_TOTAL 248.0f /* rounding adds up to 4 */
#define SWAP_NEIGHBOURS 0xB1
#define SWAP_SETS 0x4E

/* The largest multiple for which a block's total fits in 32 bits, with the weights' own scales. */
INLINE float most_multiples(format f) { return f.block == 32 ? 16384 : 64; }

/* Of 32 columns, a quad of the first run and the same quad of the second. */
INLINE vf load_quads(const float *x, int quad) {
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(x + 4 * quad)),
                                _mm_loadu_ps(x + 16 + 4 * quad), 1);
}

/* 127 times the finest step of each lane's set. Compared as integers, a NaN is the largest. */
INLINE vi set_ranges(const float *x) {
    vi largest = {0};
    vf total = {0};
    EACH(quad, 4) {
        vf values = load_quads(x, quad), pairs = values + _mm256_permute_ps(values, SWAP_NEIGHBOURS);
        largest = max_i(largest, max_i((vi)abs_f(values), (vi)abs_f(pairs)));
        total += abs_f(values);
    }
    total += _mm256_permute_ps(total, SWAP_NEIGHBOURS);
    largest = max_i(largest, (vi)_mm256_shuffle_epi32(I(largest), SWAP_NEIGHBOURS));
    return max_i(largest, (vi)(total * (127 / SET_TOTAL)));
}

/* For a block with one step: a peak whose step lets every set's sum fit, with room for rounding. It is
 * seldom above the true peak, since a set's activations may average 47 of the 127 levels or more. */
INLINE vi heaviest_set(format f, const float *x) {
    int size = run_length(f) / 2, most = (INT16_MAX / f.reach - size / 2) / size * size;
    vi largest = {0};
    for (int at = 0; at < f.block; at += run_length(f)) {
        vf total = {0};
        EACH(i, run_length(f) / LANES) total += abs_f(load(x + at + i * LANES));
        total += _mm256_permute_ps(total, SWAP_NEIGHBOURS);
        largest = max_i(largest, (vi)(total + _mm256_permute2f128_ps(total, total, 1)));
    }
    return (vi)((vf)largest * (127.0f / (float)most));
}

INLINE void store_by_run(int32_t *to, __m256i x) {
    to[0] = _mm256_cvtsi256_si32(x);
    to[1] = _mm256_extract_epi32(x, 4);
}

/* Quantize a block, and return its delta. Each run gets two 16-bit corrections and two multiples. */
INLINE float quantize_by_sets(format f, const float *x, int32_t *words, int32_t *corrections, int32_t *multiples) {
    vi ranges[8], largest = {0};
    EACH(g, f.block / 32) largest = max_i(largest, ranges[g] = set_ranges(x + 32 * g));
    float peak = ((vf)splat_i(max_lanes_i(largest)))[0], delta = peak * (1 / (127 * most_multiples(f)));
    bool usable = peak > 1e-28f && peak < INFINITY;
    vf scale = splat(usable ? most_multiples(f) / peak : 0);
    EACH(g, f.block / 32) {
        vf multiple = _mm256_ceil_ps((vf)ranges[g] * scale);
        multiple = _mm256_min_ps(max_f(multiple, splat(1)), splat(most_multiples(f)));
        vf inverse = 127 * scale / multiple;
        __m256i q[4];
        EACH(quad, 4) q[quad] = I(round_i(load_quads(x + 32 * g, quad) * inverse));
        __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
        _mm256_storeu_si256((__m256i *)(words + 8 * g), bytes);

        __m256i added = _mm256_maddubs_epi16(_mm256_set1_epi8((char)f.zero_point), bytes);
        added = _mm256_add_epi16(added, _mm256_shuffle_epi32(added, SWAP_NEIGHBOURS));
        added = _mm256_add_epi16(added, _mm256_shuffle_epi32(added, SWAP_SETS));
        store_by_run(corrections + 2 * g, _mm256_sub_epi16(_mm256_setzero_si256(), added));
        __m256i whole = _mm256_shuffle_epi32(I(round_i(multiple)), 0x08);
        store_by_run(multiples + 2 * g, _mm256_packs_epi32(whole, whole));
    }
    return delta;
}

#endif
