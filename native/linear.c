/* The LINEAR stage: normalize and quantize each token, then multiply panel by panel. */
#include <string.h>

#include "stage.h"

typedef struct {
    const np_stage *stage;
    np_input inputs[3]; /* by matrix; those of one type share their data */
    int panels, jobs;
    int shares;         /* that the tokens are cut into, when panels alone are too few jobs */
    bool paired;        /* a job's two panels are read together */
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

static const uint8_t *panel_at(const plan *p, int m, int panel) {
    const np_matrix *matrix = &p->stage->op->matrices[m];
    return matrix->panels + (size_t)panel * np_panel_bytes(matrix->type, p->inputs[m].columns);
}

/* A panel of a matrix, and its products with a job's tokens. */
typedef struct {
    int matrix, panel;
    float *tile;
} part;

/* The nth of the panels of all the matrices. */
static part part_at(const np_op *op, int n, float *tile) {
    int m = 0;
    while (n >= panels_of(&op->matrices[m])) n -= panels_of(&op->matrices[m++]);
    return (part){m, n, tile};
}

static void add_bias(const np_stage *stage, part done, int count) {
    const np_matrix *matrix = &stage->op->matrices[done.matrix];
    int row = done.panel * NP_PANEL, rows = np_min(NP_PANEL, matrix->rows - row);
    for (int t = 0; matrix->bias && t < count; t++)
        stage->kernels->combine(1, done.tile + t * NP_PANEL, 1, matrix->bias + row, done.tile + t * NP_PANEL, rows);
}

static void write_out(const np_stage *stage, part done, int first, int count) {
    const np_op *op = stage->op;
    const np_slot *slot = op->function ? &op->out : &op->matrices[done.matrix].out;
    int row = done.panel * NP_PANEL, rows = np_min(NP_PANEL, slot->width - row);
    float *out = np_at(stage, slot, stage->first + first) + row;
    const float *residual = op->in[1].width ? np_at(stage, &op->in[1], stage->first + first) + row : NULL;
    stage->kernels->place(done.tile, count, rows, residual, out, (size_t)slot->width);
}

/* Job n takes panel n and, if there is one, panel n + jobs. With a function, those are the gate's and
 * the same one of the other matrix. */
static void multiply_job(const void *context, int index, int thread) {
    const plan *p = context;
    const np_stage *stage = p->stage;
    const np_op *op = stage->op;
    int job = index / p->shares, share = index % p->shares;
    int first = stage->count * share / p->shares;
    int count = stage->count * (share + 1) / p->shares - first;

    uint8_t *scratch = np_scratch(stage, thread);
    float *tile = (float *)(scratch + NP_MULTIPLY_SCRATCH);
    int taken = job + p->jobs < p->panels ? 2 : 1;
    bool paired = p->paired && taken == 2;
    part parts[2];
    const uint8_t *panels[2];
    for (int i = 0; i < taken; i++) {
        size_t apart = paired ? NP_PANEL : tile_bytes(stage) / sizeof(float);
        parts[i] = part_at(op, job + i * p->jobs, tile + (size_t)i * apart);
        panels[i] = panel_at(p, parts[i].matrix, parts[i].panel);
    }
    if (paired) stage->kernels->multiply_pair(panels, &p->inputs[0], 0, tile);
    for (int i = 0; i < taken; i++) {
        if (!paired)
            stage->kernels->multiply(panels[i], &p->inputs[parts[i].matrix], first, count, parts[i].tile, scratch);
        add_bias(stage, parts[i], count);
    }
    if (op->function) stage->kernels->activate(op->function, tile, parts[--taken].tile, tile, count * NP_PANEL);
    for (int i = 0; i < taken; i++) write_out(stage, parts[i], first, count);
}

void np_linear(const np_stage *stage) {
    const np_op *op = stage->op;
    plan p = {.stage = stage};
    p.paired = stage->count == 1 && stage->kernels->prefers_pairs(op->matrices[0].type);
    uint8_t *data = stage->shared;
    for (int m = 0; m < op->matrix_count; m++) {
        int twin = first_of_type(op, m);
        p.inputs[m] = twin < m ? p.inputs[twin]
                               : (np_input){data, op->matrices[m].type, op->in[0].width, stage->count};
        data += input_bytes(stage, m);
        p.panels += panels_of(&op->matrices[m]);
        p.paired &= twin == 0;
    }
    /* Several jobs for each thread, but enough tokens in each to repay its unpacking. */
    int wanted = 4 * np_pool_threads(stage->pool);
    p.paired &= op->function || p.panels >= 2 * wanted;
    p.jobs = op->function || p.paired ? np_ceil_div(p.panels, 2) : p.panels;
    p.shares = np_max(1, np_min(np_ceil_div(wanted, p.jobs), stage->count / 32));
    np_parallel(stage->pool, stage->count, prepare_token, &p);
    np_parallel(stage->pool, p.jobs * p.shares, multiply_job, &p);
}
