/* Sizes that depend on data, as a file has them: PyTorch's unbacked symbols. */
#ifndef TAPER_PT2_COUNTS_H
#define TAPER_PT2_COUNTS_H

#include "pt2/call.h"

/* The bound of a size that nothing else bounds. */
enum { USUAL_BOUND = 1 << 16 };

/* An i64 scalar as a size. Equal scalars give one count. */
Expr call_count(Call *call, Node *value, Expr bound);
/* The same for the new size of the call's first result, which a torch._check may bound further.
 * Without either bound, pass NULL. */
Expr call_result_count(Call *call, Node *value, const Expr *bound);
/* A count that stands for a long formula of others. */
Expr call_recount(Call *call, Expr size);
/* A Python int that only the run can tell, as a size. */
Expr number_as_size(Call *call, Node *number);
/* As value_size, for one that may be negative, such as a padding. */
Expr value_offset(Call *call, const Value *value);
/* Learns the numbers' ranges from a bool scalar that the model asserts. */
void counts_learn_claim(Importer *importer, const Node *claim);
/* Leaves only the first of importer->claims, as when a branch ends. */
void counts_forget_claims(Importer *importer, int kept);
/* The tracer wrongly takes this count to be at least 2, and asserts that. */
void counts_doubt_two(Call *call, Expr count);
bool counts_is_doubted(const Importer *importer, Expr claim);

/* The places of a vector's true elements. If they are `is_result`, as for call_result_count. */
Node *call_places_of(Call *call, Node *mask, bool is_result);
/* The same for any tensor, as an index for each axis. */
void call_indices_of(Call *call, Node *mask, bool is_result, Node **indices);

#endif
