/* The LINEAR stage: normalize and quantize each row, then multiply panel by panel. */
#include "load.h"
#include "ops/experts.h"
#include "ops/lora.h"

typedef struct {
    const np_stage *stage;
    const np_linear *op;
    int choices, items, columns;
    np_input inputs[NP_MATRICES]; /* by matrix; those of one type share their data */
    const np_group *groups;
    const int *order;             /* NULL for a plain matrix */
    float *narrow;                /* NULL without adapters */
    np_reading reading;
    int jobs[NP_MATRICES], total; /* for each group. A gate's jobs take the other matrix too */
    int shares;                   /* that a group's items are cut into, if they are many or the panels few */
} plan;

static bool is_gated(const np_linear *op) { return op->function && op->count == 2; }
static int panels_of(const np_matrix *matrix) { return np_ceil_div(matrix->rows, NP_PANEL); }

static int first_of_type(const np_linear *op, int matrix) {
    int first = 0;
    while (op->matrices[first].type != op->matrices[matrix].type) first++;
    return first;
}

static plan plan_of(const np_stage *stage) {
    const np_op *op = stage->op;
    plan p = {.stage = stage, .op = &op->linear, .choices = np_max(1, op->in[2].width)};
    p.items = stage->rows * p.choices;
    p.columns = op->linear.columns;
    return p;
}

static size_t input_bytes(const plan *p, int matrix) {
    if (first_of_type(p->op, matrix) != matrix) return 0;
    return np_aligned(p->stage->kernels->input_bytes(p->op->matrices[matrix].type, p->columns, p->items));
}

/* A panel's products with a group's items. No row chooses an expert twice. */
static size_t tile_floats(const np_stage *stage) {
    return NP_PANEL * (size_t)((stage->op->linear.experts ? stage->rows : np_min(stage->rows, NP_LONG)) + NP_TILE_TOKENS);
}

static int stored_panel(const np_matrix *matrix, int panel) { return matrix->panels ? matrix->panels[panel] : panel; }

/* A thread's scratch is [the kernel's][tiles][a panel from the file]. */
static size_t panel_start(const np_stage *stage) {
    return np_aligned(NP_MULTIPLY_SCRATCH + sizeof(float) * NP_STREAMS * tile_floats(stage));
}

static size_t panel_scratch(const np_linear *op) {
    size_t most = 0;
    for (int m = 0; m < op->count; m++) {
        const np_weight *weight = op->matrices[m].weight;
        if (!np_in_memory(weight) && np_weight_scratch(weight) > most) most = np_weight_scratch(weight);
    }
    return most;
}

static np_needs needs(const np_stage *stage) {
    plan p = plan_of(stage);
    size_t normalized = sizeof(float) * (size_t)p.columns;
    size_t multiplying = panel_start(stage) + panel_scratch(p.op);
    size_t grouping = sizeof(int) * (size_t)p.items + sizeof(np_group) * (size_t)p.op->experts;
    np_needs total = {p.op->experts ? grouping : np_lora_bytes(stage), normalized > multiplying ? normalized : multiplying};
    for (int m = 0; m < p.op->count; m++) total.shared += input_bytes(&p, m);
    return total;
}

static void prepare_item(const void *context, int index, int thread) {
    const plan *p = context;
    const np_stage *stage = p->stage;
    const np_slot *in = &stage->op->in[0];
    int item = p->order ? p->order[index] : index;
    const float *x = np_at(stage, in, item / p->choices) + (in->width > p->columns ? item % p->choices * p->columns : 0);
    if (p->op->norm.size) {
        float *normalized = (float *)np_scratch(stage, thread);
        np_normalize(stage->kernels, &p->op->norm, x, normalized, p->columns);
        x = normalized;
    }
    for (int m = 0; m < p->op->count; m++)
        if (first_of_type(p->op, m) == m) stage->kernels->prepare(&p->inputs[m], index, x);
    if (p->narrow) np_lora_down(stage, item, x, p->narrow);
}

static void expect_matrix(const void *context, int index, int thread) {
    const plan *p = context;
    np_group items = p->groups[index / p->op->count];
    (void)thread, np_expect(p->op->matrices[index % p->op->count].weight, items.expert, items.count);
}

static void keep_expert(const void *context, int index, int thread) {
    const plan *p = context;
    uint8_t *scratch = np_scratch(p->stage, thread) + panel_start(p->stage);
    np_keep_matrix(p->op->matrices[index / p->op->experts].weight, index % p->op->experts, scratch);
}

/* A long prompt brings nearly all experts into memory, but the last layer runs only its wanted rows.
 * Unless that layer's are packed too, the reply stalls on them one by one. */
static void keep_skipped_experts(const plan *p) {
    int skipped = p->stage->step->tokens - p->stage->rows;
    if (p->op->experts && skipped * p->choices >= 4 * p->op->experts && panel_scratch(p->op))
        np_parallel(p->stage->pool, p->op->count * p->op->experts, keep_expert, p);
}

/* A panel of a matrix, and its products with a job's items. */
typedef struct {
    int matrix, panel;
    float *tile;
} part;

static void add_bias_and_adapters(const plan *p, np_group items, part done) {
    const np_matrix *matrix = &p->op->matrices[done.matrix];
    int panel = stored_panel(matrix, done.panel), row = panel * NP_PANEL, rows = np_min(NP_PANEL, matrix->weight->rows - row);
    if (matrix->scales) p->stage->kernels->axpby(matrix->scales[items.expert], done.tile, 0, NULL, done.tile, items.count * NP_PANEL);
    if (matrix->bias)
        p->stage->kernels->add_bias(matrix->bias + (size_t)items.expert * (size_t)matrix->rows + row, rows, items.count, done.tile);
    if (p->narrow) np_lora_up(p->stage, done.matrix, panel, items.first, items.count, p->narrow, done.tile);
}

static void write_out(const plan *p, np_group items, part done) {
    const np_stage *stage = p->stage;
    const np_matrix *matrix = &p->op->matrices[done.matrix];
    const np_slot *residual = &stage->op->in[1];
    int row = done.panel * NP_PANEL, rows = np_min(NP_PANEL, matrix->rows - row);
    int together = p->order ? 1 : items.count;
    for (int i = 0; i < items.count; i += together) {
        size_t at = (size_t)(p->order ? p->order[items.first + i] : items.first) * (size_t)matrix->rows + (size_t)row;
        stage->kernels->place(done.tile + i * NP_PANEL, together, rows, residual->width ? np_at(stage, residual, 0) + at : NULL,
                              np_at(stage, &matrix->out, 0) + at, (size_t)matrix->rows);
    }
}

/* A matrix's job n takes its panels n, n + jobs and so on. So a thread that takes its jobs in order
 * reads a few long streams. */
static void multiply_job(const void *context, int index, int thread) {
    const plan *p = context;
    const np_stage *stage = p->stage;
    int job = index % p->total, share = index / p->total % p->shares, m = 0;
    np_group items = p->groups[index / p->total / p->shares];
    int skipped = (int)((int64_t)items.count * share / p->shares);
    items.first += skipped;
    items.count = (int)((int64_t)items.count * (share + 1) / p->shares) - skipped;
    while (job >= p->jobs[m]) job -= p->jobs[m++];

    uint8_t *scratch = np_scratch(stage, thread);
    part parts[NP_STREAMS];
    int count = 0;
    for (int matrix = m; matrix <= m + is_gated(p->op); matrix++) {
        const np_matrix *from = &p->op->matrices[matrix];
        for (int panel = job; panel < panels_of(from); panel += p->jobs[m], count++)
            parts[count] = (part){matrix, panel, (float *)(scratch + NP_MULTIPLY_SCRATCH) + (size_t)count * tile_floats(stage)};
    }
    int results = is_gated(p->op) ? count / 2 : count;
    int together = first_of_type(p->op, parts[count - 1].matrix) == first_of_type(p->op, m) ? count : results;
    const uint8_t *panels[NP_STREAMS];
    np_product product = {.panels = panels, .reading = p->reading, .first = items.first, .count = items.count, .stride = tile_floats(stage)};
    product.reading.streams = np_min(together, p->reading.streams);
    for (int i = 0; i < count; i += product.reading.streams) {
        for (int s = 0; s < product.reading.streams; s++) {
            const np_matrix *from = &p->op->matrices[parts[i + s].matrix];
            panels[s] = np_panel(from->weight, items.expert, stored_panel(from, parts[i + s].panel), scratch + panel_start(stage));
        }
        product.input = &p->inputs[parts[i].matrix];
        product.out = parts[i].tile;
        stage->kernels->multiply(&product, scratch);
    }
    for (int i = 0; i < count; i++) add_bias_and_adapters(p, items, parts[i]);
    for (int i = 0; i < results; i++) {
        const float *factor = results < count ? parts[results + i].tile : NULL;
        if (p->op->function) stage->kernels->activate(p->op->function, parts[i].tile, factor, parts[i].tile, items.count * NP_PANEL);
        if (p->op->factor != 1) stage->kernels->axpby(p->op->factor, parts[i].tile, 0, NULL, parts[i].tile, items.count * NP_PANEL);
        write_out(p, items, parts[i]);
    }
}

static void cut_into_jobs(plan *p, int each) {
    p->total = 0;
    for (int m = 0; m < (is_gated(p->op) ? 1 : p->op->count); m++)
        p->total += p->jobs[m] = np_ceil_div(panels_of(&p->op->matrices[m]), each);
}

static void run(const np_stage *stage) {
    plan p = plan_of(stage);
    keep_skipped_experts(&p);
    if (!stage->rows) return;
    uint8_t *data = stage->shared;
    for (int m = 0; m < p.op->count; m++) {
        int first = first_of_type(p.op, m);
        np_input own = {.data = data, .type = p.op->matrices[m].type, .columns = p.columns, .tokens = p.items};
        p.inputs[m] = first < m ? p.inputs[first] : own;
        data += input_bytes(&p, m);
    }
    np_group all = {.count = p.items};
    int groups = 1;
    p.groups = &all;
    if (p.op->experts) {
        int *order = (int *)data;
        np_group *found = (np_group *)(order + p.items);
        groups = np_group_by_expert(np_at(stage, &stage->op->in[2], 0), p.items, p.op->experts, order, found);
        p.order = order;
        p.groups = found;
    } else if (stage->step->rank) {
        p.narrow = (float *)data;
    }
    /* Several jobs for each thread, but enough items in each to repay its unpacking. */
    int wanted = 4 * stage->threads, typical = p.items / groups;
    p.reading = p.op->readings[typical > 1];
    bool from_file = panel_scratch(p.op) > 0; /* a thread has room for one such panel */
    if (typical > NP_FEW || from_file || stage->rows > NP_LONG) p.reading.streams = 1;
    int each = np_max(1, p.reading.streams / (1 + is_gated(p.op)));
    for (cut_into_jobs(&p, each); each > 1 && p.total * groups < wanted;) cut_into_jobs(&p, each /= 2);
    p.shares = p.order ? 1 : np_max(1, np_min(np_ceil_div(wanted, p.total), p.items / 32));
    if (!p.order && p.items > NP_LONG) p.shares = np_ceil_div(p.items, NP_LONG / 2);
    if (!*stage->resume) {
        if (from_file) np_parallel(stage->pool, groups * p.op->count, expect_matrix, &p);
        np_parallel(stage->pool, p.items, prepare_item, &p);
    }
    np_parallel_until(stage, groups * p.total * p.shares, multiply_job, &p);
}

const np_op_kind np_linear_op = {.needs = needs, .run = run};
