/* The part of tile.h's interface for vpdpbusd. It takes unsigned weights, so each run's sum starts from
 * minus what the codes' zero point adds. */
typedef vi dot_sum;
typedef const int32_t *dot_words;

INLINE int run_length(format f) { return f.group; }
INLINE bool is_corrected(format f) { return f.zero_point; }
INLINE vi operand(format f, vu codes) { return (void)f, (vi)codes; }
INLINE int32_t correction(format f, vi sums) { return -f.zero_point * sum_lanes_i(sums); }
INLINE dot_words load_words(const int32_t *from) { return from; }
INLINE dot_sum dot_start(format f, int32_t start) { return (void)f, splat_i(start); }

INLINE dot_sum dot_step(format f, dot_sum sum, vi w, dot_words words, int index, bool first) {
    (void)f, (void)first;
    return dpbusd(sum, w, splat_i(words[index]));
}

INLINE vi dot_total(format f, dot_sum sum, const int32_t *multiples) { return (void)f, (void)multiples, sum; }
INLINE vi dot_scale(format f, vi scale) { return (void)f, scale; }

INLINE vi dot_add_scaled(format f, vi total, dot_sum sum, const int32_t *multiples, vi scale) {
    return total + dot_total(f, sum, multiples) * scale;
}
