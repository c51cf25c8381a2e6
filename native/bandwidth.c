/* How fast the pool's threads can read memory. */
#include "kernels/kernels.h"
#include "pool.h"
#include "system.h"

enum { JOB = 1 << 16 }; /* bytes of each stream */

typedef struct {
    const np_kernels *kernels;
    const uint8_t *memory;
    size_t apart;
    np_reading reading;
} pass;

static void read_job(const void *context, int index, int thread) {
    const pass *r = context;
    (void)thread, r->kernels->read(r->memory + (size_t)index * JOB, JOB, r->apart, r->reading);
}

double np_read_rate(const np_kernels *kernels, np_pool *pool, const uint8_t *memory, size_t bytes,
                    np_reading reading) {
    int streams = reading.streams;
    size_t jobs = bytes / (size_t)streams / JOB - 1;
    size_t apart = jobs * JOB + 17 * 64; /* or the streams would share the same cache sets */
    double start = np_seconds();
    np_parallel(pool, (int)jobs, read_job, &(pass){.kernels = kernels, .memory = memory, .apart = apart, .reading = reading});
    return (double)(jobs * JOB) * streams / (np_seconds() - start);
}
