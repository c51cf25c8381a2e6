/* Several steps of decoding in a row. Python's work between two steps runs from cold caches, and
 * would be a twelfth of a small model's time. */
#include <stdbool.h>

#include "pool.h"

int np_find_repeat(np_text *text, int most) {
    const int32_t *ids = text->ids, *last = ids + text->length - 1;
    int best = 0;
    for (int at = text->length - 2; at >= best && best < most; at--) {
        int length = 0;
        while (length <= at && length < most && ids[at - length] == last[-length]) length++;
        if (length > best) best = length, text->end = at + 1;
    }
    return best;
}

static bool is_due(np_until *until, int32_t token) {
    for (int i = 0; i < until->end_count; i++)
        if (token == until->ends[i]) return true;
    if (token < 0 || !until->text) return token < 0;
    until->text->ids[until->text->length++] = token;
    return np_find_repeat(until->text, until->repeat) == until->repeat;
}

static void move_on(np_step *step, int by) {
    for (np_segment *s = step->segments; s < step->segments + step->segment_count; s++) s->position += by, s->length += by;
}

int np_decode(const np_program *program, np_step *step, np_pool *pool, const np_slot *slot,
              np_sampler *const *samplers, np_until *const *untils, int steps, int32_t *tokens) {
    int done = 1;
    for (; done < steps; done++) {
        for (int s = 0; s < step->segment_count; s++)
            if (is_due(untils[s], step->ids[s] = *tokens++)) return done;
        move_on(step, 1);
        if (np_workspace_bytes(program, step, np_pool_threads(pool)) > step->capacity) return done;
        step->next = 0;
        np_run(program, step, pool, 3600);
        np_sample(program, step, pool, slot, samplers, done, tokens);
    }
    return done;
}
