/* Each thread owns a run of jobs and takes them from the front, so it reads memory in one long
 * stream. A thread that runs out steals from the back of the others', which keeps unequal cores
 * busy. A round ends when its jobs are done, not when every thread has shown up, so a worker that
 * is asleep or descheduled holds nobody up.
 */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"

#define LINE 128           /* apart by this much, two variables never share a cache line */
#define AWAKE_SECONDS 1e-3 /* longer than the gap between two tokens */

/* Spins before a waiting thread starts to offer its core to others. On macOS that can cost it the
 * core for a whole time slice, so there it first outwaits the gap between two stages. */
#ifdef __APPLE__
#define SPINS 16384
#else
#define SPINS 256
#endif

typedef struct {
    _Alignas(LINE) _Atomic uint64_t run; /* first job in the low half, end in the high half */
    np_pool *pool;
    pthread_t handle;
} member;

struct np_pool {
    _Alignas(LINE) atomic_uint round;
    np_job *job; /* valid from a successful claim until that job is counted as done */
    const void *context;
    _Alignas(LINE) atomic_int done;
    _Alignas(LINE) atomic_int sleepers;
    atomic_bool closing;
    int threads, started;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    member members[];
};

static void relax(int spins) {
    if (spins >= SPINS) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static int claim(member *owner, bool from_back) {
    uint64_t run = atomic_load_explicit(&owner->run, memory_order_relaxed);
    while ((uint32_t)run < run >> 32) {
        uint64_t rest = from_back ? run - (1ull << 32) : run + 1;
        if (atomic_compare_exchange_weak_explicit(&owner->run, &run, rest, memory_order_acquire,
                                                  memory_order_relaxed))
            return (int)(from_back ? rest >> 32 : (uint32_t)run);
    }
    return -1;
}

static void work(np_pool *pool, int thread) {
    int finished = 0;
    for (int i = 0; i < pool->threads; i++) {
        member *owner = &pool->members[(thread + i) % pool->threads];
        for (int index; (index = claim(owner, i > 0)) >= 0; finished++)
            pool->job(pool->context, index, thread);
    }
    if (finished) atomic_fetch_add_explicit(&pool->done, finished, memory_order_release);
}

static unsigned await_round(np_pool *pool, unsigned seen) {
    double since = 0;
    for (int spins = 0; atomic_load(&pool->round) == seen; relax(spins++)) {
        if (spins == SPINS) since = np_seconds();
        if (spins > SPINS && np_seconds() - since > AWAKE_SECONDS) {
            pthread_mutex_lock(&pool->mutex);
            atomic_fetch_add(&pool->sleepers, 1);
            while (atomic_load(&pool->round) == seen) pthread_cond_wait(&pool->wake, &pool->mutex);
            atomic_fetch_sub(&pool->sleepers, 1);
            pthread_mutex_unlock(&pool->mutex);
            break;
        }
    }
    return atomic_load(&pool->round);
}

static void *worker(void *argument) {
    member *self = argument;
    np_pool *pool = self->pool;
    for (unsigned seen = 0;;) {
        seen = await_round(pool, seen);
        if (atomic_load(&pool->closing)) return NULL;
        work(pool, (int)(self - pool->members));
    }
}

static void start_round(np_pool *pool) {
    atomic_fetch_add(&pool->round, 1);
    if (atomic_load(&pool->sleepers)) {
        pthread_mutex_lock(&pool->mutex);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->mutex);
    }
}

void np_parallel(np_pool *pool, int count, np_job *job, const void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (int index = 0; index < count; index++) job(context, index, 0);
        return;
    }
    pool->job = job;
    pool->context = context;
    atomic_store_explicit(&pool->done, 0, memory_order_relaxed);
    uint64_t jobs = (uint64_t)count, threads = (uint64_t)pool->threads;
    for (uint64_t i = 0; i < threads; i++) {
        uint64_t first = (jobs * i + threads - 1) / threads;
        uint64_t end = (jobs * (i + 1) + threads - 1) / threads;
        atomic_store_explicit(&pool->members[i].run, end << 32 | first, memory_order_release);
    }
    start_round(pool);
    work(pool, 0);
    for (int spins = 0; atomic_load_explicit(&pool->done, memory_order_acquire) < count;
         spins += spins < SPINS)
        relax(spins);
}

int np_pool_threads(const np_pool *pool) { return pool->threads; }

np_pool *np_pool_create(int threads) {
    size_t bytes = sizeof(np_pool) + (size_t)threads * sizeof(member);
    np_pool *pool = aligned_alloc(LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->threads = threads;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);

    /* Workers inherit a mask that leaves the host's signals to the host's threads. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    for (pool->started = 1; pool->started < threads; pool->started++) {
        member *self = &pool->members[pool->started];
        self->pool = pool;
        if (pthread_create(&self->handle, NULL, worker, self) != 0) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (pool->started == threads) return pool;
    np_pool_destroy(pool);
    return NULL;
}

void np_pool_destroy(np_pool *pool) {
    atomic_store(&pool->closing, true);
    start_round(pool);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->members[i].handle, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    free(pool);
}
