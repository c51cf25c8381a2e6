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
    NP_MULTIPLY_SCRATCH = 28672, /* bytes */
    NP_STRIP = 32                /* columns of a recurrent state that are updated together */
};

static inline int np_min(int a, int b) { return a < b ? a : b; }
static inline int np_max(int a, int b) { return a > b ? a : b; }
static inline int np_ceil_div(int a, int b) { return (a + b - 1) / b; }

/* Tokens' activations, in the form that one weight type is multiplied with. */
typedef struct {
    uint8_t *data;
    int type, columns, tokens;
} np_input;

/* Panels of one type, as many as `reading` has streams, times some of an input's tokens. Panel i's
 * products go to out + i * stride, as [token - first][NP_PANEL]. */
typedef struct {
    const uint8_t *const *panels;
    np_reading reading;
    const np_input *input;
    int first, count;
    float *out;
    size_t stride;
} np_product;

/* One token's work on a strip of a recurrent state, [key_size][NP_STRIP]. `to` may be `from`. */
typedef struct {
    const float *from;
    float *to;
    const float *q, *k, *v;
    const float *beta; /* NULL without the delta rule */
    int key_size, columns;
    float decay, scale;
} np_update;

/* One KV head's part of a page: keys [dimension][token], then values [token][dimension].
 * As Q8_0, each is int8 and is followed by f16 scales, [dimension / 32][token]. */
typedef struct {
    uint8_t *data;
    int type, head_size, value_size;
    bool by_token; /* the keys are laid out as the values are */
    bool viewed;   /* the values are the start of those keys, and have no room of their own */
} np_head;

static inline int np_padded_head(int size) { return np_ceil_div(size, 32) * 32; }

/* Of a head's keys, or of its values. */
static inline size_t np_half_bytes(int type, int size) {
    return (size_t)np_padded_head(size) / 32 * (type == NP_F16 ? 64 : 34) * NP_PAGE;
}

/* Queries part-way through an online softmax. Rows of q and of sums are padded by np_padded_head. */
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
    void (*multiply)(const np_product *product, uint8_t *scratch);
    /* Add to the first `rows` of each token's products. */
    void (*add_bias)(const float *bias, int rows, int tokens, float *products);
    /* Add an f16 panel of `depth` columns times each token's x. Tokens are `stride` floats apart in x. */
    void (*add_product)(const uint8_t *panel, int depth, const float *x, int stride, int tokens, float *products);
    /* The halves are padded with zeros to a multiple of 32. */
    float (*dot_f16)(const uint16_t *halves, const float *x, int count);
    /* Copy the first `rows` of each token's products to `out`, plus `residual` unless that is NULL. In
     * both, tokens are `stride` floats apart. */
    void (*place)(const float *products, int tokens, int rows, const float *residual, float *out, size_t stride);
    void (*read_row)(int type, const uint8_t *panel, int row, int columns, float *out);

    void (*store)(np_head head, int token, const float *key, const float *value);
    /* Take in the page that starts at `position`. `next` is the head to prefetch. The scratch holds
     * NP_PAGE * (np_padded_head + count) floats. */
    void (*attend)(const np_queries *queries, np_head head, int position, const uint8_t *next,
                   float *scratch);
    /* For each of `count` keys, [size][count], the sum over the heads of max(q . key, 0). The count is a
     * multiple of 16. */
    void (*score_keys)(const float *q, int heads, int size, const float *keys, int count, float *scores);

    void (*scan)(const np_update *update, float *out);

    void (*norm)(const np_norm *norm, const float *x, float *out); /* of one run */
    /* `angles` is `pairs` cosines, then as many sines. */
    void (*rotate)(const float *x, const float *angles, int pairs, bool halves, float *out);
    /* out = function(x), times `factor` unless that is NULL. */
    void (*activate)(int function, const float *x, const float *factor, float *out, int count);
    /* out = a * x + b * y, or a * x where y is NULL. */
    void (*axpby)(float a, const float *x, float b, const float *y, float *out, int count);
    /* out = x * y, plus z unless that is NULL. */
    void (*multiply_add)(const float *x, const float *y, const float *z, float *out, int count);
    void (*clamp)(const float *x, float low, float high, float *out, int count);
    bool (*all_finite)(const float *values, size_t count);
    /* The index of the first value above the floor, or `count`. */
    int (*find_above)(const float *values, int count, float floor);
    /* Read `bytes` in each stream, `apart` bytes apart, and do nothing with them. */
    uint32_t (*read)(const uint8_t *memory, size_t bytes, size_t apart, np_reading reading);
};

#endif
