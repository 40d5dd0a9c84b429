#include "pt2/ops/complex_forms.h"

#include "pt2/importer.h"

#include <math.h>
#include <string.h>

enum { MOST_MULTIPLIED_POWER = 16 };

static Complex operand(Call *call, int position) {
    return value_complex(call, arg_at(call, position));
}

static Complex reciprocal_of(Complex z) {
    return complex_quotient((Complex){op_like(z.re, 1), NULL}, z);
}

static Node *real_part(Call *call) {
    return value_parts(arg_at(call, 0)).re;
}

/* The values are conjugated at once. alias.c keeps track of PyTorch's lazy bit. */
static Node *conjugate(Call *call) {
    call->copies = call->variant;
    return pairs_of(complex_conjugate(value_parts(arg_at(call, 0))));
}

static Node *magnitude(Call *call) {
    return complex_magnitude(operand(call, 0));
}

static Node *angle(Call *call) {
    return complex_angle(operand(call, 0));
}

static Node *direction(Call *call) {
    Complex z = operand(call, 0);
    Node *size = complex_magnitude(z), *is_some = truth_of(size);
    z = EACH_PART(op_div, z, op_where(is_some, size, op_like(size, 1)));
    z = complex_filled(z);
    return pairs_of((Complex){zero_unless(is_some, z.re), zero_unless(is_some, z.im)});
}

static Node *multiply(Call *call) {
    return pairs_of(complex_product(operand(call, 0), operand(call, 1)));
}

static Node *divide(Call *call) {
    return pairs_of(complex_quotient(operand(call, 0), operand(call, 1)));
}

static Node *reciprocal(Call *call) {
    return pairs_of(reciprocal_of(operand(call, 0)));
}

static Node *exponential(Call *call) {
    Complex z = complex_filled(operand(call, 0));
    return pairs_of(complex_polar(op_unary(OP_exp, z.re), z.im));
}

static Node *logarithm(Call *call) {
    Complex z = operand(call, 0);
    return pairs_of((Complex){op_unary(OP_log, complex_magnitude(z)), complex_angle(z)});
}

/* A right angle rounds up in f32, which would make the real part negative. */
static Node *square_root(Call *call) {
    Complex z = operand(call, 0);
    Node *size = op_unary(OP_sqrt, complex_magnitude(z));
    Complex root = complex_polar(size, times(complex_angle(z), 0.5));
    return pairs_of((Complex){op_surrogate(at_least(root.re, 0), root.re), root.im});
}

static Complex whole_power(Complex z, int exponent) {
    if (exponent == 1)
        return z;
    Complex half = whole_power(z, exponent / 2), square = complex_product(half, half);
    return exponent % 2 ? complex_product(square, z) : square;
}

static Node *square(Call *call) {
    return pairs_of(whole_power(operand(call, 0), 2));
}

static Node *power(Call *call) {
    Complex z = operand(call, 0), exponent = operand(call, 1);
    Scalar known;
    if (!exponent.im && !rank_of(exponent.re) && node_is_constant(exponent.re, &known)) {
        double count = fabs(known.real);
        if (count >= 1 && count <= MOST_MULTIPLIED_POWER && count == floor(count)) {
            z = whole_power(z, (int)count);
            return pairs_of(known.real < 0 ? reciprocal_of(z) : z);
        }
    }
    if (exponent.im) { /* whose phase may be many turns */
        z = EACH_PART(op_cast, z, F64);
        exponent = EACH_PART(op_cast, exponent, F64);
    }
    Node *radius = complex_magnitude(z), *turn = complex_angle(z);
    Node *size = op_binary(OP_pow, radius, exponent.re), *phase = op_mul(turn, exponent.re);
    if (exponent.im) {
        Node *level = op_unary(OP_log, op_where(truth_of(radius), radius, op_like(radius, 1)));
        size = op_mul(size, op_unary(OP_exp, op_unary(OP_neg, op_mul(turn, exponent.im))));
        phase = op_add(phase, op_mul(level, exponent.im));
    }
    z = complex_polar(size, phase);
    return pairs_of(EACH_PART(op_cast, z, recorded_dtype(call)));
}

/* A form keeps the flags of the operator's own row. Without a handler, that row's serves. */
static const Operator forms[] = {
    {"_assert_tensor_metadata higher_order.cond higher_order.wrap_with_autocast "
     "higher_order.wrap_with_set_grad_enabled higher_order.while_loop higher_order.scan "
     "higher_order.map_impl higher_order.associative_scan",
     NULL, 0, 0},
    {"real", real_part, 0, 0},
    {"conj _conj", conjugate, false, 0},
    {"conj_physical _conj_physical", conjugate, true, 0},
    {"abs absolute", magnitude, 0, 0},
    {"angle", angle, 0, 0},
    {"sgn", direction, 0, 0},
    {"mul multiply", multiply, 0, 0},
    {"div divide true_divide", divide, 0, 0},
    {"reciprocal", reciprocal, 0, 0},
    {"exp", exponential, 0, 0},
    {"log", logarithm, 0, 0},
    {"sqrt", square_root, 0, 0},
    {"square", square, 0, 0},
    {"pow", power, 0, 0},
    {"add sub subtract rsub neg negative sum mean cumsum trace where.self where.Scalar "
     "where.ScalarSelf where.ScalarOther masked_fill tril triu",
     part_by_part, LINEAR, 0},
    {"zeros empty empty_strided empty_permuted new_zeros new_empty new_empty_strided full new_full "
     "scalar_tensor zeros_like empty_like full_like zero fill clone lift_fresh lift_fresh_copy "
     "alias alias_copy detach detach_copy positive resolve_conj resolve_neg contiguous to type_as "
     "_to_copy copy sym_size sym_numel sym_stride sym_storage_offset",
     part_by_part, LINEAR, 0},
    {"view.default view_copy.default _unsafe_view reshape view_as reshape_as flatten ravel "
     "unflatten squeeze squeeze_copy unsqueeze unsqueeze_copy permute permute_copy transpose "
     "transpose_copy swapaxes swapdims t t_copy mT numpy_T movedim moveaxis expand expand_copy "
     "expand_as broadcast_to slice slice_copy narrow narrow_copy select select_copy unfold "
     "unfold_copy as_strided as_strided_copy diagonal diagonal_copy diag diag_embed slice_scatter "
     "select_scatter diagonal_scatter as_strided_scatter",
     part_by_part, LINEAR, 0},
    {"cat concat concatenate stack hstack vstack split split_copy split_with_sizes "
     "split_with_sizes_copy chunk unbind unbind_copy tensor_split repeat tile "
     "repeat_interleave flip roll fft_fftshift fft_ifftshift pad constant_pad_nd "
     "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
     "replication_pad3d _pad_circular",
     part_by_part, LINEAR, 0},
    {"index _unsafe_index index_select gather take_along_dim masked_select index_put "
     "_unsafe_index_put index_copy index_add scatter.src scatter.value scatter_add",
     part_by_part, LINEAR, 0},
    {"mH adjoint matrix_H", part_by_part, CONJUGATING, 0},
    {"ones new_ones ones_like eye", part_by_part, REAL_VALUED, 0},
    {"ne not_equal isnan isinf", part_by_part, EITHER_PART, 0},
    {"eq isfinite", part_by_part, BOTH_PARTS, 0},
    {"matmul linalg_matmul mm bmm mv dot outer ger einsum tensordot linear conv1d conv2d conv3d "
     "convolution",
     factor_by_factor, ADDS_BIAS, 0},
    {"addmm addmv baddbmm", factor_by_factor, ADDS_SELF, 0},
    {"norm linalg_norm linalg_vector_norm linalg_matrix_norm", of_magnitudes, 0, 0},
};

static bool holds_complex(const Value *value) {
    for (int i = 0; i < value->count; i++)
        if (holds_complex(&value->items[i]))
            return true;
    return value_is_complex(value);
}

static bool meets_complex(const Call *call) {
    for (int i = 0; i < call->argument_count; i++)
        if (holds_complex(&call->arguments[i].value))
            return true;
    for (int i = 0; i < call->result_count; i++) {
        const char *name = call->result_names[i];
        if (name && meta_is_complex(json_find(call->importer->scope->tensor_metas, name)))
            return true;
    }
    return false;
}

/* By the rules of an Operator's names. */
static const Operator *find_form(const Call *call, bool in_place) {
    bool is_aten = string_starts_with(call->name, "aten.");
    const char *name = is_aten ? call->name + strlen("aten.") : call->name;
    size_t base = is_aten ? strcspn(name, ".") : strlen(name), pure = base - in_place;
    const char *whole = string_format(call->scratch, "%.*s%s", (int)pure, name, name + base);
    for (int i = 0; i < COUNT_OF(forms); i++)
        if (word_is_among(whole, strlen(whole), forms[i].names, " ") ||
            word_is_among(whole, pure, forms[i].names, " "))
            return &forms[i];
    return NULL;
}

void call_choose_complex_form(Call *call, bool in_place, bool has_out) {
    if (!meets_complex(call))
        return;
    if (has_out)
        unsupported("out= is not supported with complex numbers");
    if (call->row->flags & TAKES_COMPLEX)
        return;
    const Operator *form = find_form(call, in_place);
    if (!form)
        unsupported("it is not supported on complex numbers; apply it to their real and imaginary "
                    "parts");
    if (!form->handler)
        return;
    Operator row = {form->names, form->handler, form->variant, call->row->flags};
    call->real_row = call->row;
    call->row = arena_copy(call->scratch, &row, 1, sizeof row);
    call->variant = row.variant;
}
