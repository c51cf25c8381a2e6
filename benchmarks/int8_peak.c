/* This machine's peak multiply-adds a second on one core, from registers alone.
 *
 *     cc -O2 -march=native benchmarks/int8_peak.c -o /tmp/int8_peak && /tmp/int8_peak
 */
#include <stdio.h>
#include <time.h>

#define TWELVE(step) step(2) step(3) step(4) step(5) step(6) step(7) step(8) step(9) step(10) step(11) step(12) step(13)

#define MEASURE(name, multiply_adds, step)                                           \
    do {                                                                             \
        double best = 0;                                                             \
        for (int round = 0; round < 20; round++) {                                   \
            struct timespec a, b;                                                    \
            clock_gettime(CLOCK_MONOTONIC, &a);                                      \
            for (int i = 0; i < 5000000; i++) __asm__ volatile(TWELVE(step));        \
            clock_gettime(CLOCK_MONOTONIC, &b);                                      \
            double ns = (b.tv_sec - a.tv_sec) * 1e9 + (b.tv_nsec - a.tv_nsec);       \
            if (6e7 * multiply_adds / ns > best) best = 6e7 * multiply_adds / ns;    \
        }                                                                            \
        printf("%6.1f G/s  %s\n", best, name);                                       \
    } while (0)

int main(void) {
#if defined(__AVX512VNNI__)
#define VNNI(n) "vpdpbusd %zmm0, %zmm1, %zmm" #n "\n"
#define FLOATS(n) "vfmadd231ps %zmm0, %zmm1, %zmm" #n "\n"
    __asm__ volatile("vzeroall");
    MEASURE("f32 (vfmadd)", 16, FLOATS);
    MEASURE("int8 into int32 (vpdpbusd)", 64, VNNI);
#elif defined(__AVX2__)
#define SHORTS(n) "vpmaddubsw %ymm0, %ymm1, %ymm14\n vpaddw %ymm14, %ymm" #n ", %ymm" #n "\n"
#define INTS(n) "vpmaddwd %ymm0, %ymm1, %ymm14\n vpaddd %ymm14, %ymm" #n ", %ymm" #n "\n"
#define FLOATS(n) "vfmadd231ps %ymm0, %ymm1, %ymm" #n "\n"
    __asm__ volatile("vzeroall");
    MEASURE("f32 (vfmadd)", 8, FLOATS);
    MEASURE("int16 into int32 (vpmaddwd)", 16, INTS);
    MEASURE("int8 into int16 (vpmaddubsw)", 32, SHORTS);
#elif defined(__ARM_FEATURE_DOTPROD)
#define SDOT(n) "sdot v" #n ".4s, v0.16b, v1.16b\n"
    MEASURE("int8 into int32 (sdot)", 16, SDOT);
#else
    puts("compile with -march=native, on a processor with AVX2 or NEON dot products");
#endif
    return 0;
}
