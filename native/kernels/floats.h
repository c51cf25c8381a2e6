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
        EACH(line, prefetching ? np_ceil_div(strip, 64) : 0) prefetch(ahead + 64u * (unsigned)line);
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

INLINE void float_product(int type, int rows, product p) {
    for (; rows > 0; rows -= FLOAT_ROWS) {
        switch (rows) {
        case 1: float_rows(type, 1, type != NP_F32, p); break;
        case 2: float_rows(type, 2, type != NP_F32, p); break;
        case 3: float_rows(type, 3, type != NP_F32, p); break;
        case 4: float_rows(type, 4, type != NP_F32, p); break;
        case 5: float_rows(type, 5, type != NP_F32, p); break;
        default: float_rows(type, FLOAT_ROWS, type != NP_F32, p);
        }
        if (rows <= FLOAT_ROWS) break;
        p.a += FLOAT_ROWS * p.a_stride;
        p.out += FLOAT_ROWS * p.out_stride;
    }
}

static __attribute__((noinline)) void product_f32(int rows, const product *p) { float_product(NP_F32, rows, *p); }
static __attribute__((noinline)) void product_f16(int rows, const product *p) { float_product(NP_F16, rows, *p); }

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

INLINE void multiply_floats(int type, const uint8_t *panel, const np_input *input, int first,
                            int count, float *out, float *scratch) {
    for (int column = 0; column < input->columns; column += FLOAT_CHUNK) {
        const uint8_t *b = panel + (size_t)column * NP_PANEL * (size_t)format_of(type).bytes;
        int depth = np_min(FLOAT_CHUNK, input->columns - column);
        product p = {floats_at(input, column, first), b, out, FLOAT_CHUNK, NP_PANEL, NP_PANEL,
                     depth, NP_PANEL, (uintptr_t)b + LOOK_AHEAD, column == 0};
        if (count == 1) {
            float_tile(type, 1, PANEL_VECTORS, true, p, 0);
        } else {
            widen(type, b, depth * NP_PANEL, (uintptr_t)b + 2 * LOOK_AHEAD, scratch);
            p.b = (const uint8_t *)scratch;
            product_f32(count, &p);
        }
    }
}

/* One token times two panels, a few columns of each in turn. */
INLINE void multiply_float_pair(int type, const uint8_t *const panels[2], const np_input *input,
                                int token, float *out) {
    for (int column = 0; column < input->columns; column += 8)
        EACH(i, 2) {
            const uint8_t *b = panels[i] + (size_t)column * NP_PANEL * (size_t)format_of(type).bytes;
            product p = {floats_at(input, column, token) + column % FLOAT_CHUNK, b, out + i * NP_PANEL,
                         FLOAT_CHUNK, NP_PANEL, NP_PANEL, np_min(8, input->columns - column), NP_PANEL, 0,
                         column == 0};
            float_tile(type, 1, PANEL_VECTORS, false, p, 0);
        }
}

INLINE void read_float_row(int type, const uint8_t *panel, int row, int columns, float *out) {
    size_t size = (size_t)format_of(type).bytes;
    for (size_t i = 0; i < (size_t)columns; i++)
        out[i] = load_as(type, panel + (i * NP_PANEL + (size_t)(row / LANES * LANES)) * size)[row % LANES];
}

#endif
