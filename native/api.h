/* What Python calls. cffi reads this file, less the lines that start with a hash.
 *
 * Nothing here checks a size, an offset or an id: the graph ops and the engine do that first.
 */
#ifndef NP_API_H
#define NP_API_H

#include <stddef.h>
#include <stdint.h>

#include "include/nopal_op.h"

#pragma GCC visibility push(default)

enum {
    NP_PANEL = 32, /* rows of a weight matrix that are stored and multiplied together */
    NP_PAGE = 64,  /* tokens in a page of the KV cache */
    NP_SPAN = 256  /* keys whose softmax is taken together; spans are merged in order */
};

/* Tensor types, by their GGUF numbers. */
enum {
    NP_F32 = 0, NP_F16 = 1, NP_Q4_0 = 2, NP_Q4_1 = 3, NP_Q5_0 = 6, NP_Q5_1 = 7, NP_Q8_0 = 8,
    NP_Q2_K = 10, NP_Q3_K = 11, NP_Q4_K = 12, NP_Q5_K = 13, NP_Q6_K = 14, NP_IQ4_NL = 20,
    NP_IQ4_XS = 23, NP_BF16 = 30
};

/* ---- Kernel sets, best first ---- */

typedef struct np_kernels np_kernels;

const np_kernels *np_kernels_at(int index); /* NULL past the last that this CPU runs */
const char *np_kernels_name(const np_kernels *kernels);

/* ---- Memory and threads ---- */

/* Zeroed, 64-byte aligned, and with a guard page at either end. NULL on failure. */
void *np_allocate(size_t bytes);
void np_release(void *memory, size_t bytes);

typedef struct np_pool np_pool;

np_pool *np_pool_create(int threads); /* counts the caller; NULL on failure */
void np_pool_destroy(np_pool *pool);

/* ---- Weights ---- */

/* The size of one packed panel, or 0 for a type that has no kernel. */
size_t np_panel_bytes(int type, int columns);

/* Interleave GGUF rows into zeroed panels. */
void np_pack(int type, const uint8_t *source, int rows, int columns, uint8_t *panels);

/* ---- Programs ---- */

enum {
    NP_EMBED, NP_LINEAR, NP_RMS_NORM, NP_ANGLES, NP_ROTATE, NP_ATTEND, NP_ACTIVATE, NP_ADD,
    NP_MUL, NP_SCALE, NP_CUSTOM
};
enum { NP_IDENTITY, NP_SILU, NP_GELU, NP_GELU_TANH, NP_RELU, NP_TANH, NP_SIGMOID };

/* A value's rows in the workspace. A tail value has rows only for the wanted tokens. */
typedef struct {
    size_t offset; /* in floats, for each row */
    int32_t width; /* 0 for no value */
    int32_t tail;
} np_slot;

typedef struct {
    const uint8_t *panels;
    const float *bias; /* or NULL */
    int32_t type, rows;
    np_slot out;
} np_matrix;

/* One stage.
 *
 * LINEAR multiplies in[0], normalized first if there is a `norm`, by each matrix. With a
 * `function`, there are two and out = function(first) * second; otherwise each has its own `out`.
 * in[1], if present, is added to the result.
 * ANGLES makes the cosines and then the sines that ROTATE takes as in[1].
 * ATTEND takes q, k and v, and with angles as in[3] it rotates q and k itself.
 */
typedef struct {
    int32_t kind;
    int32_t tail; /* only the wanted tokens need this op's result */
    np_slot in[4], out;
    np_matrix matrices[3];
    int32_t matrix_count;
    int32_t function;
    const float *norm;
    int32_t norm_width;
    float eps;
    float factor; /* SCALE's factor, ANGLES' magnitude, ATTEND's scale */
    const float *frequencies, *long_frequencies;
    int32_t long_after;
    int32_t halves; /* RoPE pairs are (i, i + width / 2) */
    int32_t head_size, window;
    float softcap;
    size_t cache_offset; /* of this op's keys and values in each page */
    nopal_op *custom;    /* NULL for one that Python runs */
    const float *const *constants;
    const int64_t *constant_sizes;
    int32_t constant_count;
} np_op;

typedef struct {
    const np_kernels *kernels;
    const np_op *ops;
    int32_t op_count;
    int32_t kv_type;     /* NP_F16 or NP_Q8_0 */
    size_t floats[2];    /* in each row of the workspace: ordinary values, then tail values */
    double *seconds;     /* NULL, or each op's total time */
} np_program;

typedef struct {
    const int32_t *ids;
    int32_t tokens;
    int32_t wanted;   /* how many of the last tokens need the outputs */
    int32_t position; /* of the first token */
    int32_t length;   /* of the whole sequence, which picks the RoPE frequencies */
    uint8_t *const *pages;
    uint8_t *workspace;
} np_step;

size_t np_cache_bytes(int kv_type, int kv_heads, int head_size); /* one ATTEND's, in a page */
size_t np_workspace_bytes(const np_program *program, const np_step *step, int threads);

/* Where a value's row for one of the step's tokens is. */
float *np_row(const np_program *program, const np_step *step, const np_slot *slot, int token);

/* Run ops from `first`, and return the index of the first that was not run: the end, an op for
 * Python, or the next one after `seconds`, which lets the caller see signals and cancellation. */
int np_run(const np_program *program, const np_step *step, np_pool *pool, int first, double seconds);

/* ---- Logits ---- */

/* Copy floats, and return whether all of them are finite. */
int np_copy_finite(const np_kernels *kernels, const float *from, float *to, size_t count);

/* The indices of the k largest values, largest first; of equals, the lower index. 1 <= k <= count. */
void np_top_k(const np_kernels *kernels, const float *values, int count, int k, int32_t *indices);

/* ---- Measurement ---- */

/* Bytes a second, in one pass over some megabytes. Each thread reads `streams` places in turn, and
 * prefetches `look_ahead` bytes ahead in each unless that is 0. */
double np_read_rate(const np_kernels *kernels, np_pool *pool, const uint8_t *memory, size_t bytes,
                    int streams, size_t look_ahead);

#pragma GCC visibility pop

#endif
