/* Einsum, and the products that are special cases of it. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <string.h>

/* Letters come first, in the order that an implicit output sorts them; then an ellipsis's axes. */
enum { LETTERS = 52, LABELS = LETTERS + MAX_RANK };
typedef uint64_t Labels;
#define LABEL(i) ((Labels)1 << (i))

/* A tensor with a label for each axis. */
typedef struct {
    Node *node;
    int rank;
    int labels[MAX_RANK];
} Factor;

static void push_label(Factor *factor, int label) {
    if (factor->rank == MAX_RANK)
        unsupported("a tensor has more than %d dimensions", MAX_RANK);
    factor->labels[factor->rank++] = label;
}

static Labels labels_of(const Factor *factor) {
    Labels labels = 0;
    for (int i = 0; i < factor->rank; i++)
        labels |= LABEL(factor->labels[i]);
    return labels;
}

static int axis_of(const Factor *factor, int label) {
    for (int i = 0; i < factor->rank; i++)
        if (factor->labels[i] == label)
            return i;
    return -1;
}

/* Appends those of `from`'s labels that are among `wanted`, and returns how many. */
static int push_labels(Factor *to, const Factor *from, Labels wanted) {
    int before = to->rank;
    for (int i = 0; i < from->rank; i++)
        if (wanted & LABEL(from->labels[i]))
            push_label(to, from->labels[i]);
    return to->rank - before;
}

/* The factor with the axes of `order`; one that it lacks has extent 1. */
static Node *arranged(Factor factor, const Factor *order) {
    int axes[MAX_RANK] = {0};
    for (int i = 0; i < order->rank; i++) {
        if (axis_of(&factor, order->labels[i]) < 0) {
            factor.node = op_unsqueeze(factor.node, factor.rank);
            push_label(&factor, order->labels[i]);
        }
        axes[i] = axis_of(&factor, order->labels[i]);
    }
    return op_permute(factor.node, axes);
}

static Factor summed_except(const Factor *factor, Labels kept) {
    Factor result = {0};
    Axes axes = 0;
    for (int i = 0; i < factor->rank; i++)
        axes |= kept & LABEL(factor->labels[i]) ? 0 : AXIS(i);
    push_labels(&result, factor, kept);
    result.node = sum_along(factor->node, axes);
    return result;
}

/* Takes the diagonal wherever a label is repeated. */
static Factor without_repeats(const Factor *factor) {
    Factor result = {0};
    Shape shape = {0};
    for (int i = 0; i < factor->rank; i++) {
        if (axis_of(factor, factor->labels[i]) == i) {
            push_label(&result, factor->labels[i]);
            shape_push(&shape, extent_of(factor->node, i));
        }
    }
    if (result.rank == factor->rank)
        return *factor;
    Node *indices[MAX_RANK];
    for (int i = 0; i < factor->rank; i++)
        indices[i] = op_position(factor->node->graph, shape, axis_of(&result, factor->labels[i]));
    result.node = op_gather(factor->node, factor->rank, indices, false);
    return result;
}

/* The labels whose axes in `factor` only broadcast to those of `other`. */
static Labels broadcast_labels(const Factor *factor, const Factor *other) {
    Labels labels = 0;
    for (int i = 0; i < factor->rank; i++) {
        int axis = axis_of(other, factor->labels[i]);
        if (axis >= 0 && expr_is(extent_of(factor->node, i), 1) &&
            !expr_is(extent_of(other->node, axis), 1))
            labels |= LABEL(factor->labels[i]);
    }
    return labels;
}

/* Multiplies the two, and sums over each label that is not `kept`. */
static Factor contracted(Factor a, Factor b, Labels kept) {
    a = summed_except(&a, ~broadcast_labels(&a, &b));
    b = summed_except(&b, ~broadcast_labels(&b, &a));
    Labels shared = labels_of(&a) & labels_of(&b), depth = shared & ~kept;
    a = summed_except(&a, kept | shared);
    b = summed_except(&b, kept | shared);
    Factor result = {0};
    int batch = push_labels(&result, &a, shared & kept);
    Factor left = result, right = result;
    int rows = push_labels(&result, &a, ~shared), columns = push_labels(&result, &b, ~shared);
    if (!depth) {
        result.node = product_of(arranged(a, &result), arranged(b, &result));
        return result;
    }
    push_labels(&left, &a, ~shared);
    push_labels(&left, &a, depth);
    int inner = push_labels(&right, &a, depth);
    push_labels(&right, &b, ~shared);
    Node *x = arranged(a, &left), *y = arranged(b, &right);
    Shape shape = shape_join(shape_part(&x->type.shape, 0, batch + rows),
                             shape_part(&y->type.shape, right.rank - columns, right.rank));
    x = join_axes(join_axes(x, batch + rows, left.rank), batch, batch + rows);
    y = join_axes(join_axes(y, batch + inner, right.rank), batch, batch + inner);
    result.node = op_reshape(op_matmul(x, y), shape);
    return result;
}

/* From left to right, or along `path`: pairs of places in a list at whose end each result goes. */
static Node *contract_all(Call *call, int count, Factor *factors, const Factor *output,
                          const Value *path) {
    bool has_path = path && path->count;
    if (has_path && path->count != 2 * (count - 1))
        reject("its path does not fit its operands");
    for (int i = 0; i < count; i++)
        factors[i] = without_repeats(&factors[i]);
    for (int step = 0; count > 1; step++) {
        int64_t first = has_path ? value_int(call, &path->items[2 * step]) : step ? count - 1 : 0;
        int64_t second = has_path ? value_int(call, &path->items[2 * step + 1]) : step ? 0 : 1;
        if (first < 0 || first >= count || second < 0 || second >= count || first == second)
            reject("its path does not fit its operands");
        Factor a = factors[first], b = factors[second];
        Labels kept = labels_of(output);
        int left = 0;
        for (int i = 0; i < count; i++) {
            if (i != first && i != second) {
                kept |= labels_of(&factors[i]);
                factors[left++] = factors[i];
            }
        }
        factors[left] = contracted(a, b, kept);
        count = left + 1;
    }
    return arranged(summed_except(&factors[0], labels_of(output)), output);
}

static int label_of_letter(char letter) {
    if (letter >= 'A' && letter <= 'Z')
        return letter - 'A';
    return letter >= 'a' && letter <= 'z' ? 26 + letter - 'a' : -1;
}

/* Reads up to a comma, an arrow or the end. An ellipsis stands for `hidden` axes. */
static Factor read_subscripts(const char **text, int hidden) {
    Factor factor = {0};
    for (; **text && **text != ',' && **text != '-'; ++*text) {
        if (string_starts_with(*text, "...")) {
            for (int i = hidden; i > 0; i--)
                push_label(&factor, LABELS - i);
            *text += 2;
        } else if (label_of_letter(**text) >= 0) {
            push_label(&factor, label_of_letter(**text));
        } else if (**text != ' ') {
            reject("its equation has a subscript that is no letter");
        }
    }
    return factor;
}

static Node *evaluate(Call *call, const char *equation, int count, Node *const *operands) {
    Factor *factors = NEW_ARRAY(call->scratch, Factor, count), output = {0};
    int hidden = 0, uses[LABELS] = {0};
    for (int i = 0; i < count; i++) {
        if (i && *equation++ != ',')
            reject("its equation has too few operands");
        const char *ahead = equation;
        int own = rank_of(operands[i]) - read_subscripts(&ahead, 0).rank;
        factors[i] = read_subscripts(&equation, own);
        factors[i].node = require_rank(operands[i], factors[i].rank);
        hidden = own > hidden ? own : hidden;
        for (int axis = 0; axis < factors[i].rank; axis++)
            uses[factors[i].labels[axis]]++;
    }
    bool is_explicit = string_starts_with(equation, "->");
    equation += is_explicit ? 2 : 0;
    output = read_subscripts(is_explicit ? &equation : &(const char *){"..."}, hidden);
    for (int label = 0; !is_explicit && label < LETTERS; label++)
        if (uses[label] == 1)
            push_label(&output, label);
    if (*equation)
        reject("its equation does not fit its operands");
    return contract_all(call, count, factors, &output, arg(call, "path"));
}

static Node *einsum(Call *call) {
    int count;
    Node **operands = arg_tensors_as(call, "tensors", recorded_dtype(call), &count);
    return evaluate(call, arg_string(call, "equation", ""), count, operands);
}

static Node *bilinear(Call *call) {
    Node *operands[] = {arg_self(call), arg_tensor(call, "weight"), arg_tensor(call, "input2")};
    Node *y = evaluate(call, "...i,oij,...j->...o", 3, operands);
    return arg_is_given(call, "bias") ? op_add(y, arg_tensor(call, "bias")) : y;
}

static Axes listed_axes(Call *call, const char *name, int rank) {
    return arg(call, name)->count ? arg_axes(call, name, rank) : 0;
}

/* Each operand lacks the axes that its `expand` lists. */
static Node *trilinear(Call *call) {
    static const char *const lacking[] = {"expand1", "expand2", "expand3"};
    Factor all = {0}, factors[3] = {0}, output = {0};
    for (int i = 0; i < rank_of(arg_self(call)) + arg(call, "expand1")->count; i++)
        push_label(&all, i);
    for (int i = 0; i < 3; i++) {
        push_labels(&factors[i], &all, ~(Labels)listed_axes(call, lacking[i], all.rank));
        factors[i].node = require_rank(value_tensor(arg_at(call, i)), factors[i].rank);
    }
    push_labels(&output, &all, ~(Labels)listed_axes(call, "sumdim", all.rank));
    arg_ignore(call, "unroll_dim");
    return contract_all(call, 3, factors, &output, NULL);
}

/* Sums over each pair of axes; a's other axes come first, then b's. */
static Node *contract_pairs(Call *call, Shape own, Shape other) {
    Factor factors[2] = {0}, output = {0};
    for (int i = 0; i < 2; i++) {
        factors[i].node = value_as(call, arg_at(call, i), recorded_dtype(call));
        for (int axis = 0; axis < rank_of(factors[i].node); axis++)
            push_label(&factors[i], i * MAX_RANK + axis);
    }
    for (int i = 0; i < own.rank; i++)
        factors[1].labels[wrap_axis(pin_size(call, other.dim[i]), factors[1].rank)] =
            wrap_axis(pin_size(call, own.dim[i]), factors[0].rank);
    for (int i = 0; i < 2; i++)
        push_labels(&output, &factors[i], ~labels_of(&factors[1 - i]));
    return contract_all(call, 2, factors, &output, NULL);
}

static Node *tensordot(Call *call) {
    return contract_pairs(call, arg_shape(call, "dims_self"), arg_shape(call, "dims_other"));
}

static Node *inner(Call *call) {
    bool has_scalar = !rank_of(arg_self(call)) || !rank_of(arg_tensor(call, "other"));
    Shape last = has_scalar ? (Shape){0} : SHAPE(fixed(-1));
    return contract_pairs(call, last, last);
}

static Node *outer(Call *call) {
    return contract_pairs(call, (Shape){0}, (Shape){0});
}

const Operator einsum_operators[] = {
    {"einsum", einsum, 0, AUTOCASTS},
    {"bilinear", bilinear, 0, AUTOCASTS},
    {"_trilinear", trilinear, 0, 0},
    {"tensordot", tensordot, 0, AUTOCASTS},
    {"inner", inner, 0, AUTOCASTS},
    {"outer ger", outer, 0, 0},
    {0},
};
