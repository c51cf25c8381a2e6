/* AVX-512 with VNNI. */
#include "kernels/x86/zmm.h"

#include "kernels/set.h"
KERNEL_SET(avx512)
