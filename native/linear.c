/* The LINEAR stage: normalize and quantize each token, then multiply panel by panel. */
#include <string.h>

#include "stage.h"

typedef struct {
    const np_stage *stage;
    np_input inputs[3]; /* by matrix; those of one type share their data */
    int shares;         /* that the tokens are cut into, when panels alone are too few jobs */
} plan;

static size_t tile_bytes(const np_stage *stage) {
    return np_aligned(sizeof(float) * NP_PANEL * (size_t)(stage->count + NP_TILE_TOKENS));
}

static int first_of_type(const np_op *op, int matrix) {
    int first = 0;
    while (op->matrices[first].type != op->matrices[matrix].type) first++;
    return first;
}

static size_t input_bytes(const np_stage *stage, int matrix) {
    const np_op *op = stage->op;
    if (first_of_type(op, matrix) != matrix) return 0;
    return np_aligned(stage->kernels->input_bytes(op->matrices[matrix].type, op->in[0].width, stage->count));
}

np_needs np_linear_needs(const np_stage *stage) {
    size_t normalized = sizeof(float) * (size_t)stage->op->in[0].width;
    size_t multiplying = NP_MULTIPLY_SCRATCH + 2 * tile_bytes(stage);
    np_needs needs = {0, normalized > multiplying ? normalized : multiplying};
    for (int m = 0; m < stage->op->matrix_count; m++) needs.shared += input_bytes(stage, m);
    return needs;
}

static void prepare_token(const void *context, int index, int thread) {
    const plan *p = context;
    const np_stage *stage = p->stage;
    const np_op *op = stage->op;
    const float *x = np_at(stage, &op->in[0], stage->first + index);
    if (op->norm) {
        float *normalized = (float *)np_scratch(stage, thread);
        np_normalize(stage, x, normalized);
        x = normalized;
    }
    for (int m = 0; m < op->matrix_count; m++)
        if (first_of_type(op, m) == m) stage->kernels->prepare(&p->inputs[m], index, x);
}

static int panels_of(const np_matrix *matrix) { return np_ceil_div(matrix->rows, NP_PANEL); }

static void multiply(const plan *p, int m, int panel, int first, int count, float *tile, uint8_t *scratch) {
    const np_kernels *kernels = p->stage->kernels;
    const np_matrix *matrix = &p->stage->op->matrices[m];
    size_t offset = (size_t)panel * np_panel_bytes(matrix->type, p->inputs[m].columns);
    kernels->multiply(matrix->panels + offset, &p->inputs[m], first, count, tile, scratch);
    int row = panel * NP_PANEL, rows = np_min(NP_PANEL, matrix->rows - row);
    for (int t = 0; matrix->bias && t < count; t++)
        kernels->combine(1, tile + t * NP_PANEL, 1, matrix->bias + row, tile + t * NP_PANEL, rows);
}

static void multiply_panel(const void *context, int index, int thread) {
    const plan *p = context;
    const np_stage *stage = p->stage;
    const np_op *op = stage->op;
    int panel = index / p->shares, share = index % p->shares, m = 0;
    while (panel >= panels_of(&op->matrices[m])) panel -= panels_of(&op->matrices[m++]);
    int first = stage->count * share / p->shares;
    int count = stage->count * (share + 1) / p->shares - first;

    uint8_t *scratch = np_scratch(stage, thread);
    float *tile = (float *)(scratch + NP_MULTIPLY_SCRATCH);
    multiply(p, m, panel, first, count, tile, scratch);
    if (op->function) {
        float *second = (float *)((uint8_t *)tile + tile_bytes(stage));
        multiply(p, 1, panel, first, count, second, scratch);
        stage->kernels->activate(op->function, tile, second, tile, count * NP_PANEL);
    }

    const np_slot *slot = op->function ? &op->out : &op->matrices[m].out;
    int row = panel * NP_PANEL, rows = np_min(NP_PANEL, slot->width - row);
    float *out = np_at(stage, slot, stage->first + first) + row;
    const float *residual = op->in[1].width ? np_at(stage, &op->in[1], stage->first + first) + row : NULL;
    for (size_t t = 0, stride = (size_t)slot->width; t < (size_t)count; t++)
        stage->kernels->combine(1, tile + t * NP_PANEL, 1, residual ? residual + t * stride : NULL,
                                out + t * stride, rows);
}

void np_linear(const np_stage *stage) {
    const np_op *op = stage->op;
    plan p = {.stage = stage};
    uint8_t *data = stage->shared;
    int panels = 0;
    for (int m = 0; m < op->matrix_count; m++) {
        int twin = first_of_type(op, m);
        p.inputs[m] = twin < m ? p.inputs[twin]
                               : (np_input){data, op->matrices[m].type, op->in[0].width, stage->count};
        data += input_bytes(stage, m);
        if (m == 0 || !op->function) panels += panels_of(&op->matrices[m]);
    }
    /* Several jobs for each thread, but enough tokens in each to repay its unpacking. */
    int wanted = np_ceil_div(4 * np_pool_threads(stage->pool), panels);
    p.shares = np_max(1, np_min(wanted, stage->count / 32));
    np_parallel(stage->pool, stage->count, prepare_token, &p);
    np_parallel(stage->pool, panels * p.shares, multiply_panel, &p);
}
