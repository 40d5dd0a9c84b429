/* For a handler to refuse, at run time, the values and sizes that PyTorch would. */
#ifndef TAPER_PT2_ASSERTIONS_H
#define TAPER_PT2_ASSERTIONS_H

#include "pt2/call.h"

/* A run fails with the message, in the call's layer, if any element of the bool tensor is true. */
void call_forbid(Call *call, Node *violated, const char *message);
/* Adds the guard a <= b, whose failure gives the reason, a string that lasts. False if the
 * example's sizes break it. */
bool call_assume_le(Call *call, Expr a, Expr b, const char *reason);

#endif
