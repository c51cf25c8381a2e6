/* The ops that work value by value, or along one row. */
#include <math.h>

#include "ops/stage.h"

/* The second input at the result's width: each value of a narrower one is repeated. */
static const float *second(const np_row *r) {
    int width = r->op->in[1].width, each = r->width / width;
    if (each == 1) return r->y;
    for (int i = 0; i < width; i++) {
        float value = r->y[i], *run = r->out + i * each;
        for (int j = 0; j < each; j++) run[j] = value;
    }
    return r->out;
}

static void add(const np_row *r) { r->kernels->axpby(1, r->x, 1, second(r), r->out, r->width); }
static void mul(const np_row *r) { r->kernels->activate(NP_IDENTITY, r->x, second(r), r->out, r->width); }
static void scale(const np_row *r) { r->kernels->axpby(r->op->scale.factor, r->x, 0, NULL, r->out, r->width); }
static void activate(const np_row *r) { r->kernels->activate(r->op->activate.function, r->x, NULL, r->out, r->width); }
static void clamp(const np_row *r) { r->kernels->clamp(r->x, r->op->clamp.low, r->op->clamp.high, r->out, r->width); }
static void norm(const np_row *r) { np_normalize(r->kernels, &r->op->norm, r->x, r->out, r->width); }

static void divide(const np_row *r) {
    const float *by = second(r);
    for (int i = 0; i < r->width; i++) r->out[i] = r->x[i] / by[i];
}

static void greater(const np_row *r) {
    const float *than = second(r);
    for (int i = 0; i < r->width; i++) r->out[i] = r->x[i] > than[i];
}

static float total(const float *x, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += x[i];
    return (float)sum;
}

static void sum(const np_row *r) {
    int each = r->op->in[0].width / r->width;
    for (int i = 0; i < r->width; i++) r->out[i] = total(r->x + i * each, each);
}

static void softmax(const np_row *r) {
    float peak = -INFINITY;
    for (int i = 0; i < r->width; i++) peak = r->x[i] > peak ? r->x[i] : peak;
    for (int i = 0; i < r->width; i++) r->out[i] = r->x[i] - peak;
    r->kernels->activate(NP_EXP, r->out, NULL, r->out, r->width);
    r->kernels->axpby(1 / total(r->out, r->width), r->out, 0, NULL, r->out, r->width);
}

const np_op_kind np_add_op = {.row = add}, np_mul_op = {.row = mul}, np_divide_op = {.row = divide},
                 np_scale_op = {.row = scale}, np_activate_op = {.row = activate}, np_clamp_op = {.row = clamp},
                 np_norm_op = {.row = norm}, np_sum_op = {.row = sum}, np_softmax_op = {.row = softmax},
                 np_greater_op = {.row = greater};
