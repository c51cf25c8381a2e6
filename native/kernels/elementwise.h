/* Kernels on one row of floats. They are a few percent of a step. */
#ifndef NP_ELEMENTWISE_H
#define NP_ELEMENTWISE_H

/* exp(x) for x <= 0, to about 2e-7. It is exactly 0 below -80, which keeps denormals out. */
INLINE vf exp_negative(vf x) {
    vf rounder = splat(0x1.8p23f); /* adding it leaves the nearest integer in the low bits */
    vf shifted = madd(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vf r = madd(n, splat(-1.42860677e-6f), madd(n, splat(-0.693145752f), x));
    vf p = madd(splat(8.31252e-3f), r, splat(4.189012e-2f));
    p = madd(madd(p, r, splat(0.16667114f)), r, splat(0.49999232f));
    p = madd(madd(p, r, splat(1)), r, splat(1));
    return (vf)(~(x < -80.0f) & (vi)(p * (vf)(((vu)shifted << 23) + 0x3F800000)));
}

INLINE vf exp_f(vf x) {
    vf root = exp_negative(-0.5f * abs_f(x));
    return choose(x < 0, exp_negative(-abs_f(x)), 1 / root * (1 / root));
}

INLINE vf sigmoid(vf x) {
    vf e = exp_negative(-abs_f(x));
    return choose(x < 0, e, splat(1)) / (1 + e);
}

INLINE vf tanh_f(vf x) {
    vf e = exp_negative(-2 * abs_f(x)), far = (1 - e) / (1 + e), square = x * x;
    vf near = x * madd(square, madd(square, splat(2.0f / 15), splat(-1.0f / 3)), splat(1));
    return choose(square < 0.01f, near, choose(x < 0, -far, far));
}

/* The normal distribution function, by Abramowitz and Stegun's formula 7.1.26 for erf. */
INLINE vf normal_cdf(vf x) {
    vf z = abs_f(x) * 0.70710678f, t = 1 / madd(z, splat(0.3275911f), splat(1));
    vf p = madd(madd(splat(1.061405429f), t, splat(-1.453152027f)), t, splat(1.421413741f));
    p = madd(madd(p, t, splat(-0.284496736f)), t, splat(0.254829592f));
    vf tail = 0.5f * p * t * exp_negative(-z * z);
    return choose(x < 0, tail, 1 - tail);
}

INLINE vf activation(int function, vf x) {
    switch (function) {
    case NP_SILU: return x * sigmoid(x);
    case NP_GELU: return x * normal_cdf(x);
    case NP_GELU_TANH: return x * sigmoid(x * madd(x * x, splat(0.0713548163f), splat(1.59576912f)));
    case NP_RELU: return choose(x < 0, (vf){0}, x);
    case NP_TANH: return tanh_f(x);
    case NP_SIGMOID: return sigmoid(x);
    case NP_EXP: return exp_f(x);
    default: return x;
    }
}

/* These are applied to a few values for each token, such as gates and positions. */
static float rare_activation(int function, float x) {
    switch (function) {
    case NP_SOFTPLUS: return (x > 0 ? x : 0) + log1pf(expf(-fabsf(x)));
    case NP_LOG: return logf(x);
    case NP_ABS: return fabsf(x);
    case NP_SIGN: return x > 0 ? 1 : x < 0 ? -1 : x;
    case NP_SQRT: return sqrtf(x);
    default: return floorf(x);
    }
}

static void activate(int function, const float *x, const float *factor, float *out, int count) {
    if (function == NP_SOFTPLUS || function >= NP_LOG) {
        for (int i = 0; i < count; i++) out[i] = rare_activation(function, x[i]) * (factor ? factor[i] : 1);
        return;
    }
    for (int i = 0; i < count; i += LANES) {
        vf y = activation(function, load_some(x + i, count - i));
        store_some(out + i, factor ? y * load_some(factor + i, count - i) : y, count - i);
    }
}

static void axpby(float a, const float *x, float b, const float *y, float *out, int count) {
    for (int i = 0; i < count; i += LANES) {
        vf sum = a * load_some(x + i, count - i);
        store_some(out + i, y ? madd(splat(b), load_some(y + i, count - i), sum) : sum, count - i);
    }
}

static void multiply_add(const float *x, const float *y, const float *z, float *out, int count) {
    for (int i = 0; i < count; i += LANES) {
        vf sum = z ? load_some(z + i, count - i) : (vf){0};
        store_some(out + i, madd(load_some(x + i, count - i), load_some(y + i, count - i), sum), count - i);
    }
}

static void clamp(const float *x, float low, float high, float *out, int count) {
    for (int i = 0; i < count; i += LANES) {
        vf y = load_some(x + i, count - i);
        store_some(out + i, choose(y < low, splat(low), choose(y > high, splat(high), y)), count - i);
    }
}

static void add_bias(const float *bias, int rows, int tokens, float *products) {
    for (int i = 0; i < rows; i += LANES) {
        vf some = load_some(bias + i, rows - i);
        for (float *at = products + i; at < products + tokens * NP_PANEL; at += NP_PANEL) store(at, load(at) + some);
    }
}

/* Each token's part is a cache miss of its own, so they are fetched well ahead. */
static void place(const float *products, int tokens, int rows, const float *residual, float *out, size_t stride) {
    for (size_t t = 0; t < (size_t)tokens; t++, products += NP_PANEL) {
        size_t at = t * stride;
        EACH(line, 2) if (t + 8 < (size_t)tokens) {
            __builtin_prefetch(out + at + 8 * stride + 16 * line * (rows > 16), 1);
            if (residual) __builtin_prefetch(residual + at + 8 * stride + 16 * line * (rows > 16));
        }
        if (rows < NP_PANEL)
            axpby(1, products, 1, residual ? residual + at : NULL, out + at, rows);
        else
            EACH(v, PANEL_VECTORS) {
                vf x = load(products + v * LANES);
                store(out + at + v * LANES, residual ? x + load(residual + at + v * LANES) : x);
            }
    }
}

/* Take the mean from each value. */
INLINE void centre(const float *x, float *out, int count) {
    vf sums = {0};
    for (int i = 0; i < count; i += LANES) sums += load_some(x + i, count - i);
    float mean = sum_lanes(sums) / (float)count;
    for (int i = 0; i < count; i += LANES) store_some(out + i, load_some(x + i, count - i) - mean, count - i);
}

static void norm(const np_norm *op, const float *x, float *out) {
    const float *weight = op->weight, *bias = op->bias;
    int count = op->size;
    if (op->centre) {
        centre(x, out, count);
        x = out;
    }
    vf squares[4] = {{0}};
    int i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        EACH(j, 4) squares[j] = madd(load(x + i + j * LANES), load(x + i + j * LANES), squares[j]);
    for (; i < count; i += LANES)
        squares[0] = madd(load_some(x + i, count - i), load_some(x + i, count - i), squares[0]);
    float mean = sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3])) / (float)count;
    float factor = mean < INFINITY ? 1 / sqrtf(mean + op->eps) : NAN; /* an overflow must not pass as 0 */
    for (i = 0; i < count; i += LANES) {
        vf y = load_some(x + i, count - i) * factor;
        if (weight) y *= load_some(weight + i, count - i);
        store_some(out + i, bias ? y + load_some(bias + i, count - i) : y, count - i);
    }
}

/* The compiler vectorizes this well for either stride. */
INLINE void rotate_pairs(const float *restrict x, const float *restrict angles, int pairs, int stride,
                         int apart, float *restrict out) {
    for (int i = 0; i < pairs; i++) {
        float a = x[i * stride], b = x[i * stride + apart];
        out[i * stride] = a * angles[i] - b * angles[pairs + i];
        out[i * stride + apart] = a * angles[pairs + i] + b * angles[i];
    }
}

static void rotate(const float *x, const float *angles, int pairs, bool halves, float *out) {
    if (halves)
        rotate_pairs(x, angles, pairs, 1, pairs, out);
    else
        rotate_pairs(x, angles, pairs, 2, 1, out);
}

static bool all_finite(const float *values, size_t count) {
    vi largest = {0};
    for (size_t i = 0; i < count; i += LANES)
        largest = max_i(largest, (vi)abs_f(load_some(values + i, count - i < LANES ? (int)(count - i) : LANES)));
    return max_lanes_i(largest) < 0x7F800000;
}

static int find_above(const float *values, int count, float floor) {
    int i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        vi above = {0};
        EACH(j, 4) above |= load(values + i + j * LANES) > floor;
        if (max_lanes_i(above & 1)) break;
    }
    while (i < count && !(values[i] > floor)) i++;
    return i;
}

/* The least that a kernel could do with a multiple of 256 bytes. */
static uint32_t read_memory(const uint8_t *memory, size_t bytes, size_t apart, np_reading reading) {
    vi seen = {0};
    for (size_t at = 0; at < bytes; at += 256)
        for (size_t stream = 0; stream < (size_t)reading.streams; stream++) {
            const uint8_t *from = memory + stream * apart + at;
            prefetch_ahead(reading, from, 4);
            EACH(i, 64 / LANES) seen |= (vi)load(from + i * LANES * 4);
        }
    return (uint32_t)max_lanes_i(seen);
}

#endif
