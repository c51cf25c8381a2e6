/* The sizes of rows and panels, and packing on the widest vectors that this CPU has. */
#define LANES 4
#include "pack/panels.h"

bool np_has_avx2(void);
void np_pack_avx2(int type, const uint8_t *source, int rows, int columns, uint8_t *panels);

size_t np_row_bytes(int type, int columns) {
    stored s = stored_as(type);
    return (size_t)(columns / s.block) * (size_t)s.bytes;
}

size_t np_panel_bytes(int type, int columns) {
    format f = format_of(held_as(type));
    return (size_t)(columns / f.block) * (size_t)f.bytes * NP_PANEL;
}

void np_pack(int type, const uint8_t *source, int rows, int columns, uint8_t *panels) {
#ifdef NP_HAS_pack_avx2
    if (np_has_avx2()) {
        np_pack_avx2(type, source, rows, columns, panels);
        return;
    }
#endif
    pack(type, source, rows, columns, panels);
}
