/* Transpose GGUF rows into the panels that kernels/formats.h draws. */
#include <string.h>

#include "kernels/formats.h"

size_t np_panel_bytes(int type, int columns) {
    format f = format_of(type);
    return (size_t)(columns / f.block) * (size_t)f.bytes * NP_PANEL;
}

/* Q5_0 and Q5_1 keep value i's fifth bit at bit i. Move it to bit i / 4 of byte i % 4, so that
 * one shift lines up the bits of four neighbours with their bytes. */
static uint32_t spread_fifth_bits(uint32_t bits) {
    uint32_t spread = 0;
    for (int byte = 0; byte < 4; byte++) {
        uint32_t x = bits >> byte & 0x11111111;
        x = (x | x >> 3) & 0x03030303;
        x = (x | x >> 6) & 0x000F000F;
        spread |= ((x | x >> 12) & 0xFF) << 8 * byte;
    }
    return spread;
}

INLINE void pack_block(format f, const uint8_t *from, uint8_t *to, int row) {
    for (int at = 0; at < f.words; at += 2) memcpy(to + at * NP_PANEL + 2 * row, from + at, 2);
    for (int at = f.words; at < f.words_end; at += 4) {
        uint32_t word;
        memcpy(&word, from + at, 4);
        if ((f.type == NP_Q5_0 || f.type == NP_Q5_1) && at == f.words) word = spread_fifth_bits(word);
        memcpy(to + at * NP_PANEL + 4 * row, &word, 4);
    }
    for (int at = f.words_end; at < f.bytes; at += 2)
        memcpy(to + at * NP_PANEL + 2 * row, from + at, 2);
}

/* A few kilobytes of output at a time, so that the scattered writes stay in the first cache. */
INLINE void pack_panel(format f, const uint8_t *from, int rows, size_t row_bytes, uint8_t *to) {
    size_t bytes = (size_t)f.bytes, stretch = (256 / bytes) * bytes;
    for (size_t start = 0; start < row_bytes; start += stretch) {
        size_t end = start + stretch < row_bytes ? start + stretch : row_bytes;
        for (int row = 0; row < rows; row++)
            for (size_t at = start; at < end; at += bytes)
                pack_block(f, from + (size_t)row * row_bytes + at, to + at * NP_PANEL, row);
    }
}

void np_pack(int type, const uint8_t *source, int rows, int columns, uint8_t *panels) {
    size_t row_bytes = np_panel_bytes(type, columns) / NP_PANEL;
    for (int first = 0; first < rows; first += NP_PANEL) {
        size_t at = (size_t)first * row_bytes;
        int count = rows - first < NP_PANEL ? rows - first : NP_PANEL;
        switch (type) {
#define CASE(T) \
    case NP_##T: pack_panel(format_of(NP_##T), source + at, count, row_bytes, panels + at); break;
            NP_QUANTIZED(CASE) CASE(F32) CASE(F16) CASE(BF16)
#undef CASE
        }
    }
}
