/* A kernel set. A kernel allocates nothing, schedules nothing and knows no model.
 *
 * Every kernel gives a token the same bits whatever other tokens it is computed with.
 */
#ifndef NP_KERNELS_H
#define NP_KERNELS_H

#include <stdbool.h>

#include "api.h"

enum {
    NP_TILE_TOKENS = 8,          /* `multiply` rounds its token count up by less than this */
    NP_MULTIPLY_SCRATCH = 28672  /* bytes */
};

static inline int np_min(int a, int b) { return a < b ? a : b; }
static inline int np_max(int a, int b) { return a > b ? a : b; }
static inline int np_ceil_div(int a, int b) { return (a + b - 1) / b; }

/* Tokens' activations, in the form that one weight type is multiplied with. */
typedef struct {
    uint8_t *data;
    int type, columns, tokens;
} np_input;

/* One KV head's part of a page: keys [dimension][token], then values [token][dimension].
 * As Q8_0, each is int8 and is followed by f16 scales, [dimension / 32][token]. */
typedef struct {
    uint8_t *data;
    int type, head_size;
} np_head;

static inline int np_padded_head(int head_size) { return np_ceil_div(head_size, 32) * 32; }

static inline size_t np_head_bytes(int type, int head_size) {
    return (size_t)np_padded_head(head_size) / 32 * (type == NP_F16 ? 64 : 34) * NP_PAGE * 2;
}

/* Queries part-way through an online softmax. Rows of q and sums are np_padded_head wide. */
typedef struct {
    int count;
    const float *q;          /* already scaled */
    const int *first, *last; /* the positions of the keys that each sees; neither ever falls */
    float softcap;
    float *peak, *total;     /* the largest score so far, and the sum of exp(score - peak) */
    float *sums;             /* the sum of exp(score - peak) * value */
} np_queries;

struct np_kernels {
    const char *name;

    size_t (*input_bytes)(int type, int columns, int tokens);
    void (*prepare)(const np_input *input, int token, const float *x);
    /* out[token - first][NP_PANEL] = the panel's rows times each token's activations. */
    void (*multiply)(const uint8_t *panel, const np_input *input, int first, int count, float *out,
                     uint8_t *scratch);
    /* Whether one token is quicker through `multiply_pair`, which gives out[2][NP_PANEL]. Its panels
     * should each go on from where the last call's ended, as two long streams. */
    bool (*prefers_pairs)(int type);
    void (*multiply_pair)(const uint8_t *const panels[2], const np_input *input, int token, float *out);
    /* Copy the first `rows` of each token's products to `out`, plus `residual` unless that is NULL. In
     * both, tokens are `stride` floats apart. */
    void (*place)(const float *products, int tokens, int rows, const float *residual, float *out, size_t stride);
    void (*read_row)(int type, const uint8_t *panel, int row, int columns, float *out);

    void (*store)(np_head head, int token, const float *key, const float *value);
    /* Take in the page that starts at `position`. `next` is the head to prefetch. The scratch holds
     * NP_PAGE * (np_padded_head + count) floats. */
    void (*attend)(const np_queries *queries, np_head head, int position, const uint8_t *next,
                   float *scratch);

    void (*rms_norm)(const float *x, const float *weight, float eps, float *out, int count);
    /* `angles` is `pairs` cosines, then as many sines. */
    void (*rotate)(const float *x, const float *angles, int pairs, bool halves, float *out);
    /* out = function(x), times `factor` unless that is NULL. */
    void (*activate)(int function, const float *x, const float *factor, float *out, int count);
    /* out = a * x + b * y, or a * x where y is NULL. */
    void (*combine)(float a, const float *x, float b, const float *y, float *out, int count);
    bool (*copy_finite)(const float *from, float *to, size_t count);
    /* The index of the first value above the floor, or `count`. */
    int (*find_above)(const float *values, int count, float floor);
    /* Read `bytes` at each of `streams` places, `apart` bytes apart, and do nothing with them. */
    uint32_t (*read)(const uint8_t *memory, size_t bytes, int streams, size_t apart, size_t look_ahead);
};

#endif
