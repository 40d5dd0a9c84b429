/* Rewrites layers as elementwise operators, movement, reductions, contractions and loops. */
#ifndef TAPER_LOWER_DECOMPOSE_DECOMPOSE_H
#define TAPER_LOWER_DECOMPOSE_DECOMPOSE_H

#include "lower/target.h"

/* Afterwards arithmetic is on f32, f64, i32 and i64 alone; other dtypes are only moved and cast.
 * The result's guards mean nothing: sizes are checked against the original. */
Graph *decompose(const Graph *graph, Target target, LayerSpans *spans);

#endif
