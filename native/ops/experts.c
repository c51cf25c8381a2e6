#include "ops/experts.h"

int np_group_by_expert(const float *choices, int items, int experts, int *order, np_group *groups) {
    for (int e = 0; e < experts; e++) groups[e] = (np_group){.expert = e};
    for (int i = 0; i < items; i++) groups[(int)choices[i]].count++;
    for (int e = 0, end = 0; e < experts; e++) groups[e].first = end += groups[e].count;
    for (int i = items; i-- > 0;) order[--groups[(int)choices[i]].first] = i;
    int used = 0;
    for (int e = 0; e < experts; e++)
        if (groups[e].count) groups[used++] = groups[e];
    return used;
}
