/* Build a kernel set from the primitives of the instruction set that includes this file. */
#include "kernels/elementwise.h"
#include "kernels/floats.h"
#include "kernels/quantized.h"

#include "kernels/attention.h"

/* Each of these is a function of its own, so that the compiler allocates registers for it alone. */
#define DEFINE(T)                                                                                  \
    static __attribute__((noinline)) void one_##T(const uint8_t *panel, const np_input *input,     \
                                                  int token, float *out) {                         \
        multiply_one(format_of(NP_##T), panel, input, token, out);                                 \
    }                                                                                              \
    static __attribute__((noinline)) void many_##T(const uint8_t *panel, const np_input *input,    \
                                                   int first, int count, float *out, void *ready) { \
        multiply_many(format_of(NP_##T), panel, input, first, count, out, ready);                  \
    }
NP_QUANTIZED(DEFINE)
#undef DEFINE

static size_t input_bytes(int type, int columns, int tokens) {
    format f = format_of(type);
    if (f.block == 1)
        return (size_t)np_ceil_div(columns, FLOAT_CHUNK) * (size_t)tokens * FLOAT_CHUNK * sizeof(float);
    return ((size_t)np_ceil_div(columns, CHUNK) * (size_t)tokens + NP_TILE_TOKENS) * sizeof(record);
}

static void prepare(const np_input *input, int token, const float *x) {
    switch (input->type) {
#define CASE(T) case NP_##T: prepare_quantized(format_of(NP_##T), input, token, x); break;
        NP_QUANTIZED(CASE)
#undef CASE
    default: prepare_floats(input, token, x);
    }
}

static void multiply(const uint8_t *panel, const np_input *input, int first, int count, float *out,
                     uint8_t *scratch) {
    switch (input->type) {
#define CASE(T)                                                  \
    case NP_##T:                                                 \
        if (count == 1)                                          \
            one_##T(panel, input, first, out);                   \
        else                                                     \
            many_##T(panel, input, first, count, out, scratch);  \
        break;
        NP_QUANTIZED(CASE)
#undef CASE
#define CASE(T) \
    case NP_##T: multiply_floats(NP_##T, panel, input, first, count, out, (float *)scratch); break;
        CASE(F32) CASE(F16) CASE(BF16)
#undef CASE
    }
}

#ifndef READS_PAIRS
#define READS_PAIRS false
#endif

static bool prefers_pairs(int type) { return READS_PAIRS && (type == NP_Q8_0 || format_of(type).block == 1); }

static void pair(const uint8_t *const panels[2], const np_input *input, int token, float *out) {
    if (!READS_PAIRS) return;
    switch (input->type) {
    case NP_Q8_0: multiply_pair(format_of(NP_Q8_0), panels, input, token, out); break;
#define CASE(T) case NP_##T: multiply_float_pair(NP_##T, panels, input, token, out); break;
        CASE(F32) CASE(F16) CASE(BF16)
#undef CASE
    }
}

static void read_row(int type, const uint8_t *panel, int row, int columns, float *out) {
    switch (type) {
#define CASE(T) case NP_##T: read_quantized_row(format_of(NP_##T), panel, row, columns, out); break;
        NP_QUANTIZED(CASE)
#undef CASE
    default: read_float_row(type, panel, row, columns, out);
    }
}

#define KERNEL_SET(set)                                                                       \
    const np_kernels np_##set = {#set, input_bytes, prepare, multiply, prefers_pairs, pair,   \
                                 place, read_row, store_token, attend, rms_norm, rotate,      \
                                 activate, combine, copy_finite, find_above, read_memory};
