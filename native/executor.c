/* Run a program's ops in order. Those that work on one token's row at a time are here. */
#include <math.h>
#include <string.h>

#include "stage.h"
#include "system.h"

void np_normalize(const np_stage *stage, const float *x, float *out) {
    const np_op *op = stage->op;
    for (int at = 0; at < op->in[0].width; at += op->norm_width)
        stage->kernels->rms_norm(x + at, op->norm, op->eps, out + at, op->norm_width);
}

void np_rotate_head(const np_stage *stage, const np_slot *angles, int token, const float *x, float *out) {
    int turned = angles->width;
    if (turned) stage->kernels->rotate(x, np_at(stage, angles, token), turned / 2, stage->op->halves, out);
    memcpy(out + turned, x + turned, sizeof(float) * (size_t)(stage->op->head_size - turned));
}

/* The angle is rounded to f32 before its cosine is taken, as it was in training. */
static void make_angles(const np_stage *stage, int token, float *out) {
    const np_op *op = stage->op;
    bool is_long = op->long_frequencies && stage->step->length > op->long_after;
    const float *frequencies = is_long ? op->long_frequencies : op->frequencies;
    int pairs = op->out.width / 2;
    for (int i = 0; i < pairs; i++) {
        float angle = (float)(stage->step->position + token) * frequencies[i];
        out[i] = cosf(angle) * op->factor;
        out[pairs + i] = sinf(angle) * op->factor;
    }
}

static void embed(const np_stage *stage, int token, float *out) {
    const np_matrix *table = &stage->op->matrices[0];
    int id = stage->step->ids[token], columns = stage->op->out.width;
    const uint8_t *panel = table->panels + (size_t)(id / NP_PANEL) * np_panel_bytes(table->type, columns);
    stage->kernels->read_row(table->type, panel, id % NP_PANEL, columns, out);
}

static void call_custom(const np_stage *stage, int token, float *out) {
    const np_op *op = stage->op;
    const float *inputs[4];
    int32_t widths[4], count = 0;
    for (; count < 4 && op->in[count].width; count++) {
        inputs[count] = np_at(stage, &op->in[count], token);
        widths[count] = op->in[count].width;
    }
    op->custom(&(nopal_row){out, inputs, widths, op->constants, op->constant_sizes, op->out.width,
                            count, op->constant_count});
}

static void run_row(const void *context, int index, int thread) {
    const np_stage *stage = context;
    const np_op *op = stage->op;
    const np_kernels *kernels = stage->kernels;
    int token = stage->first + index, width = op->out.width;
    const float *x = op->in[0].width ? np_at(stage, &op->in[0], token) : NULL;
    const float *y = op->in[1].width ? np_at(stage, &op->in[1], token) : NULL;
    float *out = np_at(stage, &op->out, token);
    (void)thread;
    switch (op->kind) {
    case NP_EMBED: embed(stage, token, out); break;
    case NP_ANGLES: make_angles(stage, token, out); break;
    case NP_RMS_NORM: np_normalize(stage, x, out); break;
    case NP_ACTIVATE: kernels->activate(op->function, x, NULL, out, width); break;
    case NP_ADD: kernels->combine(1, x, 1, y, out, width); break;
    case NP_MUL: kernels->activate(NP_IDENTITY, x, y, out, width); break;
    case NP_SCALE: kernels->combine(op->factor, x, 0, NULL, out, width); break;
    case NP_CUSTOM: call_custom(stage, token, out); break;
    case NP_ROTATE:
        for (int at = 0; at < width; at += op->head_size)
            np_rotate_head(stage, &op->in[1], token, x + at, out + at);
        break;
    }
}

static np_stage stage_of(const np_program *program, const np_step *step, int index) {
    const np_op *op = &program->ops[index];
    int count = op->tail ? step->wanted : step->tokens;
    return (np_stage){.program = program, .step = step, .op = op, .kernels = program->kernels,
                      .first = step->tokens - count, .count = count};
}

static np_needs needs_of(const np_stage *stage) {
    if (stage->op->kind == NP_LINEAR) return np_linear_needs(stage);
    return stage->op->kind == NP_ATTEND ? np_attention_needs(stage) : (np_needs){0, 0};
}

static size_t values_bytes(const np_program *program, const np_step *step) {
    return np_aligned(sizeof(float) * (program->floats[0] * (size_t)step->tokens +
                                       program->floats[1] * (size_t)step->wanted));
}

size_t np_workspace_bytes(const np_program *program, const np_step *step, int threads) {
    size_t most = 0;
    for (int i = 0; i < program->op_count; i++) {
        np_stage stage = stage_of(program, step, i);
        np_needs needs = needs_of(&stage);
        size_t bytes = np_aligned(needs.shared) + np_aligned(needs.each_thread) * (size_t)threads;
        if (bytes > most) most = bytes;
    }
    return values_bytes(program, step) + most;
}

float *np_row(const np_program *program, const np_step *step, const np_slot *slot, int token) {
    return np_at(&(np_stage){.program = program, .step = step}, slot, token);
}

int np_run(const np_program *program, const np_step *step, np_pool *pool, int first, double seconds) {
    double start = np_seconds(), now = start;
    int index = first;
    for (; index < program->op_count && now - start <= seconds; index++) {
        np_stage stage = stage_of(program, step, index);
        np_needs needs = needs_of(&stage);
        stage.pool = pool;
        stage.shared = step->workspace + values_bytes(program, step);
        stage.scratch = stage.shared + np_aligned(needs.shared);
        stage.scratch_stride = np_aligned(needs.each_thread);

        if (stage.op->kind == NP_ATTEND)
            np_attention(&stage); /* it fills the cache even when no result is wanted */
        else if (stage.count == 0)
            continue;
        else if (stage.op->kind == NP_LINEAR)
            np_linear(&stage);
        else if (stage.op->kind == NP_CUSTOM && !stage.op->custom)
            break;
        else
            np_parallel(pool, stage.count, run_row, &stage);

        double before = now;
        now = np_seconds();
        if (program->seconds) program->seconds[index] += now - before;
    }
    return index;
}
