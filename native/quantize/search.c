#include "search.h"

#include <math.h>

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

typedef int32_t mask __attribute__((vector_size(sizeof(lanes))));

static inline lanes all(float value) { return (lanes){value, value, value, value}; }
static inline lanes pick(mask where, lanes yes, lanes no) {
    return (lanes)((where & (mask)yes) | (~where & (mask)no));
}

/* Each gives `b` where `a` is NaN. */
#if defined(__SSE2__)
static inline lanes larger(lanes a, lanes b) { return _mm_max_ps(a, b); }
static inline lanes smaller(lanes a, lanes b) { return _mm_min_ps(a, b); }
#elif defined(__aarch64__)
static inline lanes larger(lanes a, lanes b) { return vmaxnmq_f32(a, b); }
static inline lanes smaller(lanes a, lanes b) { return vminnmq_f32(a, b); }
#else
static inline lanes larger(lanes a, lanes b) { return pick(a > b, a, b); }
static inline lanes smaller(lanes a, lanes b) { return pick(a < b, a, b); }
#endif

/* Zero where the divisor is too small for any half-precision scale to matter. */
static inline lanes ratio(lanes over, lanes under) {
    return pick(larger(under, -under) > all(1e-30f), over / under, all(0));
}

static inline lanes nearest_level(const groups *g, lanes exact) {
    const lanes no_fraction = all(0x1.8p23f); /* a sum of this size has no bits for one */
    return smaller(larger(exact, all(g->lowest)), all(g->highest)) + no_fraction - no_fraction;
}

static inline lanes across(const float *first, int size) {
    return (lanes){first[0], first[size], first[2 * size], first[3 * size]};
}

void load_groups(groups *g, const span *in, int at, int size, int lowest, int highest) {
    g->size = size, g->lowest = (float)lowest, g->highest = (float)highest;
    lanes total = all(0);
    for (int i = 0; i < size; i++) {
        g->x[i] = across(in->x + at + i, size);
        total += larger(g->x[i], -g->x[i]);
    }
    /* Large weights count for a little more, since a plain least-squares fit would clip them. */
    const lanes per_mean = ratio(all((float)size), total);
    for (int i = 0; i < size; i++) {
        const lanes relative = larger(g->x[i], -g->x[i]) * per_mean;
        g->weight[i] = (all(8) + relative) * across(in->importance + at + i, size);
    }
}

static void extremes(const groups *g, lanes *least, lanes *most) {
    *least = *most = g->x[0];
    for (int i = 1; i < g->size; i++) {
        *least = smaller(g->x[i], *least);
        *most = larger(g->x[i], *most);
    }
}

/* Each trial rounds with one step, and then takes the step that fits those levels best. */
lines fit_symmetric(const groups *g, stride by) {
    lanes least, most;
    extremes(g, &least, &most);
    /* There is one more level below zero than above, so the peak goes there. */
    const lanes per_peak = ratio(all(1), pick(most > -least, most, least));
    lanes best = all(0), step = all(0);
    for (int trial = -6; trial <= 12; trial += by) {
        const lanes per_step = per_peak * all(g->lowest + (float)trial * 0.14f);
        lanes qq = all(0), qx = all(0);
        for (int i = 0; i < g->size; i++) {
            const lanes q = nearest_level(g, g->x[i] * per_step), wq = g->weight[i] * q;
            qq += wq * q, qx += wq * g->x[i];
        }
        const lanes fitted = ratio(qx, qq), explained = fitted * qx;
        step = pick(explained > best, fitted, step);
        best = larger(explained, best);
    }
    return (lines){.step = step, .base = all(0)};
}

typedef struct {
    lanes w, wx; /* the sums of the weights, and of the weighted values */
    lanes ceiling, explained;
    lines line;
} affine_search;

/* Rounds with `trial`, fits a line to those levels, and keeps it where it is the best so far. */
static void try_line(const groups *g, affine_search *s, lines trial) {
    const lanes per_step = ratio(all(1), trial.step);
    lanes q1 = all(0), qq = all(0), qx = all(0);
    for (int i = 0; i < g->size; i++) {
        const lanes q = nearest_level(g, (g->x[i] - trial.base) * per_step), wq = g->weight[i] * q;
        q1 += wq, qq += wq * q, qx += wq * g->x[i];
    }
    const lanes unbounded = ratio(qq * s->wx - q1 * qx, s->w * qq - q1 * q1);
    const lanes base = smaller(unbounded, s->ceiling), step = ratio(qx - base * q1, qq);
    const lanes explained = step * (qx - base * q1) + base * (s->wx + s->wx - base * s->w);
    const mask better = explained > s->explained;
    s->line.step = pick(better, step, s->line.step);
    s->line.base = pick(better, base, s->line.base);
    s->explained = larger(explained, s->explained);
}

/* The trials move each end of the range by a fraction of a step, inwards or outwards. */
lines fit_affine(const groups *g, stride by, bool base_may_be_positive) {
    static const float inwards[] = {-0.5f, -0.2f, 0.05f, 0.3f, 0.6f};
    enum { MOVES = sizeof inwards / sizeof *inwards };
    affine_search s = {.ceiling = all(base_may_be_positive ? INFINITY : 0)};
    for (int i = 0; i < g->size; i++) s.w += g->weight[i], s.wx += g->weight[i] * g->x[i];
    lanes least, most;
    extremes(g, &least, &most);
    least = smaller(least, s.ceiling);
    s.line = (lines){.step = all(0), .base = smaller(s.wx / s.w, s.ceiling)};
    s.explained = s.line.base * s.wx;
    for (int low = 0; low < MOVES; low += by) {
        for (int high = 0; high < MOVES; high += by) {
            const lanes step = (most - least) / all(g->highest + inwards[low] + inwards[high]);
            try_line(g, &s, (lines){.step = step, .base = least + step * all(inwards[low])});
        }
    }
    for (int again = 0; again < (by == QUICK ? 1 : 2); again++) try_line(g, &s, s.line);
    return s.line;
}

lanes misfit(const groups *g, lines line) {
    const lanes per_step = ratio(all(1), line.step);
    lanes sum = all(0);
    for (int i = 0; i < g->size; i++) {
        const lanes x = g->x[i] - line.base, off = x - line.step * nearest_level(g, x * per_step);
        sum += g->weight[i] * off * off;
    }
    return sum;
}

void round_to(const groups *g, lines line, uint8_t *levels, float *stored) {
    const lanes per_step = ratio(all(1), line.step);
    for (int i = 0; i < g->size; i++) {
        const lanes q = nearest_level(g, (g->x[i] - line.base) * per_step);
        const lanes value = line.step * q + line.base;
        const mask level = __builtin_convertvector(q - all(g->lowest), mask);
        for (int lane = 0; lane < LANES; lane++) {
            levels[lane * g->size + i] = (uint8_t)level[lane];
            stored[lane * g->size + i] = value[lane];
        }
    }
}
