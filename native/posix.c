/* system.h and machine.h on Linux and macOS. */
#define _GNU_SOURCE
#include "system.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "api.h"

double np_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void np_sleep(double seconds) {
    nanosleep(&(struct timespec){(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)}, NULL);
}

int np_read_file(int file, int64_t offset, uint8_t *to, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pread(file, to + done, bytes - done, (off_t)(offset + (int64_t)done));
        if (count == 0) return NP_CUT_SHORT;
        if (count < 0 && errno != EINTR) return errno;
        if (count > 0) done += (size_t)count;
    }
    return 0;
}

void np_read_ahead(int file, int64_t offset, size_t bytes) {
    enum { PIECE = 256 << 10 }; /* Linux ignores the part of a hint that is past one request to the disk */
    for (size_t done = 0; done < bytes; done += PIECE) {
        int size = bytes - done < PIECE ? (int)(bytes - done) : PIECE;
#ifdef __APPLE__
        fcntl(file, F_RDADVISE, &(struct radvisory){(off_t)(offset + (int64_t)done), size});
#else
        posix_fadvise(file, (off_t)(offset + (int64_t)done), size, POSIX_FADV_WILLNEED);
#endif
    }
}

static size_t round_to(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

/* [guard][slack, then the buffer][guard]: the buffer ends at a guard, since overruns go forward. */
void *np_allocate(size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), body = round_to(bytes, page);
    if (bytes == 0 || bytes > SIZE_MAX / 2) return NULL;
    uint8_t *start = mmap(NULL, body + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    if (mprotect(start + page, body, PROT_READ | PROT_WRITE) != 0) {
        munmap(start, body + 2 * page);
        return NULL;
    }
#ifdef MADV_HUGEPAGE
    madvise(start + page, body, MADV_HUGEPAGE); /* fewer faults make loading quicker */
#endif
    return start + page + body - round_to(bytes, 64);
}

void np_release(size_t bytes, void *memory) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), body = round_to(bytes, page);
    munmap((uint8_t *)memory + round_to(bytes, 64) - body - page, body + 2 * page);
}

void np_touch(uint8_t *memory, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 4096) ((volatile uint8_t *)memory)[at] = 0;
}

#ifdef __linux__
#include <sys/syscall.h>

int np_interleave(void *memory, size_t bytes) {
    enum { NODES = 1024, DEFAULT = 0, INTERLEAVE = 3, MEMS_ALLOWED = 4 };
    unsigned long nodes[NODES / (8 * sizeof(long))] = {0}, most = NODES;
    size_t slack = (uintptr_t)memory % (size_t)sysconf(_SC_PAGESIZE);
    int policy = -1;
    return syscall(SYS_get_mempolicy, &policy, NULL, 0ul, NULL, 0ul) == 0 && policy == DEFAULT &&
           syscall(SYS_get_mempolicy, NULL, nodes, most, NULL, (unsigned long)MEMS_ALLOWED) == 0 &&
           syscall(SYS_mbind, (uint8_t *)memory - slack, bytes + slack, (unsigned long)INTERLEAVE, nodes, most, 0ul) == 0;
}
#else
int np_interleave(void *memory, size_t bytes) { return (void)memory, (void)bytes, 0; }
#endif

struct np_thread {
    pthread_t handle;
};

np_thread *np_thread_start(void *(*function)(void *), void *argument) {
    np_thread *thread = malloc(sizeof *thread);
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    bool started = thread && pthread_create(&thread->handle, NULL, function, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) return thread;
    free(thread);
    return NULL;
}

void np_thread_join(np_thread *thread) {
    pthread_join(thread->handle, NULL);
    free(thread);
}

void np_yield(void) { sched_yield(); }

struct np_condition {
    pthread_mutex_t mutex;
    pthread_cond_t variable;
};

np_condition *np_condition_create(void) {
    np_condition *condition = malloc(sizeof *condition);
    if (!condition) return NULL;
    pthread_mutex_init(&condition->mutex, NULL);
    pthread_cond_init(&condition->variable, NULL);
    return condition;
}

void np_condition_destroy(np_condition *condition) {
    pthread_cond_destroy(&condition->variable);
    pthread_mutex_destroy(&condition->mutex);
    free(condition);
}

void np_lock(np_condition *condition) { pthread_mutex_lock(&condition->mutex); }
void np_unlock(np_condition *condition) { pthread_mutex_unlock(&condition->mutex); }
void np_wait(np_condition *condition) { pthread_cond_wait(&condition->variable, &condition->mutex); }
void np_wake_all(np_condition *condition) { pthread_cond_broadcast(&condition->variable); }

#if defined(__x86_64__) && defined(__linux__)
bool np_permit_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#else
bool np_permit_tiles(void) { return true; }
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

bool np_arm_has_dotprod(void) { return getauxval(AT_HWCAP) >> 20 & 1; } /* HWCAP_ASIMDDP */
bool np_arm_has_i8mm(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }   /* HWCAP2_I8MM */

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has(const char *feature) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, NULL, 0) == 0 && value;
}

bool np_arm_has_dotprod(void) { return has("hw.optional.arm.FEAT_DotProd"); }
bool np_arm_has_i8mm(void) { return has("hw.optional.arm.FEAT_I8MM"); }

#else
bool np_arm_has_dotprod(void) { return false; }
bool np_arm_has_i8mm(void) { return false; }
#endif
