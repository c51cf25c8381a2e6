/* AMX's instructions, or for tests a scalar model of them. A tile's number must be a literal.
 *
 * They are written out because GCC 12's intrinsics do not say which memory they read.
 */
#ifndef NP_TILES_H
#define NP_TILES_H

typedef struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16]; /* in each row */
    uint8_t rows[16];
} tile_shapes;

#ifndef NP_EMULATE_VNNI

#define CONFIGURE_TILES(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(*(shapes)) : "memory")
#define RELEASE_TILES() __asm__ volatile("tilerelease")
#define ZERO_TILE(t) __asm__ volatile("tilezero %%tmm" #t ::)
#define LOAD_TILE(t, from, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #t ::"r"(from), "r"((int64_t)(stride)) : "memory")
#define STORE_TILE(t, to, stride) \
    __asm__ volatile("tilestored %%tmm" #t ", (%0,%1,1)" ::"r"(to), "r"((int64_t)(stride)) : "memory")
#define DOT_SIGNED(sums, a, b) __asm__ volatile("tdpbssd %%tmm" #b ", %%tmm" #a ", %%tmm" #sums ::)
#define DOT_UNSIGNED(sums, a, b) __asm__ volatile("tdpbsud %%tmm" #b ", %%tmm" #a ", %%tmm" #sums ::) /* b is */

#else

static _Thread_local struct {
    tile_shapes shapes;
    union {
        int8_t bytes[64];
        int32_t sums[16];
    } data[8][16];
} model;

/* It traps where the processor would fault. */
static int rows_of(int t) {
    int rows = model.shapes.rows[t];
    if (model.shapes.palette != 1 || rows < 1 || rows > 16 || model.shapes.bytes[t] > 64) __builtin_trap();
    return rows;
}

static void move_tile(int t, uint8_t *memory, size_t stride, bool storing) {
    for (int row = 0; row < rows_of(t); row++, memory += stride) {
        void *held_row = model.data[t][row].bytes;
        memcpy(storing ? memory : held_row, storing ? held_row : memory, model.shapes.bytes[t]);
    }
}

static void dot_tiles(int sums, int a, int b, bool b_is_signed) {
    const uint16_t *bytes = model.shapes.bytes;
    if (sums == a || sums == b || a == b || rows_of(sums) != rows_of(a) || bytes[a] != 4 * rows_of(b) || bytes[sums] != bytes[b])
        __builtin_trap();
    for (int row = 0; row < rows_of(sums); row++)
        for (int i = 0; i < bytes[a]; i++)
            for (int column = 0; column < bytes[sums] / 4; column++) {
                int8_t weight = model.data[b][i / 4].bytes[4 * column + i % 4];
                model.data[sums][row].sums[column] += model.data[a][row].bytes[i] * (b_is_signed ? weight : (uint8_t)weight);
            }
}

#define CONFIGURE_TILES(given) (memset(&model, 0, sizeof model), model.shapes = *(given))
#define RELEASE_TILES() (model.shapes.palette = 0)
#define ZERO_TILE(t) memset(model.data[t], 0, 64u * (size_t)rows_of(t))
#define LOAD_TILE(t, from, stride) move_tile(t, (uint8_t *)(from), stride, false)
#define STORE_TILE(t, to, stride) move_tile(t, (uint8_t *)(to), stride, true)
#define DOT_SIGNED(sums, a, b) dot_tiles(sums, a, b, true)
#define DOT_UNSIGNED(sums, a, b) dot_tiles(sums, a, b, false)

#endif
#endif
