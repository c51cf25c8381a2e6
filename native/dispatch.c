/* Which kernel sets this CPU runs. This file is compiled with no instruction-set flags. */
#include "kernels/kernels.h"
#include "system.h"

extern const np_kernels np_portable, np_avx2, np_avxvnni, np_avx512, np_neon, np_dotprod, np_i8mm;
const np_kernels *np_amx(void);

#ifdef __x86_64__
#include <cpuid.h>

/* Bits of CPUID, and of XCR0, which says what registers the operating system saves. */
static bool has(unsigned leaf, unsigned subleaf, int reg, unsigned bits, unsigned saved) {
    unsigned found[4], low, high;
    if (!__get_cpuid(1, &found[0], &found[1], &found[2], &found[3]) || !(found[2] & bit_OSXSAVE)) return false;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & saved) == saved && __get_cpuid_count(leaf, subleaf, &found[0], &found[1], &found[2], &found[3]) &&
           (found[reg] & bits) == bits;
}

enum { EAX, EBX, ECX, EDX, YMM = 0x6, ZMM = 0xE6, TILES = 0x60000 };

static bool has_avx2(void) { return has(1, 0, ECX, bit_FMA | bit_F16C, YMM) && has(7, 0, EBX, bit_AVX2, YMM); }

#ifdef NP_EMULATE_VNNI
#define has_avxvnni has_avx2
#define has_avx512 has_avx2
#define has_amx has_avx2
#else
static inline bool has_avxvnni(void) { return has_avx2() && has(7, 1, EAX, 1u << 4, YMM); }

static inline bool has_avx512(void) {
    return has_avx2() && has(7, 0, EBX, bit_AVX512F | bit_AVX512BW | bit_AVX512VL, ZMM) && has(7, 0, ECX, bit_AVX512VNNI, ZMM);
}

static inline bool has_amx(void) { return has_avx512() && has(7, 0, EDX, 3u << 24, TILES); }
#endif

/* CPUID is slow in a virtual machine, and the packer asks for every panel. */
bool np_has_avx2(void) {
    static int answer; /* 1 for yes and -1 for no */
    if (!__atomic_load_n(&answer, __ATOMIC_RELAXED)) __atomic_store_n(&answer, has_avx2() ? 1 : -1, __ATOMIC_RELAXED);
    return __atomic_load_n(&answer, __ATOMIC_RELAXED) > 0;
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
