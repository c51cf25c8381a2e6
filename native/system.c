#define _GNU_SOURCE
#include "system.h"

#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "api.h"

double np_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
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

void np_release(void *memory, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), body = round_to(bytes, page);
    munmap((uint8_t *)memory + round_to(bytes, 64) - body - page, body + 2 * page);
}

void np_touch(uint8_t *memory, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 4096) ((volatile uint8_t *)memory)[at] = 0;
}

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
