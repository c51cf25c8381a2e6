/* Run a program's ops in order. Each kind of op is in ops/. */
#include "load.h"
#include "ops/kinds.h"
#include "ops/stage.h"
#include "system.h"

#define DECLARE(KIND, name) extern const np_op_kind np_##name##_op;
KINDS(DECLARE)
#define ENTRY(KIND, name) [NP_##KIND] = &np_##name##_op,
static const np_op_kind *const kinds[] = {KINDS(ENTRY)};

static void run_row(const void *context, int index, int thread) {
    const np_stage *stage = context;
    const np_op *op = stage->op;
    kinds[op->kind]->row(&(np_row){
        .stage = stage, .op = op, .kernels = stage->kernels, .index = index, .width = op->out.width,
        .x = np_at(stage, &op->in[0], index), .y = np_at(stage, &op->in[1], index),
        .out = np_at(stage, &op->out, index), .scratch = np_scratch(stage, thread)});
}

typedef struct {
    np_job *job;
    const void *context;
    int first;
} some_jobs;

static void run_later_job(const void *context, int index, int thread) {
    const some_jobs *some = context;
    some->job(some->context, some->first + index, thread);
}

void np_parallel_until(const np_stage *stage, int count, np_job *job, const void *context) {
    if (stage->rows <= NP_LONG && !*stage->resume) {
        np_parallel(stage->pool, count, job, context);
        return;
    }
    some_jobs some = {job, context, *stage->resume};
    do {
        int round = np_min(count - some.first, 24 * stage->threads);
        np_parallel(stage->pool, round, run_later_job, &some);
        some.first += round;
    } while (some.first < count && np_seconds() < stage->deadline);
    *stage->resume = some.first < count ? some.first : 0;
}

static np_stage stage_of(const np_program *program, const np_step *step, int index, int threads) {
    const np_op *op = &program->ops[index];
    return (np_stage){.program = program, .step = step, .op = op, .kernels = program->kernels, .threads = threads,
                      .rows = op->out.wanted ? step->wanted : step->tokens};
}

static np_needs needs_of(const np_stage *stage) {
    const np_op_kind *kind = kinds[stage->op->kind];
    np_needs needs = kind->needs ? kind->needs(stage) : (np_needs){0, 0};
    return (np_needs){np_aligned(needs.shared), np_aligned(needs.each_thread)};
}

static size_t values_bytes(const np_program *program, const np_step *step) {
    return np_aligned(sizeof(float) * (program->floats[0] * (size_t)step->tokens +
                                       program->floats[1] * (size_t)step->wanted));
}

static size_t places_bytes(const np_step *step) {
    return np_aligned(sizeof(np_place) * (size_t)(step->tokens + step->wanted));
}

/* Every token's place, and then each wanted row's. */
static void fill_places(const np_step *step, np_place *places) {
    for (const np_segment *s = step->segments; s < step->segments + step->segment_count; s++) {
        for (int token = s->first; token < s->first + s->count; token++) places[token] = (np_place){s, token};
        for (int i = 0; i < s->wanted; i++)
            places[step->tokens + s->first_wanted + i] = places[s->first + s->count - s->wanted + i];
    }
}

size_t np_workspace_bytes(const np_program *program, const np_step *step, int threads) {
    size_t most = 0;
    for (int i = 0; i < program->op_count; i++) {
        np_stage stage = stage_of(program, step, i, threads);
        np_needs needs = needs_of(&stage);
        size_t bytes = needs.shared + needs.each_thread * (size_t)threads;
        if (bytes > most) most = bytes;
    }
    return values_bytes(program, step) + places_bytes(step) + most;
}

size_t np_slot_start(const np_program *program, const np_step *step, const np_slot *slot) {
    return np_start(program, step, slot);
}

void np_run(const np_program *program, np_step *step, np_pool *pool, double seconds) {
    np_place *places = (np_place *)(step->workspace + values_bytes(program, step));
    double start = np_seconds(), now = start;
    np_busy_until(start + seconds + 1);
    if (step->next == 0) fill_places(step, places);
    for (; step->next < program->op_count && now - start <= seconds; step->next += !step->resume) {
        np_stage stage = stage_of(program, step, step->next, np_pool_threads(pool));
        np_needs needs = needs_of(&stage);
        stage.pool = pool;
        stage.places = places + (stage.op->out.wanted ? step->tokens : 0);
        stage.shared = (uint8_t *)places + places_bytes(step);
        stage.scratch = stage.shared + needs.shared;
        stage.scratch_stride = needs.each_thread;
        stage.resume = &step->resume;
        stage.deadline = start + seconds;

        if (stage.op->kind == NP_CUSTOM && !stage.op->custom.function && stage.rows) break;
        if (kinds[stage.op->kind]->run)
            kinds[stage.op->kind]->run(&stage);
        else
            np_parallel(pool, stage.rows, run_row, &stage);

        double before = now;
        now = np_seconds();
        if (step->seconds) step->seconds[step->next] += now - before;
    }
    np_busy_until(now + 5e-3); /* the next step may follow at once */
}
