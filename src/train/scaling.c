#include "train/scaling.h"

#include <math.h>

/* After so many halvings the scale is as far below 1 as it began above. */
enum { BATCHES_TO_DOUBLE = 2000, MOST_SKIPPED_IN_A_ROW = 32 };

/* Gradients that are all zero never overflow, and the scale must stay finite in float32. */
static const double greatest_scale = 0x1p48;

bool scaling_is_needed(const Graph *graph, Autocast autocast) {
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        bool carries = op_info[node->op].policy == POLICY_NARROW ||
                       (node->op == OP_weight && node->at->weight->role == WEIGHT_PARAMETER);
        if (carries && (node->op == OP_rnn ? rnn_operand_dtype(node) : dtype_of(node)) == F16)
            return true;
    }
    return autocast == AUTOCAST_FP16;
}

void scaling_adjust(const Scaling *scaling, bool taken, double loss) {
    if (taken) {
        *scaling->in_a_row = 0;
        if (++*scaling->clean < BATCHES_TO_DOUBLE)
            return;
        *scaling->scale = fmin(2 * *scaling->scale, greatest_scale);
        *scaling->clean = 0;
        return;
    }
    if (*scaling->in_a_row >= MOST_SKIPPED_IN_A_ROW)
        reject("the %s not finite for more than %d batches in a row; float16 ends at 65504, so "
               "bf16 or a lower learning rate may help",
               isfinite(loss) ? "gradients are" : "loss is", MOST_SKIPPED_IN_A_ROW);
    if (isfinite(loss)) /* the scale has no part in the loss itself */
        *scaling->scale /= 2;
    *scaling->clean = 0;
    ++*scaling->skipped;
    ++*scaling->in_a_row;
}
