/* What the three NEON sets share. */
#include <arm_neon.h>

#define LANES 4
#define REGISTERS 32
#define FLOAT_VECTORS 4
#include "kernels/vectors.h"

INLINE vf madd(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf max_f(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE vi max_i(vi a, vi b) { return vmaxq_s32(a, b); }
INLINE vi round_i(vf x) { return vcvtnq_s32_f32(x); }
INLINE float sum_lanes(vf x) { return vaddvq_f32(x); }
INLINE float max_lanes_f(vf x) { return vmaxvq_f32(x); }
INLINE int32_t max_lanes_i(vi x) { return vmaxvq_s32(x); }

INLINE vf load_f16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE vu load_u16(const void *from) { return vmovl_u16(vld1_u16(from)); }
INLINE void store_f16(void *to, vf x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
INLINE vb look_up(const void *table, vb indices) { return vqtbl1q_u8(vld1q_u8(table), indices); }

INLINE vi load_i8(const void *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vld1_dup_s32(from)))));
}

INLINE void store_words(int32_t *to, vi q) {
    int16x4_t shorts = vmovn_s32(q);
    vst1_lane_s32(to, vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
}
