/* Operators that are refused, each with its reason. */
#include "pt2/ops/families.h"

static Node *sparse_tensors(Call *call) {
    (void)call;
    unsupported("sparse tensors are not supported");
}

static Node *random_numbers(Call *call) {
    (void)call;
    unsupported("random numbers are not supported; draw them outside and pass them as an input");
}

const Operator refusal_operators[] = {
    {"to_sparse _to_sparse sparse_coo_tensor", sparse_tensors, 0, 0},
    {"rand rand_like randn randn_like randint randint_like randperm multinomial normal "
     "normal_functional uniform "
     "exponential poisson cauchy geometric log_normal",
     random_numbers, 0, 0},
    {0},
};
