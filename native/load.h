/* How ops get at weights, wherever they lie. `scratch` has np_weight_scratch bytes. */
#ifndef NP_LOAD_H
#define NP_LOAD_H

#include "kernels/kernels.h"

/* Once true, it stays so, and the weight needs no scratch. */
static inline bool np_in_memory(const np_weight *weight) { return !__atomic_load_n(&weight->missing, __ATOMIC_ACQUIRE); }

const uint8_t *np_fetch_panel(np_weight *weight, int matrix, int panel, uint8_t *scratch);

/* Valid until the scratch is used again. */
static inline const uint8_t *np_panel(np_weight *weight, int matrix, int panel, uint8_t *scratch) {
    if (!np_in_memory(weight)) return np_fetch_panel(weight, matrix, panel, scratch);
    return weight->places[matrix] + (size_t)panel * weight->panel_bytes;
}

/* One row of a table, as floats. If that is in the file, only the row is read. */
void np_read_row(const np_kernels *kernels, np_weight *table, int64_t row, float *out, uint8_t *scratch);

/* Say that so many tokens are about to use a matrix, so that a disk can start on all of it. */
void np_expect(np_weight *weight, int matrix, int tokens);

/* Pack a matrix into its place, if it has one and steps fill places. */
void np_keep_matrix(np_weight *weight, int matrix, uint8_t *scratch);

/* Keep background packers off the cores until then, by np_seconds. */
void np_busy_until(double time);

#endif
