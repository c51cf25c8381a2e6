/* The part of tile.h's interface for sets that multiply signed bytes by signed bytes. */
#ifndef RUNNING_SUMS
INLINE bool is_corrected(format f) { return (void)f, false; }
INLINE int32_t correction(format f, vi sums) { return (void)f, (void)sums, 0; }
#endif
INLINE vi dot_scale(format f, vi scale) { return (void)f, scale; }

INLINE vi operand(format f, vu codes) {
    return is_wide(f) ? (vi)(codes ^ 0x80808080) : (vi)((vb)codes - (uint8_t)f.zero_point);
}

INLINE vi dot_add_scaled(format f, vi total, dot_sum sum, const int32_t *multiples, vi scale) {
    return total + dot_total(f, sum, multiples) * scale;
}
