/* The ops that a graph starts from. */
#include <string.h>

#include "ops/tables.h"

static np_needs embed_needs(const np_stage *stage) { return np_table_needs(&stage->op->embed); }

static void embed(const np_row *r) {
    const np_matrix *table = &r->op->embed;
    int id = r->stage->step->ids[r->stage->places[r->index].token];
    if (r->op->in[0].width) id = *r->x >= (float)table->rows ? table->rows - 1 : *r->x > 0 ? (int)*r->x : 0;
    np_table_row(r->kernels, table, id, r->out, r->scratch);
}

static void constant(const np_row *r) { memcpy(r->out, r->op->constant, sizeof(float) * (size_t)r->width); }
static void position(const np_row *r) { *r->out = (float)np_position(r->stage, r->index); }

static void after(const np_row *r) {
    np_place place = r->stage->places[r->index];
    int at = place.segment->first;
    while (at < place.token && r->stage->step->ids[at] != r->op->after.token) at++;
    *r->out = at < place.token;
}

static void given(const np_row *r) {
    const np_token *token = np_token_of(r->stage, r->index);
    memcpy(r->out, token && token->row ? token->row + r->op->given.start : r->x, sizeof(float) * (size_t)r->width);
}

const np_op_kind np_after_op = {.row = after}, np_given_op = {.row = given};
const np_op_kind np_embed_op = {.needs = embed_needs, .row = embed};
const np_op_kind np_constant_op = {.row = constant}, np_position_op = {.row = position};
