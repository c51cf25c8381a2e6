/* One token's update of a strip of a recurrent state. A prompt keeps the strip in the first cache, and
 * is bound by multiply-adds; decoding is bound by reading and writing it. */
#ifndef NP_KERNEL_SCAN_H
#define NP_KERNEL_SCAN_H

#define STRIP_VECTORS (NP_STRIP / LANES)

/* k @ state, as two chains of multiply-adds for each vector. */
INLINE void recall(const np_update *u, vf *sums) {
    vf chains[2][STRIP_VECTORS] = {{{0}}};
    for (int i = 0; i < u->key_size; i += 2)
        EACH(j, 2) if (i + j < u->key_size) EACH(v, STRIP_VECTORS)
            chains[j][v] = madd(load(u->from + (i + j) * NP_STRIP + v * LANES), splat(u->k[i + j]), chains[j][v]);
    EACH(v, STRIP_VECTORS) sums[v] = chains[0][v] + chains[1][v];
}

static void scan(const np_update *update, float *out) {
    np_update u = *update;
    vf written[STRIP_VECTORS], sums[STRIP_VECTORS], decay = splat(u.decay);
    EACH(v, STRIP_VECTORS) written[v] = v * LANES < u.columns ? load_some(u.v + v * LANES, u.columns - v * LANES) : (vf){0};
    if (u.beta) {
        recall(&u, sums);
        EACH(v, STRIP_VECTORS) written[v] = *u.beta * (written[v] - decay * sums[v]);
    }
    EACH(v, STRIP_VECTORS) sums[v] = (vf){0};
    /* A segment's first token finds the strip in memory, and its thread's next job is the next strip. */
    size_t ahead = u.from == u.to ? 0 : sizeof(float) * NP_STRIP * (size_t)u.key_size;
    for (int i = 0; i < u.key_size; i++, u.from += NP_STRIP, u.to += NP_STRIP) {
        vf k = splat(u.k[i]), q = splat(u.q[i]);
        if (ahead) EACH(line, 2) {
            prefetch_far((uintptr_t)u.from + ahead + 64u * (unsigned)line);
            prefetch_far((uintptr_t)u.to + ahead + 64u * (unsigned)line);
        }
        EACH(v, STRIP_VECTORS) {
            vf state = madd(k, written[v], load(u.from + v * LANES) * decay);
            store(u.to + v * LANES, state);
            sums[v] = madd(q, state, sums[v]);
        }
    }
    EACH(v, STRIP_VECTORS) if (v * LANES < u.columns) store_some(out + v * LANES, sums[v] * u.scale, u.columns - v * LANES);
}

#endif
