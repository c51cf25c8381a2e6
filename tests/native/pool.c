/* Every job runs once and its writes are seen, with workers spinning, asleep and outnumbering the
 * cores. The counters are plain ints, so that ThreadSanitizer judges the pool's ordering. */
#define _GNU_SOURCE
#include "../../native/pool.c"

#include <stdio.h>
#include <unistd.h>

enum { MOST = 300, ROUNDS = 3000 };

typedef struct {
    int round, threads;
} task;

static int visits[MOST], by_thread[64];

static void visit(const void *context, int index, int thread) {
    const task *t = context;
    visits[index] += thread < t->threads ? t->round : -1;
    by_thread[thread]++;
    if (t->round % 100 == 0 && index == 0) usleep(300); /* a slow core, to be stolen from */
}

static int stress(int threads) {
    np_pool *pool = np_pool_create(threads);
    int wrong = 0;
    for (int round = 1; round <= ROUNDS; round++) {
        int count = round * 7919 % MOST;
        np_parallel(pool, count, visit, &(task){round, threads});
        for (int i = 0; i < MOST; i++) {
            wrong += visits[i] != (i < count ? round : 0);
            visits[i] = 0;
        }
        if (round % 500 == 0) usleep(5000); /* long enough for the workers to fall asleep */
    }
    np_pool_destroy(pool);
    printf("%d threads: %d wrong\n", threads, wrong);
    return wrong;
}

static void count(const void *context, int index, int thread) { (void)index, (void)thread, ++*(int *)context; }

/* In a pool whose workers never run: how many runs one looks at when only its own has jobs, and that
 * the caller alone finishes a round. */
static int without_workers(int threads) {
    np_pool *pool = np_allocate(pool_bytes(threads));
    int jobs = 0;
    *pool = (np_pool){.job = count, .context = &jobs, .given = 4, .threads = threads};
    pool->members[1].run = 4ull << 32;
    int looked = work(pool, 1).looked;
    np_parallel(pool, 1000, count, &jobs);
    np_release(pool_bytes(threads), pool);
    printf("%d threads: a worker looks at %d other runs\n", threads, looked);
    return looked != 2 || jobs != 1004;
}

int main(void) {
    for (int i = 0; i < 100; i++) np_pool_destroy(np_pool_create(1 + i % 5));
    int wrong = without_workers(4) + without_workers(64) + without_workers(1024);
    wrong += stress(1) + stress(2) + stress(5) + stress(64);
    return wrong != 0 || by_thread[1] == 0;
}
