#include "ops/lora.h"

static const np_lora *lora_of(const np_stage *stage, int row, int matrix) {
    const np_lora *table = stage->places[row].segment->adapter;
    int number = stage->op->linear.matrices[matrix].number;
    return table && table[number].rank ? &table[number] : NULL;
}

static int row_floats(const np_stage *stage) { return stage->op->linear.count * stage->step->rank; }

size_t np_lora_bytes(const np_stage *stage) { return sizeof(float) * (size_t)stage->rows * (size_t)row_floats(stage); }

void np_lora_down(const np_stage *stage, int row, const float *x, float *narrow) {
    int columns = stage->op->in[0].width;
    size_t padded = (size_t)np_ceil_div(columns, 32) * 32;
    narrow += (size_t)row * (size_t)row_floats(stage);
    for (int m = 0; m < stage->op->linear.count; m++, narrow += stage->step->rank) {
        const np_lora *lora = lora_of(stage, row, m);
        for (int r = 0; lora && r < lora->rank; r++)
            narrow[r] = lora->scale * stage->kernels->dot_f16(lora->a + (size_t)r * padded, x, columns);
    }
}

void np_lora_up(const np_stage *stage, int matrix, int panel, int first, int count, const float *narrow, float *tile) {
    for (int start = 0, end = 0; start < count; start = end) {
        const np_lora *lora = lora_of(stage, first + start, matrix);
        while (end < count && lora_of(stage, first + end, matrix) == lora) end++;
        if (!lora) continue;
        const float *x = narrow + (size_t)(first + start) * (size_t)row_floats(stage) + matrix * stage->step->rank;
        stage->kernels->add_product(lora->b + (size_t)panel * np_panel_bytes(NP_F16, lora->rank), lora->rank, x,
                                    row_floats(stage), end - start, tile + start * NP_PANEL);
    }
}
