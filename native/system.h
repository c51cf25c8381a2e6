/* The calls that differ between operating systems. */
#ifndef NP_SYSTEM_H
#define NP_SYSTEM_H

#include <stdbool.h>

double np_seconds(void);
bool np_arm_has_dotprod(void);
bool np_arm_has_i8mm(void);

#endif
