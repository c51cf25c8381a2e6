/* The calls that differ between operating systems. */
#ifndef NP_SYSTEM_H
#define NP_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

double np_seconds(void);
void np_sleep(double seconds);

/* Returns 0 once all the bytes are read, and otherwise an errno or NP_CUT_SHORT. */
int np_read_file(int file, int64_t offset, uint8_t *to, size_t bytes);
void np_read_ahead(int file, int64_t offset, size_t bytes); /* a hint, which does not wait */

bool np_arm_has_dotprod(void);
bool np_arm_has_i8mm(void);

#endif
