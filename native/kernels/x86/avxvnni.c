/* AVX2 with VNNI, as on Intel's desktops and laptops since Alder Lake. Twelve sums cover the latency of
 * vpdpbusd on two ports, and leave registers for two vectors of weights and a word of activations. */
#ifdef NP_EMULATE_VNNI
#include "kernels/x86/emulation.h"
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#else
#include <immintrin.h>
#endif

#define TILE_TOKENS 6
#include "kernels/x86/ymm.h"

INLINE __m128 add_as_ints(__m128 a, __m128 b) { return (__m128)_mm_add_epi32((__m128i)a, (__m128i)b); }
INLINE int32_t sum_lanes_i(vi x) { FOLD(add_as_ints, x); return _mm_cvtsi128_si32((__m128i)y); }
INLINE vi dpbusd(vi sum, vi w, vi words) { return (vi)_mm256_dpbusd_avx_epi32(I(sum), I(w), I(words)); }

#include "kernels/x86/vnni.h"

#include "kernels/set.h"
KERNEL_SET(avxvnni)
