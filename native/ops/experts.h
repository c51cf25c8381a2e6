/* Group a LINEAR's work by expert, so that each chosen matrix is read once.
 *
 * An item is one row's product with one of its choices: item row * k + choice, of k. The items are
 * sorted by expert, and a group is a run of them. A plain matrix is one group, whose items are the rows.
 */
#ifndef NP_EXPERTS_H
#define NP_EXPERTS_H

#include "ops/stage.h"

typedef struct {
    int expert, first, count;
} np_group;

/* Fill `order` with the sorted items and `groups`, which has room for every expert. Return how many. */
int np_group_by_expert(const float *choices, int items, int experts, int *order, np_group *groups);

#endif
