/* A persistent fork-join pool. One thread at a time may give it work. */
#ifndef NP_POOL_H
#define NP_POOL_H

#include "api.h"

typedef void np_job(const void *context, int index, int thread);

int np_pool_threads(const np_pool *pool);

/* Run jobs 0 to count - 1, and return when all are done. The caller works too, as thread 0. */
void np_parallel(np_pool *pool, int count, np_job *job, const void *context);

#endif
