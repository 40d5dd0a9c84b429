/* GPTQ (Frantar et al., 2022): rounds one column of a weight at a time, and lets the columns that
 * are still to come make up for its error, as far as the layer's inputs are alike in them. */
#ifndef TAPER_QUANT_GPTQ_H
#define TAPER_QUANT_GPTQ_H

#include "lower/int8/short_sums.h"
#include "quant/products.h"

static inline float nearest_code(float steps, float least, float most) {
    static const float WHOLE = 0x1.8p23F; /* adding it rounds to a whole number */
    float code = steps < most ? steps : most;
    return (code > least ? code : least) + WHOLE - WHOLE;
}

/* Some neighbouring columns of some rows of a weight. */
typedef struct {
    int64_t rows, width, stride;
    const float *values, *scales;
    float least, most;
    int8_t *codes; /* laid out as the values */
    /* A whole row has a scale for each `group` columns, and the panel's first is its `first`. */
    int64_t group, first;
    /* Of a whole row. With any steps, the codes fit them beforehand, and still do afterwards. */
    Sets sets;
} Panel;

/* The first row's. Those of other rows lie `scale_stride` apart. */
static inline const float *column_scales(const Panel *panel, int64_t column) {
    return panel->scales + (panel->first + column) / panel->group;
}

static inline int64_t scale_stride(const Panel *panel) {
    return panel->stride / panel->group;
}

static inline Panel rows_of(const Panel *panel, int64_t first, int64_t count) {
    Panel part = *panel;
    part.rows = count;
    part.values += first * panel->stride;
    part.codes += first * panel->stride;
    part.scales += first * scale_stride(panel);
    return part;
}

/* `h` is [width, width]: the mean of x xᵀ, from so many inputs. With NULL, or one that is of no
 * use, each value gets its nearest code. */
void gptq_round(Arena *arena, Gemm *gemm, const Panel *panel, const float *h, double inputs);

#endif
