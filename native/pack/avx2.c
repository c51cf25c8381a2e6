/* The same panels as pack.c makes, eight rows at a time. */
#define LANES 8
#include "pack/panels.h"

void np_pack_avx2(int type, const uint8_t *source, int rows, int columns, uint8_t *panels) {
    pack(type, source, rows, columns, panels);
}
