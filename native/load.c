/* Read a matrix from its file into panels, a piece at a time, so that each is packed while in cache. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <unistd.h>

#include "api.h"

enum { PIECE = 128 << 10 }; /* bytes, or one panel if that is more */

int np_load(int descriptor, int64_t offset, int type, int rows, int columns, uint8_t *panels) {
    size_t panel = np_panel_bytes(type, columns), row_bytes = panel / NP_PANEL;
    int step = NP_PANEL * (int)(panel < PIECE ? PIECE / panel : 1), done = 0;
    uint8_t *piece = malloc((size_t)step * row_bytes);
    for (; piece && done < rows; done += step) {
        int count = rows - done < step ? rows - done : step;
        size_t at = (size_t)done * row_bytes, bytes = (size_t)count * row_bytes;
        if (pread(descriptor, piece, bytes, (off_t)(offset + (int64_t)at)) != (ssize_t)bytes) break;
        np_pack(type, piece, count, columns, panels + at);
    }
    free(piece);
    return done >= rows;
}
