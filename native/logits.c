/* The passes over a whole row of logits that each generated token needs. */
#include <math.h>

#include "kernels/kernels.h"
#include "pool.h"

static bool worse(const float *values, int32_t a, int32_t b) {
    return values[a] < values[b] || (values[a] == values[b] && a > b);
}

/* Restore a heap whose root is its worst entry. */
static void sift(const float *values, int32_t *heap, int size, int at) {
    int32_t entry = heap[at];
    for (int child; (child = 2 * at + 1) < size; at = child) {
        if (child + 1 < size && worse(values, heap[child + 1], heap[child])) child++;
        if (!worse(values, heap[child], entry)) break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

void np_top_k(const np_kernels *kernels, const float *values, int count, int k, int32_t *indices) {
    for (int i = 0; i < k; i++) indices[i] = i;
    for (int i = k / 2; i-- > 0;) sift(values, indices, k, i);
    for (int i = k; (i += kernels->find_above(values + i, count - i, values[indices[0]])) < count; i++) {
        indices[0] = i;
        sift(values, indices, k, 0);
    }
    for (int size = k; size-- > 1;) {
        int32_t worst = indices[0];
        indices[0] = indices[size];
        indices[size] = worst;
        sift(values, indices, size, 0);
    }
}

static int32_t draw(const np_kernels *kernels, const np_sampler *sampler, const float *logits, int count,
                    double random) {
    int32_t ids[NP_CANDIDATES];
    double odds[NP_CANDIDATES], total = 0, mass = 0;
    int k = sampler->k < count ? sampler->k : count, kept = 0, chosen = 0;
    np_top_k(kernels, logits, count, k, ids);
    if (k == 1) return ids[0];
    double peak = logits[ids[0]];
    for (int i = 0; i < k; i++) total += odds[i] = exp(logits[ids[i]] - peak);
    do mass += odds[kept++];
    while (kept < k && odds[kept] >= sampler->min_p && (sampler->top_p == 1 || mass < sampler->top_p * total));
    mass = 0;
    for (int i = 0; i < kept; i++) odds[i] = mass += exp((logits[ids[i]] - peak) / sampler->temperature);
    while (chosen + 1 < kept && odds[chosen] <= random * mass) chosen++;
    return ids[chosen];
}

int32_t np_draw(const np_kernels *kernels, const np_sampler *sampler, const float *logits, int count) {
    return draw(kernels, sampler, logits, count, sampler->random[sampler->next]);
}

typedef struct {
    const np_kernels *kernels;
    const np_segment *segments;
    np_sampler *const *samplers;
    const float *rows;
    int width, used; /* random numbers, by earlier steps of an np_decode */
    int32_t *tokens;
} sampling;

static void sample_row(const void *context, int row, int thread) {
    (void)thread;
    const sampling *all = context;
    const np_segment *segment = all->segments;
    while (row >= segment->first_wanted + segment->wanted) segment++;
    const np_sampler *sampler = all->samplers[segment - all->segments];
    const float *logits = all->rows + (size_t)row * (size_t)all->width;
    int32_t token = all->kernels->all_finite(logits, (size_t)all->width) ? NP_NOT_DRAWN : NP_NOT_FINITE;
    if (sampler && token == NP_NOT_DRAWN)
        token = draw(all->kernels, sampler, logits, all->width,
                     sampler->random[sampler->next + all->used + row - segment->first_wanted]);
    all->tokens[row] = token;
}

void np_sample(const np_program *program, const np_step *step, np_pool *pool, const np_slot *slot,
               np_sampler *const *samplers, int used, int32_t *tokens) {
    const float *rows = (const float *)step->workspace + np_slot_start(program, step, slot);
    np_parallel(pool, step->wanted, sample_row,
                &(sampling){program->kernels, step->segments, samplers, rows, slot->width, used, tokens});
}
