/* What the operators of real tensors do with complex ones. */
#ifndef TAPER_PT2_OPS_COMPLEX_FORMS_H
#define TAPER_PT2_OPS_COMPLEX_FORMS_H

#include "pt2/ops/pairs.h"

/* complex_forms.c */
/* If an argument or a result is complex, gives the call the row of its complex form, or refuses it.
 * So no other handler ever takes a pair for an axis. */
void call_choose_complex_form(Call *call, bool in_place, bool has_out);

/* partwise.c: forms that run the operator's real handler. */
enum {
    LINEAR,      /* each part of the result comes from that part of the operands */
    CONJUGATING, /* the same, and then the conjugate */
    REAL_VALUED, /* the imaginary part is zero */
    EITHER_PART, /* a test that holds if it does of either part */
    BOTH_PARTS,
};
Handler part_by_part;
/* A product, which is linear in each of its factors, with an optional bias. */
enum { ADDS_BIAS, ADDS_SELF };
Handler factor_by_factor;
/* A norm. */
Handler of_magnitudes;

#endif
