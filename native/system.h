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

typedef struct np_thread np_thread;

/* NULL on failure. The thread runs where its creator may, and leaves signals to the host's threads. */
np_thread *np_thread_start(void *(*function)(void *), void *argument);
void np_thread_join(np_thread *thread);
void np_yield(void);

/* A condition variable with its lock. */
typedef struct np_condition np_condition;

np_condition *np_condition_create(void); /* NULL on failure */
void np_condition_destroy(np_condition *condition);
void np_lock(np_condition *condition);
void np_unlock(np_condition *condition);
void np_wait(np_condition *condition);
void np_wake_all(np_condition *condition);

bool np_permit_tiles(void); /* whether this process may now use AMX */
bool np_arm_has_dotprod(void);
bool np_arm_has_i8mm(void);

#endif
