/* system.h and machine.h on Windows. A file is a HANDLE, which always fits in 32 bits. */
#include "system.h"

#include "api.h" /* first, since windows.h defines `near` and `far` away */

#include <errno.h>
#include <process.h>
#include <stdlib.h>
#include <windows.h>

enum { PAGE = 4096, MOST_READ = 1 << 30, STACK = 4 << 20 };

double np_seconds(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return (double)now.QuadPart / (double)rate.QuadPart;
}

void np_sleep(double seconds) { Sleep((DWORD)(seconds * 1e3)); }

int np_read_file(int file, int64_t offset, uint8_t *to, size_t bytes) {
    for (DWORD count; bytes; bytes -= count, to += count, offset += count) {
        OVERLAPPED place = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
        if (!ReadFile((HANDLE)(intptr_t)file, to, bytes < MOST_READ ? (DWORD)bytes : MOST_READ, &count, &place))
            return GetLastError() == ERROR_HANDLE_EOF ? NP_CUT_SHORT : EIO;
        if (count == 0) return NP_CUT_SHORT;
    }
    return 0;
}

void np_read_ahead(int file, int64_t offset, size_t bytes) { (void)file, (void)offset, (void)bytes; }

static size_t round_to(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

/* As in posix.c. The guards are reserved, and never committed. */
void *np_allocate(size_t bytes) {
    size_t body = round_to(bytes, PAGE);
    if (bytes == 0 || bytes > SIZE_MAX / 2) return NULL;
    uint8_t *start = VirtualAlloc(NULL, body + 2 * PAGE, MEM_RESERVE, PAGE_NOACCESS);
    if (!start) return NULL;
    if (VirtualAlloc(start + PAGE, body, MEM_COMMIT, PAGE_READWRITE)) return start + PAGE + body - round_to(bytes, 64);
    VirtualFree(start, 0, MEM_RELEASE);
    return NULL;
}

void np_release(size_t bytes, void *memory) {
    VirtualFree((uint8_t *)memory + round_to(bytes, 64) - round_to(bytes, PAGE) - PAGE, 0, MEM_RELEASE);
}

void np_touch(uint8_t *memory, size_t bytes) {
    for (size_t at = 0; at < bytes; at += PAGE) ((volatile uint8_t *)memory)[at] = 0;
}

int np_interleave(void *memory, size_t bytes) { return (void)memory, (void)bytes, 0; }

struct np_thread {
    HANDLE handle;
    void *(*function)(void *);
    void *argument;
};

static unsigned __stdcall run_thread(void *context) {
    np_thread *thread = context;
    thread->function(thread->argument);
    return 0;
}

np_thread *np_thread_start(void *(*function)(void *), void *argument) {
    np_thread *thread = malloc(sizeof *thread);
    if (!thread) return NULL;
    *thread = (np_thread){NULL, function, argument};
    thread->handle = (HANDLE)_beginthreadex(NULL, STACK, run_thread, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (thread->handle) return thread;
    free(thread);
    return NULL;
}

void np_thread_join(np_thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
    free(thread);
}

void np_yield(void) { SwitchToThread(); }

struct np_condition {
    SRWLOCK lock;
    CONDITION_VARIABLE variable;
};

np_condition *np_condition_create(void) { return calloc(1, sizeof(np_condition)); } /* both start as zeros */
void np_condition_destroy(np_condition *condition) { free(condition); }
void np_lock(np_condition *condition) { AcquireSRWLockExclusive(&condition->lock); }
void np_unlock(np_condition *condition) { ReleaseSRWLockExclusive(&condition->lock); }
void np_wait(np_condition *condition) { SleepConditionVariableSRW(&condition->variable, &condition->lock, INFINITE, 0); }
void np_wake_all(np_condition *condition) { WakeAllConditionVariable(&condition->variable); }

bool np_permit_tiles(void) { return true; }
bool np_arm_has_dotprod(void) { return false; }
bool np_arm_has_i8mm(void) { return false; }
