/* Operators that are refused, each with its reason. */
#include "pt2/ops/families.h"

static Node *sparse_tensors(Call *call) {
    (void)call;
    unsupported("sparse tensors are not supported");
}

static Node *rejection_sampling(Call *call) {
    (void)call;
    unsupported("its distribution is not supported; draw it outside and pass it as an input");
}

const Operator refusal_operators[] = {
    {"to_sparse _to_sparse sparse_coo_tensor", sparse_tensors, 0, 0},
    {"poisson binomial _standard_gamma _sample_dirichlet", rejection_sampling, 0, 0},
    {0},
};
