/* No branch and no subnormal arithmetic, so that the loop is vectorized and runs at one speed. */
#include <string.h>

#include "quantize.h"

__attribute__((visibility("default"))) void np_widen(const uint16_t *halves, size_t count,
                                                     float *out) {
    for (size_t i = 0; i < count; i++) {
        const int32_t size = halves[i] & 0x7FFF;
        const float scaled = (float)size * 0x1p-24f;
        uint32_t subnormal;
        memcpy(&subnormal, &scaled, sizeof subnormal);
        const uint32_t is_subnormal = -(uint32_t)(size < 0x400);
        const uint32_t is_top = -(uint32_t)(size >= 0x7C00);
        const uint32_t normal = (((uint32_t)size << 13) + (112 << 23)) | (is_top & 0x7F800000);
        const uint32_t sign = (uint32_t)(halves[i] & 0x8000) << 16;
        const uint32_t bits = sign | (subnormal & is_subnormal) | (normal & ~is_subnormal);
        memcpy(out + i, &bits, sizeof bits);
    }
}
