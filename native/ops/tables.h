/* What the ops that gather rows share. */
#ifndef NP_TABLES_H
#define NP_TABLES_H

#include "ops/stage.h"

static inline void np_table_row(const np_kernels *kernels, const np_matrix *table, int row, int columns, float *out) {
    const uint8_t *panel = table->panels + (size_t)(row / NP_PANEL) * np_panel_bytes(table->type, columns);
    kernels->read_row(table->type, panel, row % NP_PANEL, columns, out);
    if (table->scales) kernels->axpby(*table->scales, out, 0, NULL, out, columns);
}

#endif
