/* Call every kernel on odd shapes, with each buffer exactly as large as its contract says and
 * against a guard page. The values are checked from Python; this is for the sanitizers. */
#include <stdio.h>
#include <string.h>

#include "kernels/formats.h"
#include "kernels/kernels.h"

static struct {
    void *memory;
    size_t bytes;
} held[24];
static int held_count, calls;

/* Ends at a guard page, to the last float. */
static void *buffer(size_t bytes) {
    uint8_t *memory = np_allocate(bytes);
    held[held_count].memory = memory;
    held[held_count++].bytes = bytes;
    return memory + (64 - bytes % 64) % 64 / 4 * 4;
}

static float *floats(int count) {
    float *x = buffer(sizeof(float) * (size_t)count);
    for (int i = 0; i < count; i++) x[i] = (float)(i * 37 % 101 - 50) / 25;
    return x;
}

static void release_all(void) {
    for (calls++; held_count--;) np_release(held[held_count].bytes, held[held_count].memory);
    held_count = 0;
}

static void matrix(const np_kernels *k, int type, int rows, int columns, int tokens) {
    size_t panel_bytes = np_panel_bytes(type, columns), source_bytes = np_row_bytes(type, columns) * (size_t)rows;
    uint8_t *source = buffer(source_bytes), *panel = buffer(panel_bytes);
    for (size_t i = 0; i < source_bytes; i++) source[i] = (uint8_t)(i * 2654435761u >> 13);
    np_pack(type, source, rows, columns, panel);
    k->read_row(type, panel, rows - 1, columns, floats(columns));

    np_input input = {buffer(k->input_bytes(type, columns, tokens)), type, columns, tokens};
    float *x = floats(columns);
    for (int t = 0; t < tokens; t++) k->prepare(&input, t, x);
    uint8_t *scratch = buffer(NP_MULTIPLY_SCRATCH);
    for (int first = 0; first < tokens && first < 3; first++) {
        int count = tokens - first, streams = 1 << first, stride = (count + NP_TILE_TOKENS - 1) * NP_PANEL;
        k->multiply(&(np_product){.panels = (const uint8_t *[]){panel, panel, panel, panel},
                                  .reading = {streams, 1024 * first, 4096}, .input = &input, .first = first,
                                  .count = count, .out = floats(streams * stride), .stride = (size_t)stride},
                    scratch);
    }
    k->add_bias(floats(rows), rows, tokens, floats(tokens * NP_PANEL));
    if (type == NP_F16) k->add_product(panel, columns, floats(tokens * columns), columns, tokens, floats(tokens * NP_PANEL));
    k->place(floats(tokens * NP_PANEL), tokens, rows, floats(tokens * rows), floats(tokens * rows), (size_t)rows);
    release_all();
}

static void attention(const np_kernels *k, int type, int size, int count, int last_key) {
    np_head head = {.data = buffer(2 * np_half_bytes(type, size)), .type = type, .head_size = size, .value_size = size,
                    .by_token = count % 2, .viewed = count % 4 == 1};
    float *x = floats(size);
    for (int token = 0; token < NP_PAGE; token++) k->store(head, token, x, x);
    int padded = np_padded_head(size);
    int *first = buffer(sizeof(int) * (size_t)count), *last = buffer(sizeof(int) * (size_t)count);
    for (int i = 0; i < count; i++) {
        last[i] = last_key + i * 5;
        first[i] = np_max(0, last[i] - 20);
    }
    np_queries queries = {count, floats(count * padded), first, last, 5, floats(count), floats(count),
                          floats(count * padded)};
    k->attend(&queries, head, NP_PAGE, head.data, floats(NP_PAGE * (padded + count)));
    release_all();
}

static void rows(const np_kernels *k, int count) {
    float *x = floats(count), *y = floats(count), *out = floats(count);
    k->norm(&(np_norm){.weight = y, .bias = y, .size = count, .centre = count % 2, .eps = 1e-5f}, x, out);
    for (int function = NP_IDENTITY; function <= NP_FLOOR; function++) k->activate(function, x, y, out, count);
    k->axpby(2, x, 3, y, out, count);
    k->multiply_add(x, y, x, out, count);
    k->clamp(x, -1, 1, out, count);
    k->all_finite(x, (size_t)count);
    k->dot_f16(buffer(64 * (size_t)np_ceil_div(count, 32)), x, count);
    int columns = np_min(count, NP_STRIP);
    k->scan(&(np_update){.from = floats(count * NP_STRIP), .to = floats(count * NP_STRIP), .q = x, .k = y,
                         .v = floats(columns), .beta = x, .key_size = count, .columns = columns, .decay = 0.5f, .scale = 1},
            floats(columns));
    for (int halves = 0; halves < 2; halves++) k->rotate(x, y, count / 2, halves, out);
    int best = np_min(count, 5);
    np_top_k(k, x, count, best, buffer(sizeof(int32_t) * (size_t)best));
    release_all();
}

int main(void) {
#define NAME(T) NP_##T,
    static const int types[] = {NP_QUANTIZED(NAME) NP_HELD_AS_OTHERS(NAME) NP_F32, NP_F16, NP_BF16};
    static const int sizes[] = {1, 2, 3, 5, 6, 7, 9, 13, 17, 31, 33, 65, 129};
    const np_kernels *k;
    for (int set = 0; (k = np_kernels_at(set)); set++) {
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
            int n = sizes[i];
            for (size_t t = 0; t < sizeof types / sizeof *types; t++) {
                int block = types[t] == NP_NVFP4 ? 64 : format_of(held_as(types[t])).block;
                matrix(k, types[t], np_min(n, NP_PANEL), block * (block == 256 ? 1 + n % 3 : n), 1 + n % 19);
            }
            for (int last_key = 0; last_key < 3 * NP_PAGE; last_key += 37) {
                attention(k, NP_F16, n, 1 + n % 19, last_key);
                attention(k, NP_Q8_0, n, 1 + n % 19, last_key);
            }
            rows(k, n);
        }
        printf("%s: %d cases so far stayed in bounds\n", k->name, calls);
    }
    return calls == 0;
}
