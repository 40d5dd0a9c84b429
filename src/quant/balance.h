/* Moves ranges from activations into the weights that read them, as cross-layer equalization and
 * SmoothQuant do; and gives tokens scales of their own. Neither changes what the model computes. */
#ifndef TAPER_QUANT_BALANCE_H
#define TAPER_QUANT_BALANCE_H

#include "quant/statistics.h"

/* Who reads what an activation's qparams round. */
typedef struct {
    LIST(const Node *) layers;
    int others;        /* points that are no layer's operand, and no result */
    LIST(int) tensors; /* each once */
    bool can_balance, can_scale_tokens, can_group;
    int writer; /* the layer that could divide by a balance, or NO_NODE */
} Readers;

/* By qparams, for a quantizer that has a plan. */
Readers *find_readers(Arena *arena, const Quantizer *quantizer, const Statistics *statistics);

/* How many times finer the steps would be with a scale for each token. */
double gain_of_tokens(const Spread *spread);
/* The one that promises the least noise in the readers' results, or a tensor without data if that
 * is none. `gain` is that of the tokens' scales, or 1. */
Tensor choose_balance(Arena *arena, const Quantizer *quantizer, const Graph *graph,
                      const Readers *readers, const Spread *spread, double gain);
void observed_range(const Spread *spread, double *low, double *high);
/* That which the channels will need, once they are divided by the balance. */
void balanced_range(const Spread *spread, const Tensor *balance, double *low, double *high);

/* Tells the qparams, and those of the weights around it. The balance's data may come later. */
void set_balance(Quantizer *quantizer, QParams *qparams, const Readers *readers,
                 const Spread *spread, Tensor balance);
void set_per_token(QParams *qparams);

#endif
