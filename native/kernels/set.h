/* Build a kernel set from the primitives of the instruction set that includes this file. */
#include "kernels/elementwise.h"
#include "kernels/floats.h"
#include "kernels/gemm.h"
#include "kernels/gemv.h"
#include "kernels/scan.h"

#include "kernels/attention.h"

/* Each of these is a function of its own, so that the compiler allocates registers for it alone. */
#define DEFINE_GEMV(T, n) \
    static __attribute__((noinline)) void gemv##n##_##T(const np_product *p, void *parts) { gemv(format_of(NP_##T), n, p, parts); }
#if FEW_TOKENS == 4
#define EACH_GEMV(X, T) X(T, 1) X(T, 2) X(T, 3) X(T, 4)
#else
#define EACH_GEMV(X, T) X(T, 1) X(T, 2)
#endif
#define DEFINE(T)                                                                                          \
    EACH_GEMV(DEFINE_GEMV, T)                                                                              \
    static __attribute__((noinline)) void gemm_##T(const np_product *p, void *ready) {                     \
        for (int s = 0; s < p->reading.streams; s++)                                                       \
            gemm(format_of(NP_##T), p->panels[s], p->input, p->first, p->count, p->out + (size_t)s * p->stride, ready); \
    }
NP_QUANTIZED(DEFINE)
#undef DEFINE

static size_t input_bytes(int type, int columns, int tokens) {
    format f = format_of(held_as(type));
    if (f.block == 1)
        return (size_t)np_ceil_div(columns, FLOAT_CHUNK) * (size_t)tokens * FLOAT_CHUNK * sizeof(float);
    return ((size_t)np_ceil_div(columns, CHUNK) * (size_t)tokens + NP_TILE_TOKENS) * sizeof(record);
}

static void prepare(const np_input *input, int token, const float *x) {
    switch (held_as(input->type)) {
#define CASE(T) case NP_##T: prepare_quantized(format_of(NP_##T), input, token, x); break;
        NP_QUANTIZED(CASE)
#undef CASE
    default: prepare_floats(input, token, x);
    }
}

static void multiply(const np_product *p, uint8_t *scratch) {
#define GEMV(T, n) gemv##n##_##T,
#define FORMS(T) [NP_##T] = {gemm_##T, EACH_GEMV(GEMV, T)},
    static void (*const forms[][1 + FEW_TOKENS])(const np_product *, void *) = {NP_QUANTIZED(FORMS)};
    switch (p->input->type) {
#define CASE(T) case NP_##T: multiply_floats(NP_##T, p, (float *)scratch); break;
        CASE(F32) CASE(F16) CASE(BF16)
#undef CASE
    default: /* a few tokens are cut into equal tiles */
        forms[held_as(p->input->type)][p->count > NP_FEW ? 0 : np_ceil_div(p->count, np_ceil_div(p->count, FEW_TOKENS))](p, scratch);
    }
}

static void read_row(int type, const uint8_t *panel, int row, int columns, float *out) {
    switch (held_as(type)) {
#define CASE(T) case NP_##T: read_quantized_row(format_of(NP_##T), panel, row, columns, out); break;
        NP_QUANTIZED(CASE)
#undef CASE
    default: read_float_row(type, panel, row, columns, out);
    }
}

#define KERNEL_SET(set)                                                                                   \
    const np_kernels np_##set = {                                                                         \
        .name = #set, .input_bytes = input_bytes, .prepare = prepare, .multiply = multiply,               \
        .add_bias = add_bias, .add_product = add_product, .dot_f16 = dot_f16, .place = place,             \
        .read_row = read_row, .store = store_token, .attend = attend, .scan = scan, .norm = norm,         \
        .rotate = rotate, .activate = activate, .axpby = axpby, .multiply_add = multiply_add,         \
        .clamp = clamp, .all_finite = all_finite, .find_above = find_above, .read = read_memory,         \
        .score_keys = score_keys};
