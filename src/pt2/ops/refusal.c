/* Operators that are refused, each with its reason. */
#include "pt2/ops/families.h"

static Node *complex_numbers(Call *call) {
    (void)call;
    unsupported("complex numbers are not supported");
}

static Node *sparse_tensors(Call *call) {
    (void)call;
    unsupported("sparse tensors are not supported");
}

static Node *random_numbers(Call *call) {
    (void)call;
    unsupported("random numbers are not supported; draw them outside and pass them as an input");
}

const Operator refusal_operators[] = {
    {"complex polar view_as_complex view_as_real imag stft istft _fft_c2c _fft_c2r _fft_r2c "
     "fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft fft_rfft2 fft_rfftn "
     "fft_irfft fft_irfft2 fft_irfftn fft_hfft fft_hfft2 fft_hfftn fft_ihfft fft_ihfft2 fft_ihfftn",
     complex_numbers, 0, 0},
    {"to_sparse _to_sparse sparse_coo_tensor", sparse_tensors, 0, 0},
    {"rand rand_like randn randn_like randint randint_like randperm multinomial normal "
     "normal_functional uniform "
     "exponential poisson cauchy geometric log_normal",
     random_numbers, 0, 0},
    {0},
};
