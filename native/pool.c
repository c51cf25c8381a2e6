/* Each thread owns a run of jobs and takes them from the front, so it reads memory in one long
 * stream. A thread that runs out steals from the back of the others', which keeps unequal cores
 * busy. A round ends when its jobs are done, not when every thread has shown up, so a worker that
 * is asleep or descheduled holds nobody up.
 *
 * A round costs a worker the same at any number of threads. It gives up after a few empty runs, and
 * looks at the rest only slowly, while it has nothing else to do. It counts its finished jobs in a
 * cache line of its own, and the caller adds those up.
 */
#include "pool.h"

#include <stdatomic.h>

#include "system.h"

#define LINE 128           /* apart by this much, two variables never share a cache line */
#define AWAKE_SECONDS 1e-3 /* longer than the gap between two tokens */

enum {
    MISSES = 2,     /* empty runs after which a thief gives up */
    LOOK_SPINS = 64 /* between an idle thread's further tries */
};

/* Spins before a waiting thread starts to offer its core to others. On macOS that can cost it the
 * core for a whole time slice, so there it first outwaits the gap between two stages. */
#ifdef __APPLE__
#define SPINS 16384
#else
#define SPINS 256
#endif

typedef struct {
    _Alignas(LINE) _Atomic uint64_t run; /* first job in the low half, end in the high half */
    _Alignas(LINE) atomic_uint finished; /* by this thread, in all rounds; it wraps */
    np_pool *pool;
    np_thread *thread;
} member;

struct np_pool {
    _Alignas(LINE) atomic_uint round;
    np_job *job; /* valid from a successful claim until that job is counted as finished */
    const void *context;
    _Alignas(LINE) unsigned given; /* jobs, in all rounds */
    int widest;
    _Alignas(LINE) atomic_int sleepers;
    atomic_bool closing;
    int threads, started;
    np_condition *wake;
    member members[];
};

/* A thread's progress through the others' runs, in one round. */
typedef struct {
    np_pool *pool;
    int thread, looked;
} thief;

static void relax(int spins) {
    if (spins >= SPINS) {
        np_yield();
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

/* Do what is left of one run. Returns whether anything was. */
static bool empty_run(np_pool *pool, int owner, int thread) {
    unsigned count = 0;
    for (int index; (index = claim(&pool->members[owner], owner != thread)) >= 0; count++)
        pool->job(pool->context, index, thread);
    if (count) atomic_fetch_add_explicit(&pool->members[thread].finished, count, memory_order_release);
    return count;
}

/* Runs only shrink, so each is looked at once. */
static void steal(thief *t, int misses) {
    while (misses && t->looked < t->pool->threads - 1)
        misses -= !empty_run(t->pool, (t->thread + ++t->looked) % t->pool->threads, t->thread);
}

static thief work(np_pool *pool, int thread) {
    thief t = {pool, thread, 0};
    /* With fewer jobs than threads, each is left to its owner for a moment. */
    if (empty_run(pool, thread, thread)) steal(&t, MISSES);
    return t;
}

static void idle(thief *t, int spins) {
    if (spins >= SPINS)
        steal(t, t->pool->threads); /* the owners may not be running at all */
    else if (spins % LOOK_SPINS == LOOK_SPINS - 1)
        steal(t, 1);
    relax(spins);
}

static unsigned await_round(thief *t, unsigned seen) {
    np_pool *pool = t->pool;
    double since = 0;
    for (int spins = 0; atomic_load(&pool->round) == seen; idle(t, spins++)) {
        if (spins == SPINS + 1) since = np_seconds();
        if (spins > SPINS + 1 && np_seconds() - since > AWAKE_SECONDS) {
            np_lock(pool->wake);
            atomic_fetch_add(&pool->sleepers, 1);
            while (atomic_load(&pool->round) == seen) np_wait(pool->wake);
            atomic_fetch_sub(&pool->sleepers, 1);
            np_unlock(pool->wake);
            break;
        }
    }
    return atomic_load(&pool->round);
}

static void *worker(void *argument) {
    member *self = argument;
    np_pool *pool = self->pool;
    thief t = {pool, (int)(self - pool->members), pool->threads};
    for (unsigned seen = 0;; t = work(pool, t.thread)) {
        seen = await_round(&t, seen);
        if (atomic_load(&pool->closing)) return NULL;
    }
}

static void start_round(np_pool *pool) {
    atomic_fetch_add(&pool->round, 1);
    if (atomic_load(&pool->sleepers)) {
        np_lock(pool->wake);
        np_wake_all(pool->wake);
        np_unlock(pool->wake);
    }
}

static bool is_finished(np_pool *pool) {
    unsigned total = 0;
    for (int i = 0; i < pool->threads; i++) total += atomic_load_explicit(&pool->members[i].finished, memory_order_acquire);
    return total == pool->given;
}

void np_parallel(np_pool *pool, int count, np_job *job, const void *context) {
    if (count > pool->widest) pool->widest = count;
    if (count <= 1 || pool->threads == 1) {
        for (int index = 0; index < count; index++) job(context, index, 0);
        return;
    }
    pool->job = job;
    pool->context = context;
    pool->given += (unsigned)count;
    int each = count / pool->threads, longer = count % pool->threads;
    for (int i = 0, first = 0, end; first < count; i++, first = end) {
        end = first + each + (i < longer);
        atomic_store_explicit(&pool->members[i].run, (uint64_t)end << 32 | (uint64_t)first, memory_order_release);
    }
    start_round(pool);
    thief t = work(pool, 0);
    for (int spins = 0; !is_finished(pool); spins += spins < SPINS) idle(&t, spins);
}

int np_pool_threads(const np_pool *pool) { return pool->threads; }

int np_pool_widest(np_pool *pool) {
    int widest = pool->widest;
    pool->widest = 0;
    return widest;
}

static size_t pool_bytes(int threads) { return sizeof(np_pool) + (size_t)threads * sizeof(member); }

np_pool *np_pool_create(int threads) {
    np_pool *pool = np_allocate(pool_bytes(threads)); /* a multiple of LINE, so aligned to one */
    if (!pool) return NULL;
    pool->threads = threads;
    pool->wake = np_condition_create();
    for (pool->started = 1; pool->wake && pool->started < threads; pool->started++) {
        member *self = &pool->members[pool->started];
        self->pool = pool;
        if (!(self->thread = np_thread_start(worker, self))) break;
    }
    if (pool->wake && pool->started == threads) return pool;
    np_pool_destroy(pool);
    return NULL;
}

void np_pool_destroy(np_pool *pool) {
    atomic_store(&pool->closing, true);
    start_round(pool);
    for (int i = 1; i < pool->started; i++) np_thread_join(pool->members[i].thread);
    if (pool->wake) np_condition_destroy(pool->wake);
    np_release(pool_bytes(pool->threads), pool);
}
