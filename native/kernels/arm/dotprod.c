/* NEON with dot products, as on a Neoverse N1 or a Cortex-A76. */
#define TILE_TOKENS 4
#define TILE_VECTORS 2
#define DECODE_VECTORS 4
#include "kernels/arm/sdot.h"

#include "kernels/set.h"
KERNEL_SET(dotprod)
