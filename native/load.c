/* Read panels from a model's file, for one use or to stay.
 *
 * The file is read, not mapped. A mapping would save up to a quarter of the time, but if the file is
 * cut short it raises SIGBUS, and a library cannot be sure that its handler is still installed.
 */
#include "load.h"

#include <string.h>

#include "system.h"

static int64_t busy_until; /* in microseconds */

int64_t np_get(const int64_t *shared) { return __atomic_load_n(shared, __ATOMIC_SEQ_CST); }
int64_t np_swap(int64_t *shared, int64_t value) { return __atomic_exchange_n(shared, value, __ATOMIC_SEQ_CST); }
static int64_t add(int64_t *shared, int64_t amount) { return __atomic_fetch_add(shared, amount, __ATOMIC_SEQ_CST); }

void np_busy_until(double time) { __atomic_store_n(&busy_until, (int64_t)(time * 1e6), __ATOMIC_RELAXED); }

/* The scratch is [a packed panel][its rows as the file has them]. */
static size_t whole_lines(size_t bytes) { return (bytes + 127) / 128 * 128; }
size_t np_weight_scratch(const np_weight *w) { return whole_lines(w->panel_bytes) + whole_lines(NP_PANEL * w->row_bytes); }

static int panels_of(const np_weight *w) { return np_ceil_div(w->rows, NP_PANEL); }
static uint8_t *state_of(const np_weight *w, int matrix, int panel) { return w->states + (size_t)matrix * (size_t)panels_of(w) + panel; }
static uint8_t *place_of(const np_weight *w, int matrix, int panel) { return w->places[matrix] + (size_t)panel * w->panel_bytes; }

static bool is_packed(const np_weight *w, int matrix, int panel) {
    return __atomic_load_n(state_of(w, matrix, panel), __ATOMIC_ACQUIRE) == NP_PACKED;
}

static int64_t offset_of(const np_weight *w, int matrix, int row) {
    return w->offset + ((int64_t)matrix * w->rows + row) * (int64_t)w->row_bytes;
}

static bool read_rows(const np_weight *w, int matrix, int first, int rows, uint8_t *panel, uint8_t *scratch) {
    uint8_t *source = scratch + whole_lines(w->panel_bytes);
    int error = np_read_file(w->file, offset_of(w, matrix, first), source, (size_t)rows * w->row_bytes);
    if (error) np_swap(&w->loading->error, error);
    add(&w->loading->reads, 1);
    if (error || rows < NP_PANEL) memset(panel, 0, w->panel_bytes);
    if (!error) np_pack(w->type, source, rows, w->columns, panel);
    return !error;
}

static bool read_panel(const np_weight *w, int matrix, int panel, uint8_t *to, uint8_t *scratch) {
    return read_rows(w, matrix, panel * NP_PANEL, np_min(NP_PANEL, w->rows - panel * NP_PANEL), to, scratch);
}

/* Pack a panel into its place, unless it has none or another thread has begun to. */
static bool keep(np_weight *w, int matrix, int panel, uint8_t *scratch) {
    uint8_t *state = state_of(w, matrix, panel), absent = NP_ABSENT;
    if (w->file < 0 || !__atomic_load_n(&w->places[matrix], __ATOMIC_RELAXED) ||
        !__atomic_compare_exchange_n(state, &absent, NP_PACKING, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
        return false;
    bool kept = read_panel(w, matrix, panel, place_of(w, matrix, panel), scratch);
    __atomic_store_n(state, kept ? NP_PACKED : NP_ABSENT, __ATOMIC_RELEASE);
    if (kept) {
        add(&w->loading->packed, (int64_t)w->panel_bytes);
        add(&w->missing, -1);
    }
    return kept;
}

/* It never waits for a thread that is packing the same panel, since that may be off its core. */
const uint8_t *np_fetch_panel(np_weight *w, int matrix, int panel, uint8_t *scratch) {
    if (is_packed(w, matrix, panel) || (np_get(&w->loading->keeping) && keep(w, matrix, panel, scratch)))
        return place_of(w, matrix, panel);
    read_panel(w, matrix, panel, scratch, scratch);
    return scratch;
}

void np_read_row(const np_kernels *kernels, np_weight *w, int64_t row, float *out, uint8_t *scratch) {
    int matrix = (int)(row / w->rows), at = (int)(row % w->rows);
    if (np_in_memory(w) || is_packed(w, matrix, at / NP_PANEL)) {
        kernels->read_row(w->type, place_of(w, matrix, at / NP_PANEL), at % NP_PANEL, w->columns, out);
    } else {
        read_rows(w, matrix, at, 1, scratch, scratch);
        kernels->read_row(w->type, scratch, 0, w->columns, out);
    }
}

void np_expect(np_weight *w, int matrix, int tokens) {
    if (np_in_memory(w) || (is_packed(w, matrix, 0) && is_packed(w, matrix, panels_of(w) - 1))) return;
    add(&w->uses[matrix], tokens);
    np_read_ahead(w->file, offset_of(w, matrix, 0), (size_t)w->rows * w->row_bytes);
}

void np_keep_matrix(np_weight *w, int matrix, uint8_t *scratch) {
    if (np_in_memory(w) || !w->places[matrix] || !np_get(&w->loading->keeping)) return;
    np_expect(w, matrix, 0);
    for (int panel = 0; panel < panels_of(w); panel++) keep(w, matrix, panel, scratch);
}

static void pack_weight(np_weight *w, bool in_background, uint8_t *scratch) {
    np_loading *loading = w->loading;
    for (int matrix = 0; matrix < w->matrices && !np_in_memory(w); matrix++)
        for (int panel = 0; __atomic_load_n(&w->places[matrix], __ATOMIC_RELAXED) && panel < panels_of(w); panel++) {
            while (in_background && !np_get(&loading->stopping) && np_seconds() * 1e6 < (double)np_get(&busy_until))
                np_sleep(5e-3);
            if ((in_background && np_get(&loading->stopping)) || np_get(&loading->error)) return;
            keep(w, matrix, panel, scratch);
        }
}

void np_pack_weights(np_weight *weights, int count, int in_background, uint8_t *scratch) {
    for (int64_t i = 0; i < count && (i = in_background ? add(&weights->loading->next, 1) : i) < count; i += !in_background)
        pack_weight(&weights[i], in_background, scratch);
}

void np_stop_packers(np_loading *loading) { np_swap(&loading->stopping, 1); }

void np_copy_panels(np_weight *w, int64_t first, int count, uint8_t *out, uint8_t *scratch) {
    for (int64_t i = first; i < first + count; i++, out += w->panel_bytes)
        memcpy(out, np_panel(w, (int)(i / panels_of(w)), (int)(i % panels_of(w)), scratch), w->panel_bytes);
}
