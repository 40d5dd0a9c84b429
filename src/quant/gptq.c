/* With H = Rᵀ R and R upper triangular, the squared error of a row's outputs is the sum over j of
 * R[j][j]² (e[j] + the sum over i > j of e[i] R[j][i] / R[j][j])², where e is the weights' error.
 * Going from the last column to the first, each code can thus take up what the later ones left.
 * That needs no inverse of H. */
#include "quant/gptq.h"

#include "base/integer.h"
#include "quant/sets.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK = GEMM_ROWS, TRIES = 3 };
enum { ROWS_AT_ONCE = 384 }; /* whose columns stay in the cache, as they are read in any order */

/* The shares of the mean diagonal, and of each element of it for each column to an input, that are
 * added to it. The second keeps few inputs from being fitted too closely. */
#define DAMPING 0.01
#define SHRINKAGE 0.5

typedef struct {
    float size;
    int column;
} Ranked;

static int smaller_first(const void *left, const void *right) {
    const Ranked *a = left, *b = right;
    return a->size != b->size ? (a->size > b->size) - (a->size < b->size) : a->column - b->column;
}

/* `count` columns from `first` on, of the first `rows`. */
static void copy_columns(float *to, const float *from, int64_t stride, int64_t rows, int64_t first,
                         int64_t count) {
    for (int64_t row = 0; row < rows; row++)
        memcpy(to + row * count, from + row * stride + first, (size_t)count * sizeof(float));
}

/* Cholesky's factor R, in place of the upper half. False if the matrix is not positive. */
static bool factor(Arena *arena, Gemm *gemm, float *r, int64_t width) {
    float *a = NEW_ARRAY(arena, float, BLOCK *width),
          *b = NEW_ARRAY(arena, float, width *width / 4 + 1);
    for (int64_t first = 0; first < width; first += BLOCK) {
        int64_t rest = width - first, count = min_int(rest, BLOCK);
        if (first) {
            copy_columns(b, r, width, first, first, rest);
            for (int64_t i = 0; i < first; i++)
                for (int64_t j = 0; j < count; j++)
                    a[j * first + i] = b[i * rest + j];
            const float *done = gemm_run(gemm, count, first, rest, a, b);
            for (int64_t j = 0; j < count; j++)
                add_scaled(r + (first + j) * width + first, -1, done + j * rest, rest);
        }
        for (int64_t j = first; j < first + count; j++) {
            float *row = r + j * width;
            for (int64_t i = first; i < j; i++)
                add_scaled(row + j, -r[i * width + j], r + i * width + j, width - j);
            if (!(row[j] > 0 && row[j] < INFINITY))
                return false;
            float inverse = 1 / sqrtf(row[j]);
            for (int64_t i = j; i < width; i++)
                row[i] *= inverse;
        }
    }
    return true;
}

/* R for the columns in that order, over a diagonal of 1; or NULL. */
static float *feedback(Arena *arena, Gemm *gemm, const float *h, const Ranked *order, int64_t width,
                       double inputs) {
    double mean = 0;
    for (int64_t j = 0; j < width; j++)
        mean += order[j].size / (double)width;
    if (!(mean > 0 && mean < INFINITY))
        return NULL;
    float *r = NEW_ARRAY(arena, float, width *width);
    double damping = DAMPING, shrinkage = SHRINKAGE * (double)width / inputs;
    for (int tries = 0; tries < TRIES; tries++, damping *= 10) {
        for (int64_t j = 0; j < width; j++) {
            const float *row = h + order[j].column * width;
            for (int64_t i = j; i < width; i++)
                r[j * width + i] = (float)(row[order[i].column] / mean);
            r[j * width + j] += (float)(damping + shrinkage * r[j * width + j]);
        }
        if (!factor(arena, gemm, r, width))
            continue;
        for (int64_t j = 0; j < width; j++)
            for (int64_t i = width - 1; i >= j; i--)
                r[j * width + i] /= r[j * width + j];
        return r;
    }
    return NULL;
}

/* `steps` is where the value lies among the codes. Returns its code. */
static float settle(const Panel *panel, int64_t row, int64_t column, float steps) {
    float code = nearest_code(steps, panel->least, panel->most);
    int8_t *codes = panel->codes + row * panel->stride;
    if (panel->sets.steps)
        code = (float)code_that_fits(panel->sets, codes - panel->first, panel->first + column,
                                     (int)code);
    codes[column] = (int8_t)code;
    return code;
}

static void round_with_feedback(Arena *arena, Gemm *gemm, const Panel *panel, const float *r,
                                const Ranked *order) {
    int64_t rows = panel->rows, width = panel->width, apart = scale_stride(panel);
    float *errors = NEW_ARRAY(arena, float, width *rows),
          *a = NEW_ARRAY(arena, float, BLOCK *width);
    float *owed = NEW_ARRAY(arena, float, rows);
    for (int64_t end = width; end > 0; end -= BLOCK) {
        int64_t first = max_int(end - BLOCK, 0), later = width - end;
        copy_columns(a, r + first * width, width, end - first, end, later);
        const float *earlier =
            later ? gemm_run(gemm, end - first, later, rows, a, errors + end * rows) : NULL;
        for (int64_t j = end - 1; j >= first; j--) {
            memset(owed, 0, (size_t)rows * sizeof(float));
            if (earlier)
                add_scaled(owed, 1, earlier + (j - first) * rows, rows);
            for (int64_t i = j + 1; i < end; i++)
                add_scaled(owed, r[j * width + i], errors + i * rows, rows);
            const float *scale = column_scales(panel, order[j].column);
            for (int64_t row = 0; row < rows; row++, scale += apart) {
                int64_t column = order[j].column;
                float value = panel->values[row * panel->stride + column];
                errors[j * rows + row] =
                    value - *scale * settle(panel, row, column, (value + owed[row]) / *scale);
            }
        }
    }
}

void gptq_round(Arena *arena, Gemm *gemm, const Panel *panel, const float *h, double inputs) {
    Arena *scratch = arena_create(arena);
    int64_t width = panel->width;
    Ranked *order = NEW_ARRAY(scratch, Ranked, h ? width : 0);
    bool is_usable = h;
    for (int j = 0; is_usable && j < width; j++) {
        order[j] = (Ranked){h[j * width + j], j};
        is_usable = isfinite(order[j].size);
    }
    if (is_usable) /* so that the largest inputs go first, while most can make up for them */
        qsort(order, (size_t)width, sizeof *order, smaller_first);
    const float *r = is_usable ? feedback(scratch, gemm, h, order, width, inputs) : NULL;
    for (int64_t row = 0; r && row < panel->rows; row += ROWS_AT_ONCE) {
        Panel part = rows_of(panel, row, min_int(panel->rows - row, ROWS_AT_ONCE));
        Arena *room = arena_create(scratch);
        round_with_feedback(room, gemm, &part, r, order);
        arena_free(room);
    }
    for (int64_t row = 0; !r && row < panel->rows; row++) {
        Panel line = rows_of(panel, row, 1);
        for (int64_t at = 0; at < width; at++)
            settle(&line, 0, at, line.values[at] / *column_scales(&line, at));
    }
    arena_free(scratch);
}
