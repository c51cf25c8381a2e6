/* Which kernel sets this CPU runs. This file is compiled with no instruction-set flags. */
#include "kernels/kernels.h"
#include "system.h"

extern const np_kernels np_portable, np_avx2, np_avxvnni, np_avx512, np_neon, np_dotprod, np_i8mm;
const np_kernels *np_amx(void);

#ifdef __x86_64__
#include <cpuid.h>

/* The builtins also check that the operating system saves the wide registers. */
static inline bool has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static inline bool has_avxvnni(void) {
#ifdef NP_EMULATE_VNNI
    return has_avx2();
#else
    unsigned a, b, c, d;
    return has_avx2() && __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 &&
           __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
#endif
}

static inline bool has_avx512(void) {
#ifdef NP_EMULATE_VNNI
    return has_avx2();
#else
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
}

static inline bool has_amx(void) {
#ifdef NP_EMULATE_VNNI
    return has_avx2();
#else
    unsigned a, b, c, d;
    if (!has_avx512() || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d >> 24 & 3) != 3) return false;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a >> 17 & 3) == 3;
#endif
}
#endif

const np_kernels *np_kernels_at(int index) {
#ifdef NP_HAS_avx512
    if (has_avx512() && index-- == 0) return &np_avx512;
#endif
#ifdef NP_HAS_amx /* second, since it has not yet passed its tests on real tiles */
    if (has_amx() && index-- == 0) return np_amx();
#endif
#ifdef NP_HAS_avxvnni
    if (has_avxvnni() && index-- == 0) return &np_avxvnni;
#endif
#ifdef NP_HAS_avx2
    if (has_avx2() && index-- == 0) return &np_avx2;
#endif
#ifdef NP_HAS_i8mm
    if (np_arm_has_dotprod() && np_arm_has_i8mm() && index-- == 0) return &np_i8mm;
#endif
#ifdef NP_HAS_dotprod
    if (np_arm_has_dotprod() && index-- == 0) return &np_dotprod;
#endif
#ifdef NP_HAS_neon
    if (index-- == 0) return &np_neon;
#endif
    return index == 0 ? &np_portable : NULL;
}

const char *np_kernels_name(const np_kernels *kernels) { return kernels->name; }
