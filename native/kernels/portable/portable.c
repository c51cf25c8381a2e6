/* Plain C on the compiler's generic vectors, for any little-endian CPU. */
#define LANES 4
#define REGISTERS 16
#define TILE_TOKENS 2
#define TILE_VECTORS 2
#define DECODE_VECTORS 2
#define FEW_TOKENS 2
#define UNROLLS_GEMV false
#define FLOAT_VECTORS 2
#include "kernels/vectors.h"

typedef int16_t vs VECTOR;
typedef uint16_t vus VECTOR;

INLINE vf madd(vf a, vf b, vf c) { return a * b + c; }
INLINE vf max_f(vf a, vf b) { return choose(a > b, a, b); }
INLINE vi max_i(vi a, vi b) { return (vi)choose(a > b, (vf)a, (vf)b); }
INLINE vi round_i(vf x) { return (vi)(x + 0x1.8p23f) - 0x4B400000; }
INLINE float sum_lanes(vf x) { return (x[0] + x[1]) + (x[2] + x[3]); }
INLINE int32_t max_lanes_i(vi x) { return np_max(np_max(x[0], x[1]), np_max(x[2], x[3])); }

INLINE float max_lanes_f(vf x) {
    x = max_f(x, (vf){x[2], x[3], x[0], x[1]});
    return x[0] > x[1] ? x[0] : x[1];
}

INLINE vu load_u16(const void *from) {
    const uint16_t *x = from;
    return (vu){x[0], x[1], x[2], x[3]};
}

INLINE vi load_i8(const void *from) {
    const int8_t *x = from;
    return (vi){x[0], x[1], x[2], x[3]};
}

INLINE vf load_f16(const void *from) {
    vu half = load_u16(from);
    vi size = (vi)(half & 0x7FFF);
    vi normal = (size << 13) + 0x38000000 + ((size >= 0x7C00) & 0x38000000);
    vf value = choose(size < 0x400, to_float(size) * 0x1p-24f, (vf)normal);
    return (vf)((vu)value | (half & 0x8000) << 16);
}

INLINE void store_f16(void *to, vf x) {
    vu size = (vu)abs_f(x);
    vu normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13; /* ties go to even */
    vu small = (vu)(abs_f(x) + 0.5f) - 0x3F000000;
    vf half = choose(size < 0x38800000, (vf)small, (vf)normal);
    half = choose(size >= 0x477FF000, (vf)(((size > 0x7F800000) & 0x200) | 0x7C00), half);
    EACH(i, LANES) ((uint16_t *)to)[i] = (uint16_t)(((vu)half | ((vu)x >> 16 & 0x8000))[i]);
}

static __attribute__((noinline)) vb look_up(const uint8_t *table, vb indices) {
    EACH(i, 4 * LANES) indices[i] = table[indices[i]];
    return indices;
}

typedef vi dot_sum;
typedef const int32_t *dot_words;

INLINE void store_words(void *to, vi q) {
    EACH(i, LANES) ((int8_t *)to)[i] = (int8_t)q[i];
}

INLINE int run_length(format f) { return f.group; }
INLINE dot_words load_words(const int32_t *from) { return from; }
INLINE dot_sum dot_start(format f, int32_t start) { return (void)f, (void)start, (vi){0}; }
INLINE vi dot_total(format f, dot_sum sum, const int32_t *multiples) { return (void)f, (void)multiples, sum; }

/* Two products of bytes fit in 16 bits, since no activation is -128. */
INLINE dot_sum dot_step(format f, dot_sum sum, vi w, dot_words words, int index, bool first) {
    (void)f, (void)first;
    vi a = splat_i(words[index]);
    vs pairs = ((vs)((vus)w << 8) >> 8) * ((vs)((vus)a << 8) >> 8) + ((vs)w >> 8) * ((vs)a >> 8);
    return sum + ((vi)((vu)pairs << 16) >> 16) + ((vi)pairs >> 16);
}

#include "kernels/signed_bytes.h"

#include "kernels/set.h"
KERNEL_SET(portable)
