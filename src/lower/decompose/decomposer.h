/* What the files of the decomposition share. Operands here are of a dtype fit for arithmetic. */
#ifndef TAPER_LOWER_DECOMPOSE_DECOMPOSER_H
#define TAPER_LOWER_DECOMPOSE_DECOMPOSER_H

#include "graph/build.h"
#include "lower/analysis.h"
#include "lower/decompose/decompose.h"
#include "lower/decompose/repeat.h"

typedef struct {
    Target target;
    Analysis *analysis; /* of the new graph */
    LayerSpans *spans;
    const Setting *wanted; /* for the layer in hand; or NULL */
    Setting used;
    double model_bytes;     /* of all its weights */
    Map recurrent_products; /* by the address of an old RNN that keeps them */
} Decomposer;

/* With fewer columns than this, most lanes of a panel would idle. */
enum { FEWEST_PACKED_COLUMNS = 4 };
/* With fewer rows than this, packing at run time would cost more than the product. */
enum { FEWEST_ROWS_TO_PACK_FOR = 4 };

/* The second operand of a contraction, packed if that pays. */
typedef struct {
    Node *node;
    Attributes attributes;
    int group;    /* how many neighbours along the depth lie side by side in a panel's lane */
    Node *scales; /* one for each column, by which `multiply` multiplies the sums; or NULL */
} Multiplier;

/* x, to be stored with its axes in this order; in row-major order if `order` is NULL. */
Node *arranged(Node *x, const int *order);
/* Splits `axis` in two, of which the first has this extent. */
Node *split_axis(Node *x, int axis, Expr outer);
/* b is [G..., K..., n]. It is copied only if its innermost depth does not adjoin already. */
Node *with_depth_innermost(Decomposer *d, Node *b, int batch_axes);
/* [..., group, width], to be stored with each group side by side. */
Node *with_groups_in_lanes(Node *panels);
/* b is [G..., K..., n], and will meet `rows` rows at a time, along with `siblings` like it. */
Multiplier multiplier_create(Decomposer *d, Node *b, int batch_axes, Expr rows, int siblings);
/* The same for codes whose innermost depth takes so many steps in short sums, which may be 0. */
Multiplier multiplier_of_steps(Decomposer *d, Node *b, int batch_axes, Expr rows, int short_steps);
/* a [G..., M..., k], or a copy of it if b's panels would find it slow to read. */
Node *gathered_for_panels(Decomposer *d, Node *a, const Multiplier *b);
/* For an `a` that is no needs_division view, or is one on purpose. */
Node *contraction(Decomposer *d, Node *a, const Multiplier *b);
Node *multiply(Decomposer *d, Node *a, const Multiplier *b);

/* operands.c */
/* The dtype that x was widened from, if it was only moved since; else its own. */
DType narrow_dtype(const Node *x);
/* x in that dtype. */
Node *narrowed(Node *x);
/* If w [n, k] is frozen codes times a scale for each row, makes it the codes and returns the
 * scales [n]. Otherwise NULL. */
Node *take_scales(Decomposer *d, Node **w);
/* The group that a packed b would like. */
int depth_group(Decomposer *d, const Node *b);
/* How many steps along w's `axis` its product with x takes in short sums; or 0. */
int short_steps_of(Decomposer *d, const Node *x, const Node *w, int axis);
/* x as the device's other dot products with w take it. */
Node *without_short_sums(Decomposer *d, Node *x, const Node *w);
/* As they are best kept in memory. */
Node *first_operand_of(const Decomposer *d, Node *a, const Multiplier *b);
Node *second_operand_of(Decomposer *d, Node *b, bool packs);

Node *convolve(Decomposer *d, Node *x, Node *w, const Attributes *at);
/* The gradient of the weight that `old`, a correlation, is about. */
Node *correlate(Decomposer *d, const Node *old, Node *x, Node *dy, const Window *window);
Node *channels_last(Decomposer *d, Node *x);
/* Each gives NULL unless Winograd's method applies and pays. */
Node *winograd_convolve(Decomposer *d, Node *x, Node *w, const Attributes *at, int short_steps);
Node *winograd_correlate(Decomposer *d, const Node *old, Node **inputs);
/* The least divisor of `number` that is `least` or more; or the number, if that is less. */
int64_t least_divisor_from(int64_t number, int64_t least);
Node *add_bias(Node *y, Node *bias);

Node *decompose_matmul(Decomposer *d, Node *a, Node *b);
Node *decompose_conv(Decomposer *d, const Node *old, Node **inputs);
Node *decompose_conv_transpose(Decomposer *d, const Node *old, Node **inputs);
Node *decompose_correlate(Decomposer *d, const Node *old, Node **inputs);
Node *decompose_nms(const Node *old, Node *boxes);
Node *decompose_pool(const Node *old, Node *x);
/* NULL where blocks of GEMMs serve better. */
Node *attend_at_once(Decomposer *d, const Node *old, Node **inputs);
Node *decompose_attention(Decomposer *d, const Node *old, Node **inputs);
Node *decompose_attention_adjoint(Decomposer *d, const Node *old, Node **inputs);
Node *decompose_rnn(Decomposer *d, const Node *old, Node **inputs);
/* What a matmul would compute, if an RNN's steps have stored that already; otherwise NULL. */
Node *kept_recurrent_products(const Decomposer *d, const Node *old);
Node *decompose_rnn_adjoint(Decomposer *d, const Node *old, Node **inputs);
/* Writes out each CTC loss beforehand, so that it shares its trellis with its gradient. */
const Graph *with_trellises(const Graph *graph);
Node *decompose_trellis(Node *scores, Node *costs);
Node *decompose_quantization(const Node *old, Node **inputs);
Node *decompose_activation(const Decomposer *d, Op op, Node *x);
Node *decompose_sum(Decomposer *d, Node *x, Axes axes);
Node *decompose_mean(Decomposer *d, Node *x, Axes axes);
Node *decompose_variance(Decomposer *d, Node *x, Axes axes);
/* x, if the node is mean((x - mean(x))^2); otherwise NULL. */
const Node *variance_operand(const Node *mean);
Node *decompose_difference(Node *a, Node *b);

#endif
