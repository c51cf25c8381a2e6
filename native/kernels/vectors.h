/* Vector types for one instruction set, which defines LANES first.
 *
 * The kernels are written once, on these types and on a few primitives that each set supplies:
 *
 *   madd(a, b, c), max_f(a, b), max_i(a, b), round_i(x)      lane by lane
 *   sum_lanes(x), max_lanes_f(x), max_lanes_i(x)             across lanes
 *   load_f16(p), store_f16(p, x), load_u16(p), load_i8(p)    LANES narrow values
 *   look_up(table, indices)                                  bytes from a table of 16
 *   the integer dot products that tile.h describes
 */
#ifndef NP_VECTORS_H
#define NP_VECTORS_H

#include <math.h>
#include <string.h>

#include "kernels/formats.h"
#include "kernels/kernels.h"

#define VECTOR __attribute__((vector_size(4 * LANES)))
typedef float vf VECTOR;
typedef int32_t vi VECTOR;
typedef uint32_t vu VECTOR;
typedef uint8_t vb VECTOR;

#define PANEL_VECTORS (NP_PANEL / LANES)

/* Takes an integer, since it may point past the buffer, which is harmless only for a prefetch. */
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }

INLINE void prefetch_far(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); } /* second cache */

INLINE void prefetch_ahead(np_reading reading, const uint8_t *from, int lines) {
    if (reading.near) EACH(line, lines) prefetch((uintptr_t)from + (size_t)reading.near + 64u * (unsigned)line);
    if (reading.far) EACH(line, lines) prefetch_far((uintptr_t)from + (size_t)reading.far + 64u * (unsigned)line);
}

/* The same pointer, which the compiler can no longer see through. It then adds constant offsets to
 * it as they are, and leaves in memory what it points to. */
INLINE void *opaque(const void *pointer) {
    __asm__("" : "+r"(pointer));
    return (void *)pointer;
}

/* The same vector, which the compiler must now hold rather than load again for each use. */
INLINE vi held(vi x) {
#ifdef VECTOR_REGISTER
    __asm__("" : VECTOR_REGISTER(x));
#endif
    return x;
}

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_i(int32_t x) { return x + (vi){0}; }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf abs_f(vf x) { return (vf)((vi)x & 0x7FFFFFFF); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

typedef float unaligned VECTOR __attribute__((aligned(1), may_alias));

INLINE vf load(const void *from) { return *(const unaligned *)from; }
INLINE void store(void *to, vf x) { *(unaligned *)to = x; }

/* These take up to LANES values. A short load is padded with zeros. */
INLINE vf load_some(const float *from, int count) {
    if (count >= LANES) return load(from);
    float some[LANES] = {0};
    memcpy(some, from, sizeof(float) * (size_t)count);
    return load(some);
}

INLINE void store_some(float *to, vf x, int count) {
    if (count >= LANES) {
        store(to, x);
    } else {
        float some[LANES];
        store(some, x);
        memcpy(to, some, sizeof(float) * (size_t)count);
    }
}

#endif
