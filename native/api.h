/* What Python calls. bindings.py gives cffi this file, less the lines that start with a hash.
 *
 * Nothing here checks a size, an offset or an id: the graph ops and the engine do that first.
 */
#ifndef NP_API_H
#define NP_API_H

#include <stddef.h>
#include <stdint.h>

#include "include/nopal_op.h"

#pragma GCC visibility push(default)

#include "machine.h"
#include "weights.h"

enum {
    NP_PANEL = 32, /* rows of a weight matrix that are stored and multiplied together */
    NP_PAGE = 64,  /* tokens in a page of the KV cache */
    NP_HEAD_SIZE = 1024, /* the largest */
    NP_SPAN = 256  /* keys whose softmax is taken together; spans are merged in order */
};

/* Tensor types, by their GGUF numbers. */
enum {
    NP_F32 = 0, NP_F16 = 1, NP_Q4_0 = 2, NP_Q4_1 = 3, NP_Q5_0 = 6, NP_Q5_1 = 7, NP_Q8_0 = 8,
    NP_Q2_K = 10, NP_Q3_K = 11, NP_Q4_K = 12, NP_Q5_K = 13, NP_Q6_K = 14, NP_IQ4_NL = 20,
    NP_IQ4_XS = 23, NP_BF16 = 30, NP_MXFP4 = 39, NP_NVFP4 = 40, NP_IQ1_S = 19, NP_IQ1_M = 29,
    NP_IQ2_XXS = 16, NP_IQ2_XS = 17, NP_IQ2_S = 22, NP_IQ3_XXS = 18, NP_IQ3_S = 21, NP_TQ1_0 = 34,
    NP_TQ2_0 = 35
};

/* ---- Kernel sets, best first ---- */

typedef struct np_kernels np_kernels;

const np_kernels *np_kernels_at(int index); /* NULL past the last that this CPU runs */
const char *np_kernels_name(const np_kernels *kernels);

/* ---- Weights ---- */

/* The size of one packed panel, or 0 for a type that has no kernel. */
size_t np_panel_bytes(int type, int columns);

/* The size of a row in a GGUF file. A panel may be larger than its rows: see kernels/formats.h. */
size_t np_row_bytes(int type, int columns);

/* Interleave GGUF rows into panels. Every byte of them is written, and only the rows are read. */
void np_pack(int type, const uint8_t *source, int rows, int columns, uint8_t *panels);

/* ---- Programs ---- */

enum {
    NP_EMBED, NP_CONSTANT, NP_POSITION, NP_LINEAR, NP_NORM, NP_ANGLES, NP_ROTATE, NP_ATTEND, NP_CONV,
    NP_SCAN, NP_GATHER, NP_SLICE, NP_CONCAT, NP_ACTIVATE, NP_ADD, NP_MUL, NP_DIVIDE, NP_SCALE, NP_CLAMP,
    NP_SOFTMAX, NP_SUM, NP_TOP_K, NP_TAKE, NP_WEIGHTED_SUM, NP_AFTER, NP_CUSTOM,
    NP_CHOOSE_BLOCKS, NP_REPEAT, NP_GREATER, NP_MASK, NP_EMBED_NGRAMS, NP_GIVEN, NP_MERGE
};
enum {
    NP_IDENTITY, NP_SILU, NP_GELU, NP_GELU_TANH, NP_RELU, NP_TANH, NP_SIGMOID, NP_SOFTPLUS, NP_EXP,
    NP_LOG, NP_FLOOR, NP_ABS, NP_SIGN, NP_SQRT
};
enum {
    NP_MATRICES = 4, /* in one LINEAR */
    NP_STREAMS = 4,  /* the most panels that a thread reads together */
    NP_FEW = 9,      /* up to this many tokens, a product is bound by memory as much as by arithmetic */
    NP_LONG = 512    /* past this many, their activations outgrow the caches */
};

/* A value's rows in the workspace: one for each of the step's tokens, or only for the wanted ones. */
typedef struct {
    size_t offset; /* in floats, for each row */
    int32_t width; /* 0 for no value */
    int32_t wanted;
} np_slot;

/* A way to read weights. It changes no bit of a result. */
typedef struct {
    int32_t streams;   /* 1, 2 or NP_STREAMS */
    int32_t near, far; /* bytes ahead to prefetch into the first and the second cache; 0 for not at all */
} np_reading;

typedef struct {
    np_weight *weight;
    const float *bias;     /* or NULL */
    const float *scales;   /* NULL, or a factor on each matrix's weights */
    const int32_t *panels; /* NULL, or the only panels to multiply by, which make up `rows` */
    int32_t type, rows;
    int32_t number;        /* its place in an adapter's table */
    np_slot out;
} np_matrix;

/* What an adapter adds to one matrix's product: scale * b @ a @ x. */
typedef struct {
    const uint16_t *a; /* f16 rows, each padded with zeros to a multiple of 32 */
    const uint8_t *b;  /* f16 panels */
    int32_t rank;      /* 0 for a matrix that it leaves alone */
    float scale;
} np_lora;

typedef struct {
    const float *weight, *bias; /* either may be NULL */
    int32_t size;               /* of each run that is normalized by itself; 0 for no norm */
    int32_t centre;
    int32_t separate;           /* each run has weights of its own */
    float eps;
} np_norm;

/* Multiplies in[0], after the norm, by each matrix, each into its own `out`. A `function` is applied
 * to the first product, and the second, if any, multiplies the result. That is scaled by `factor`,
 * and in[1], if present, is added.
 * With `experts`, each matrix is a stack, and in[2] holds each row's choices. */
typedef struct {
    np_matrix matrices[NP_MATRICES];
    int32_t count, columns, function, experts;
    float factor;
    np_norm norm;
    np_reading readings[2]; /* for one token, and for a few */
} np_linear;

/* Makes the cosines and then the sines that ROTATE takes as in[1]. */
typedef struct {
    const float *frequencies, *long_frequencies;
    const int32_t *axes; /* NULL, or for each pair, which of an np_token's axes turns it */
    int32_t long_after;
    int32_t shift; /* added to each position */
    float magnitude;
} np_angles;

typedef struct {
    int32_t head_size;
    int32_t halves; /* pairs are (i, i + width / 2) */
} np_rotate;

/* Takes q, k and v; or q alone, to read what an earlier op stored. With angles as in[3], it rotates
 * q and k itself. Unless it is causal, each segment is a whole text, and nothing is cached.
 * With a `block`, in[4] holds the blocks that each query sees, from CHOOSE_BLOCKS. */
typedef struct {
    np_rotate heads;
    int32_t kv_heads, kv_type, window, causal, value_size, block;
    int32_t viewed;     /* there is no v: the values are the start of each key */
    int32_t both_ways;  /* a query sees as far as its np_token's `last` */
    int32_t only_stores;
    float scale, softcap;
    const float *sinks; /* or NULL */
    int32_t table;      /* which of a segment's page tables */
    size_t offset;      /* of the keys and values in each of those pages */
} np_attend;

/* Takes q and k. Gives the numbers of each row's best blocks, in rising order, and then -1s. */
typedef struct {
    int32_t head_size, block; /* the tokens in a block divide a page */
    int32_t table;
    size_t offset;
} np_choose_blocks;

/* Head h hashes the last orders[h] ids, and reads the table's row offsets[h] + hash % sizes[h]. */
typedef struct {
    np_matrix table;
    const int64_t *multipliers, *orders, *offsets, *sizes;
    int32_t heads, longest;
    int32_t boundary; /* the id that stands for all before it, and before the text */
    size_t offset;    /* in a segment's state */
} np_embed_ngrams;

typedef struct {
    const float *weights; /* [tap][column] */
    const float *bias;    /* or NULL */
    int32_t taps, dilation, function;
    size_t offset;        /* in a segment's state */
} np_conv;

/* Takes q, k, v, the logarithm of the decay and, for the delta rule, beta. */
typedef struct {
    int32_t key_size, value_size;
    int32_t grouped; /* neighbouring value heads share a key head; otherwise they take them in turn */
    float scale;
    size_t offset; /* in a segment's state */
} np_scan;

typedef struct {
    nopal_op *function; /* NULL for one that Python runs */
    const float *const *constants;
    const int64_t *sizes;
    int32_t count;
} np_custom;

/* One stage. It computes the rows that `out` has. Its inputs have the same rows, except for GATHER's,
 * and the keys, values and angles of ATTEND and CHOOSE_BLOCKS, which have every token's. */
typedef struct {
    int32_t kind;
    np_slot in[5], out;
    union {
        np_matrix embed;
        const float *constant;
        np_linear linear;
        np_norm norm;
        np_angles angles;
        np_rotate rotate;
        np_attend attend;
        np_choose_blocks choose_blocks;
        np_embed_ngrams embed_ngrams;
        np_conv conv;
        np_scan scan;
        struct { int32_t start, size, period; } slice;
        struct { int32_t token; } after;
        struct { int32_t start; } given; /* in a token's row. A token that has none takes in[0] */
        struct { int32_t heads; } concat;
        struct { int32_t groups; } top_k;
        struct { int32_t function; } activate;
        struct { float factor; } scale;
        struct { float low, high; } clamp;
        np_custom custom;
    };
} np_op;

typedef struct {
    const np_kernels *kernels;
    const np_op *ops;
    int32_t op_count;
    size_t floats[2]; /* in the workspace for each token, and for each wanted one */
} np_program;

/* What a token has besides its id, if it is part of an image or a guess. */
typedef struct {
    const float *row; /* for GIVEN, or NULL */
    int32_t axes[3];
    int32_t last;     /* the position of its image's last token, or its own */
} np_token;

/* Consecutive tokens of one sequence. */
typedef struct {
    int32_t first, count;         /* among the step's tokens */
    int32_t first_wanted, wanted; /* among its wanted rows; they are the segment's last tokens */
    int32_t position;             /* of its first token */
    int32_t length;               /* of the whole sequence, which picks the RoPE frequencies */
    int32_t lag;                  /* without `tokens`, how far every axis is behind the position */
    int32_t sure;                 /* with a `sure_state`, how many of the tokens are not drafts */
    const np_token *tokens;       /* or NULL */
    uint8_t *const *const *tables;
    const uint8_t *state;         /* the recurrent state before these tokens */
    uint8_t *next_state;          /* and where to leave it after them */
    uint8_t *sure_state;          /* NULL, or where to leave it before the drafts too */
    const np_lora *adapter;       /* or NULL */
} np_segment;

typedef struct {
    int32_t *ids;
    np_segment *segments;
    int32_t segment_count, tokens, wanted;
    int32_t rank;    /* the largest in any segment's adapter */
    int32_t next;    /* the first op that has not run */
    int32_t resume;  /* if that op has begun, its first job that has not */
    uint8_t *workspace;
    size_t capacity; /* of the workspace */
    double *seconds; /* NULL, or where to add each op's time */
} np_step;

size_t np_attend_bytes(const np_attend *op);                   /* in a page */
size_t np_blocks_bytes(const np_choose_blocks *op);            /* in a page */
size_t np_scan_bytes(int heads, int key_size, int value_size); /* one SCAN's, in a state */
size_t np_workspace_bytes(const np_program *program, const np_step *step, int threads);
size_t np_slot_start(const np_program *program, const np_step *step, const np_slot *slot); /* in floats */

/* Zero what one of a table's pages holds from a token on. */
void np_erase(const np_program *program, int table, uint8_t *page, int first);

/* Run ops until the end, an op for Python, or `seconds` have passed, which lets the caller see signals
 * and cancellation. Any thread may go on from there. Over NP_LONG tokens, it can stop within an op. */
void np_run(const np_program *program, np_step *step, np_pool *pool, double seconds);

/* ---- Logits ---- */

enum {
    NP_CANDIDATES = 256, /* the largest `k` of a sampler */
    NP_NOT_DRAWN = -1, NP_NOT_FINITE = -2
};

/* Keeps the k likeliest tokens, cuts them by top-p and min-p, and draws one at the temperature. */
typedef struct {
    int32_t k;
    int32_t next; /* the first of `random` that is unused */
    double top_p, min_p, temperature;
    double random[64]; /* in [0, 1) */
} np_sampler;

int32_t np_draw(const np_kernels *kernels, const np_sampler *sampler, const float *logits, int count);

/* After a step: for each wanted row of a slot, in parallel, a token by its segment's sampler. That may
 * be NULL, and then the row is only checked. A segment's rows take successive random numbers, past `used`. */
void np_sample(const np_program *program, const np_step *step, np_pool *pool, const np_slot *slot,
               np_sampler *const *samplers, int used, int32_t *tokens);

/* Tokens, with room for more. */
typedef struct {
    int32_t *ids;
    int32_t length;
    int32_t end; /* of the repeat that was last found */
} np_text;

/* The length, up to `most`, of the longest ending of the text that also stands earlier in it. */
int np_find_repeat(np_text *text, int most);

/* When a reply needs Python again: at one of its `ends`, or when `repeat` tokens of its text recur. */
typedef struct {
    const int32_t *ends;
    np_text *text; /* or NULL */
    int32_t end_count, repeat;
} np_until;

/* After np_sample, on a step of one token for each segment: evaluate what was drawn, and draw again.
 * `tokens` is [step][segment]. Returns how many steps it then holds, up to `steps`. */
int np_decode(const np_program *program, np_step *step, np_pool *pool, const np_slot *slot,
              np_sampler *const *samplers, np_until *const *untils, int steps, int32_t *tokens);

/* The indices of the k largest values, largest first; of equals, the lower index. 1 <= k <= count. */
void np_top_k(const np_kernels *kernels, const float *values, int count, int k, int32_t *indices);

/* ---- Measurement ---- */

/* Bytes a second, in one pass over some megabytes. */
double np_read_rate(const np_kernels *kernels, np_pool *pool, const uint8_t *memory, size_t bytes,
                    np_reading reading);

#pragma GCC visibility pop

#endif
