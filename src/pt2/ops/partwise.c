/* Complex operators from their real handlers. Each run of one sees only parts, which have the axes
 * that the call's other arguments name. */
#include "pt2/importer.h"
#include "pt2/ops/complex_forms.h"

#include <string.h>

enum { MOST_FACTORS = 6 }; /* each doubles the work */

static bool is_named(const Argument *argument, const char *names) {
    return word_is_among(argument->name, strlen(argument->name), names, "|");
}

/* A real tensor or number has zeros for its imaginary part, and anything else has no parts. */
static void take_part(Call *call, Value *value, bool imaginary) {
    if (value->kind == VALUE_COMPLEX) {
        *value = (Value){.kind = VALUE_REAL, .real = imaginary ? value->imaginary : value->real};
    } else if (value_is_complex(value)) {
        Complex z = value_parts(value);
        value->node = imaginary ? z.im : z.re;
    } else if (imaginary && value->kind == VALUE_TENSOR) {
        value->node = filled(call->graph, dtype_of(value->node), value->node->type.shape, 0);
    } else if (imaginary && value->kind != VALUE_NONE && value->kind != VALUE_LIST) {
        *value = (Value){.kind = VALUE_REAL};
    }
    for (int i = 0; i < value->count; i++)
        take_part(call, &value->items[i], imaginary);
}

/* The call as its real handler is to see it, with arguments of its own to change. */
static Call real_call(const Call *call) {
    Call real = *call;
    real.row = call->real_row;
    real.variant = real.row->variant;
    real.results.items = NULL;
    real.results.count = real.results.capacity = 0;
    real.arguments =
        arena_copy(call->scratch, call->arguments, (size_t)call->argument_count, sizeof(Argument));
    for (int i = 0; i < real.argument_count; i++) {
        Value *value = &real.arguments[i].value;
        if (value->count)
            value->items =
                arena_copy(call->scratch, value->items, (size_t)value->count, sizeof(Value));
    }
    return real;
}

static void run_real(Call *call, Call *real) {
    call_run(real, real->row->handler);
    call->copies = real->copies;
    for (int i = 0; i < call->argument_count; i++)
        call->arguments[i].was_read |= real->arguments[i].was_read;
}

static void require_real(const Argument *argument) {
    if (value_is_complex(&argument->value))
        unsupported("a complex '%.100s' is not supported", argument->name);
}

static Call run_on_part(Call *call, bool imaginary) {
    Call real = real_call(call);
    for (int i = 0; i < real.argument_count; i++) {
        Argument *argument = &real.arguments[i];
        if (is_named(argument, "self|other|src|tensors|value|values|fill_value|s") ||
            (is_named(argument, "source") && argument->value.kind == VALUE_TENSOR))
            take_part(call, &argument->value, imaginary);
        else
            require_real(argument);
    }
    run_real(call, &real);
    return real;
}

/* The first argument itself where nothing has changed, since aliases go by that. */
static Node *joined_again(Call *call, Complex z) {
    const Value *self = call->argument_count ? &call->arguments[0].value : NULL;
    if (self && self->kind == VALUE_TENSOR && value_is_complex(self)) {
        Complex before = value_parts(self);
        if (before.re == z.re && before.im == z.im)
            return self->node;
    }
    return pairs_of(z);
}

Node *part_by_part(Call *call) {
    int form = call->variant;
    bool is_complex = meta_is_complex(call->first_meta);
    bool is_test = call->first_meta && recorded_dtype(call) == BOOL;
    if ((form == EITHER_PART || form == BOTH_PARTS) && !is_test)
        unsupported("it is supported on complex numbers only where it gives bool");
    Call re = run_on_part(call, false);
    /* A conversion to a real dtype drops the imaginary part, unless that dtype is bool. */
    bool needs_both = (is_complex || is_test) && form != REAL_VALUED;
    Call im = needs_both ? run_on_part(call, true) : re;
    for (int i = 0; i < re.results.count; i++) {
        Value result = re.results.items[i];
        Complex z = {result.node, needs_both ? im.results.items[i].node : NULL};
        if (is_complex)
            result.node = joined_again(call, form == CONJUGATING ? complex_conjugate(z) : z);
        else if (needs_both)
            result.node = form == BOTH_PARTS ? both(z.re, z.im) : either(z.re, z.im);
        give_value(call, result);
    }
    return NULL;
}

/* The product of one part of each complex factor: the imaginary one where `choice` has its bit.
 * The first two choices give terms of the real and the imaginary part, so they take the addend's.
 * NULL once the choices have run out. */
static Node *product_of_parts(Call *call, unsigned choice) {
    Call real = real_call(call);
    int factors = 0;
    for (int i = 0; i < real.argument_count; i++) {
        Argument *argument = &real.arguments[i];
        Value *value = &argument->value;
        if (is_named(argument, call->variant == ADDS_SELF ? "self" : "bias")) {
            take_part(call, value, choice);
            if (choice > 1 && value->node)
                value->node =
                    filled(call->graph, dtype_of(value->node), value->node->type.shape, 0);
            continue;
        }
        if (value->kind == VALUE_COMPLEX)
            require_real(argument);
        for (int k = 0; k < (value->kind == VALUE_LIST ? value->count : 1); k++) {
            Value *factor = value->kind == VALUE_LIST ? &value->items[k] : value;
            if (!value_is_complex(factor))
                continue;
            if (factors == MOST_FACTORS)
                unsupported("it has more than %d complex factors", MOST_FACTORS);
            take_part(call, factor, choice >> factors++ & 1);
        }
    }
    if (!factors)
        unsupported("it is supported on complex numbers only where a factor is one");
    if (choice >> factors)
        return NULL;
    run_real(call, &real);
    return real.results.items[0].node;
}

Node *factor_by_factor(Call *call) {
    Node *sums[2] = {0}, *term;
    for (unsigned choice = 0; (term = product_of_parts(call, choice)); choice++) {
        int power = __builtin_popcount(choice); /* of i */
        Node **sum = &sums[power % 2];
        *sum = !*sum ? term : op_binary(power % 4 < 2 ? OP_add : OP_sub, *sum, term);
    }
    return pairs_of((Complex){sums[0], sums[1]});
}

Node *of_magnitudes(Call *call) {
    if (meta_is_complex(call->first_meta))
        unsupported("a complex result is not supported");
    Node *magnitudes = complex_magnitude(value_complex(call, arg_at(call, 0)));
    Call real = real_call(call);
    real.arguments[0].value.node = magnitudes;
    run_real(call, &real);
    return real.results.items[0].node;
}
