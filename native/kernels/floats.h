/* Float matrix products, for float weights and for attention. All arithmetic is f32.
 *
 *     out[row][n] += sum over k of  a[row][k] * b[k][n]
 *
 * Each result is one chain of multiply-adds in the order of k, whatever tile computes it. Many rows
 * are bound by multiply-adds, and one row by reading b.
 */
#ifndef NP_FLOATS_H
#define NP_FLOATS_H

#define FLOAT_ROWS 6
#define FLOAT_CHUNK 128 /* columns of a panel that, as f32, take half of the first cache */

_Static_assert(FLOAT_CHUNK * NP_PANEL * sizeof(float) <= NP_MULTIPLY_SCRATCH, "a chunk must fit");

typedef struct {
    const float *a;
    const uint8_t *b;
    float *out;
    int a_stride, b_stride, out_stride; /* in values */
    int depth, width;                   /* the extents of k and n; width is a multiple of 32 */
    uintptr_t ahead;                    /* narrow b only: as much as is read is prefetched from here */
    bool fresh;                         /* `out` starts from zero, whatever it holds */
} product;

INLINE vf load_as(int type, const uint8_t *from) {
    if (type == NP_F32) return load(from);
    return type == NP_F16 ? load_f16(from) : (vf)(load_u16(from) << 16);
}

INLINE void float_tile(int type, int rows, int vectors, bool prefetching, product p, int n) {
    int size = format_of(type).bytes, strip = vectors * LANES * size;
    vf sums[FLOAT_ROWS][PANEL_VECTORS];
    EACH(r, rows) EACH(v, vectors) sums[r][v] = (vf){0};
    if (!p.fresh) EACH(r, rows) EACH(v, vectors) sums[r][v] = load(p.out + r * p.out_stride + n + v * LANES);
    const uint8_t *b = p.b + n * size;
    uintptr_t ahead = p.ahead + (size_t)n * (size_t)size * (size_t)p.depth;
    _Pragma("GCC unroll 4") for (size_t k = 0; k < (size_t)p.depth; k++) {
        vf w[PANEL_VECTORS];
        EACH(line, prefetching ? np_ceil_div(strip, 64) : 0) prefetch_far(ahead + 64u * (unsigned)line);
        EACH(v, vectors) w[v] = load_as(type, b + v * LANES * size);
        EACH(r, rows) {
            vf x = splat((p.a + r * p.a_stride)[k]);
            EACH(v, vectors) sums[r][v] = madd(w[v], x, sums[r][v]);
        }
        b += p.b_stride * size;
        ahead += (size_t)strip;
    }
    EACH(r, rows) EACH(v, vectors) store(p.out + r * p.out_stride + n + v * LANES, sums[r][v]);
}

INLINE void float_rows(int type, int rows, bool prefetching, product p) {
    int vectors = rows * PANEL_VECTORS <= 4 * FLOAT_VECTORS ? PANEL_VECTORS : FLOAT_VECTORS;
    for (int n = 0; n < p.width; n += vectors * LANES) float_tile(type, rows, vectors, prefetching, p, n);
}

INLINE void float_product(int type, int rows, bool prefetching, product p) {
    for (; rows > 0; rows -= FLOAT_ROWS) {
        switch (rows) {
        case 1: float_rows(type, 1, prefetching, p); break;
        case 2: float_rows(type, 2, prefetching, p); break;
        case 3: float_rows(type, 3, prefetching, p); break;
        case 4: float_rows(type, 4, prefetching, p); break;
        case 5: float_rows(type, 5, prefetching, p); break;
        default: float_rows(type, FLOAT_ROWS, prefetching, p);
        }
        if (rows <= FLOAT_ROWS) break;
        p.a += FLOAT_ROWS * p.a_stride;
        p.out += FLOAT_ROWS * p.out_stride;
    }
}

static __attribute__((noinline)) void product_f32(int rows, const product *p) { float_product(NP_F32, rows, false, *p); }
static __attribute__((noinline)) void product_f16(int rows, const product *p) { float_product(NP_F16, rows, true, *p); }

/* To f32, for a multiple of 32 values; as much is prefetched from `ahead`. */
INLINE void widen(int type, const uint8_t *from, int count, uintptr_t ahead, float *to) {
    int size = format_of(type).bytes;
    for (int i = 0; i < count; i += 32) {
        EACH(line, size / 2) prefetch(ahead + (size_t)(i * size + 64 * line));
        EACH(v, PANEL_VECTORS) store(to + i + v * LANES, load_as(type, from + (i + v * LANES) * size));
    }
}

/* Activations are [chunk][token][FLOAT_CHUNK], so a tile reads one stream. */
INLINE float *floats_at(const np_input *input, int column, int token) {
    size_t index = (size_t)(column / FLOAT_CHUNK) * (size_t)input->tokens + (size_t)token;
    return (float *)input->data + index * FLOAT_CHUNK;
}

static void prepare_floats(const np_input *input, int token, const float *x) {
    for (int column = 0; column < input->columns; column += FLOAT_CHUNK)
        memcpy(floats_at(input, column, token), x + column,
               sizeof(float) * (size_t)np_min(FLOAT_CHUNK, input->columns - column));
}

INLINE product panel_product(int type, const np_product *p, int stream, int column, int depth) {
    const uint8_t *b = p->panels[stream] + (size_t)column * NP_PANEL * (size_t)format_of(type).bytes;
    return (product){.a = floats_at(p->input, column, p->first) + column % FLOAT_CHUNK, .b = b,
                     .out = p->out + (size_t)stream * p->stride, .a_stride = FLOAT_CHUNK, .b_stride = NP_PANEL,
                     .out_stride = NP_PANEL, .depth = np_min(depth, p->input->columns - column), .width = NP_PANEL,
                     .fresh = column == 0};
}

/* A few tokens read the weights as they are, some columns of each stream in turn. */
INLINE void float_gemv(int type, int depth, int count, const np_product *p) {
    for (int column = 0; column < p->input->columns; column += depth)
        ROLLED for (int stream = 0; stream < p->reading.streams; stream++) {
            product some = panel_product(type, p, stream, column, depth);
            prefetch_ahead(p->reading, some.b, depth * NP_PANEL * format_of(type).bytes / 64);
            float_product(type, count, false, some);
        }
}

INLINE void float_gemm(int type, const np_product *p, float *scratch) {
    for (int stream = 0; stream < p->reading.streams; stream++)
        for (int column = 0; column < p->input->columns; column += FLOAT_CHUNK) {
            product some = panel_product(type, p, stream, column, FLOAT_CHUNK);
            widen(type, some.b, some.depth * NP_PANEL, (uintptr_t)some.b + 8192, scratch);
            some.b = (const uint8_t *)scratch;
            product_f32(p->count, &some);
        }
}

INLINE void multiply_floats(int type, const np_product *p, float *scratch) {
    if (p->count == 1)
        float_gemv(type, 8, 1, p);
    else if (p->count <= NP_FEW)
        float_gemv(type, 16, p->count, p);
    else
        float_gemm(type, p, scratch);
}

static void add_product(const uint8_t *panel, int depth, const float *x, int stride, int tokens, float *products) {
    uintptr_t next = (uintptr_t)panel + 4u * NP_PANEL * (size_t)depth;
    product_f16(tokens, &(product){.a = x, .b = panel, .out = products, .a_stride = stride, .b_stride = NP_PANEL,
                                   .out_stride = NP_PANEL, .depth = depth, .width = NP_PANEL, .ahead = next});
}

static float dot_f16(const uint16_t *halves, const float *x, int count) {
    vf sums[PANEL_VECTORS] = {{0}};
    int i = 0;
    for (; i + 32 <= count; i += 32) {
        prefetch((uintptr_t)(halves + i) + 2048);
        EACH(v, PANEL_VECTORS) sums[v] = madd(load_f16(halves + i + v * LANES), load(x + i + v * LANES), sums[v]);
    }
    for (; i < count; i += LANES) sums[0] = madd(load_f16(halves + i), load_some(x + i, count - i), sums[0]);
    EACH(v, PANEL_VECTORS - 1) sums[0] += sums[v + 1];
    return sum_lanes(sums[0]);
}

INLINE void read_float_row(int type, const uint8_t *panel, int row, int columns, float *out) {
    size_t size = (size_t)format_of(type).bytes;
    for (size_t i = 0; i < (size_t)columns; i++)
        out[i] = load_as(type, panel + (i * NP_PANEL + (size_t)(row / LANES * LANES)) * size)[row % LANES];
}

#endif
