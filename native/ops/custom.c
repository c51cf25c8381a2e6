/* A plugin's own op, through nopal_op.h. */
#include "ops/stage.h"

static void call(const np_row *r) {
    const np_custom *op = &r->op->custom;
    const float *inputs[4];
    int32_t widths[4], count = 0;
    for (; count < 4 && r->op->in[count].width; count++) {
        inputs[count] = np_at(r->stage, &r->op->in[count], r->index);
        widths[count] = r->op->in[count].width;
    }
    op->function(&(nopal_row){.output = r->out, .inputs = inputs, .input_widths = widths, .constants = op->constants,
                              .constant_sizes = op->sizes, .output_width = r->width, .input_count = count,
                              .constant_count = op->count});
}

const np_op_kind np_custom_op = {.row = call};
