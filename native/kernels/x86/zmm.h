/* The primitives of AVX-512 with VNNI. */
#ifdef NP_EMULATE_VNNI
#include "kernels/x86/emulation.h"
#else
#include <immintrin.h>
#endif

#define LANES 16
#define REGISTERS 32
#define TILE_TOKENS 6
#define TILE_VECTORS 2
#define DECODE_VECTORS 2
#define FLOAT_VECTORS 2
#include "kernels/vectors.h"

#define I(x) ((__m512i)(x))

INLINE vf madd(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf max_f(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vi max_i(vi a, vi b) { return (vi)_mm512_max_epi32(I(a), I(b)); }
INLINE vi round_i(vf x) { return (vi)_mm512_cvtps_epi32(x); }
INLINE float sum_lanes(vf x) { return _mm512_reduce_add_ps(x); }
INLINE float max_lanes_f(vf x) { return _mm512_reduce_max_ps(x); }
INLINE int32_t max_lanes_i(vi x) { return _mm512_reduce_max_epi32(I(x)); }

INLINE vf load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vu load_u16(const void *from) { return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE vi load_i8(const void *from) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE void store_f16(void *to, vf x) { _mm256_storeu_si256(to, _mm512_cvtps_ph(x, 0)); }

INLINE vb look_up(const void *table, vb indices) {
    return (vb)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), I(indices));
}

INLINE void store_words(void *to, vi q) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8(I(q))); }
INLINE int32_t sum_lanes_i(vi x) { return _mm512_reduce_add_epi32(I(x)); }
INLINE vi dpbusd(vi sum, vi w, vi words) { return (vi)_mm512_dpbusd_epi32(I(sum), I(w), I(words)); }

#include "kernels/x86/vnni.h"
