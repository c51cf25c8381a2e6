/* The passes over a whole row of logits that each generated token needs. */
#include "kernels/kernels.h"

int np_all_finite(const np_kernels *kernels, const float *values, size_t count) {
    return kernels->all_finite(values, count);
}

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
