/* The search for the line, value = step * level + base, that best fits a group of weights.

   Four groups are searched at once, one in each lane of a vector, so no sum crosses lanes:

       x[0] = { group0[0], group1[0], group2[0], group3[0] }
       x[1] = { group0[1], group1[1], group2[1], group3[1] } ...

   Every x86-64 and aarch64 CPU has vectors of four floats. Arithmetic bounds the search. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum { LANES = 4, LONGEST_GROUP = 32, SPAN = 256 };
typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));

typedef struct {
    float x[SPAN], importance[SPAN];
} span;

typedef struct {
    int size;
    float lowest, highest; /* the range of a level */
    lanes x[LONGEST_GROUP];
    lanes weight[LONGEST_GROUP]; /* of each value's squared error */
} groups;

typedef struct {
    lanes step, base;
} lines;

void load_groups(groups *g, const span *in, int at, int size, int lowest, int highest);

/* Most of the gain comes from the first few trials. */
typedef enum { THOROUGH = 1, QUICK = 2 } stride;

/* For levels on both sides of zero, and a base of zero. */
lines fit_symmetric(const groups *g, stride by);
/* For levels from zero up. The K types cannot store a base above zero. */
lines fit_affine(const groups *g, stride by, bool base_may_be_positive);

/* The weighted squared error when each value takes its nearest level. */
lanes misfit(const groups *g, lines line);
/* Writes each value's nearest level, counted from the lowest, and the value that it stands for. */
void round_to(const groups *g, lines line, uint8_t *levels, float *stored);
