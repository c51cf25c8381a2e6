/* What the ops that gather rows share. */
#ifndef NP_TABLES_H
#define NP_TABLES_H

#include "load.h"
#include "ops/stage.h"

static inline np_needs np_table_needs(const np_matrix *table) {
    return (np_needs){.each_thread = np_in_memory(table->weight) ? 0 : np_weight_scratch(table->weight)};
}

static inline void np_table_row(const np_kernels *kernels, const np_matrix *table, int row, float *out, uint8_t *scratch) {
    np_read_row(kernels, table->weight, row, out, scratch);
    if (table->scales) kernels->axpby(*table->scales, out, 0, NULL, out, table->weight->columns);
}

#endif
