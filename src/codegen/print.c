#include "codegen/print.h"

#include "codegen/dialects.h"
#include "device/gpu.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct {
    Text text;
    const Spelling *spelling;
    bool has_narrow_indices;
    int first_symbol;
} Printer;

/* C's. An operand stands in parentheses if it binds less tightly than its place asks. */
typedef enum {
    BINDS_LEAST,
    BINDS_OR,
    BINDS_AND,
    BINDS_BIT_OR,
    BINDS_BIT_XOR,
    BINDS_BIT_AND,
    BINDS_EQUALITY,
    BINDS_ORDER,
    BINDS_SHIFT,
    BINDS_SUM,
    BINDS_PRODUCT,
    BINDS_PREFIX,
    BINDS_MOST,
} Precedence;

typedef struct {
    const char *sign;
    Precedence precedence;
} Infix;

/* What fills a pattern's hole: the first of these that it has. */
typedef struct {
    const char *word, *text;
    Value value;
    Precedence place;
    const ValueType *type;
    bool precedes_name;
    int64_t number;
} Hole;

#define FILL(p, pattern, ...) fill(p, pattern, (Hole[]){__VA_ARGS__, {0}})

static void put_value(Printer *p, Value value, Precedence place);

/* A dialect leaves out what it spells with nothing. */
static void put(Printer *p, const char *text) {
    if (text)
        text_add_bytes(&p->text, text, strlen(text));
}

static void put_number(Printer *p, int64_t number) {
    text_add(&p->text, "%" PRId64, number);
}

static const char *element_name(const Printer *p, Element element) {
    static const char *const names[] = {"i8",  "u8",  "i16", "u16", "i32",
                                        "u32", "i64", "u64", "f32", "f64"};
    if (element >= IR_INDEX)
        element += (p->has_narrow_indices ? IR_I32 : IR_I64) - IR_INDEX;
    return names[element];
}

static void put_type(Printer *p, const ValueType *type, bool precedes_name) {
    put(p, p->spelling->spaces[type->space]);
    put(p, type->read_only ? "const " : NULL);
    put(p, type->vector ? "v" : NULL);
    put(p, element_name(p, type->element));
    if (type->run)
        text_add(&p->text, "x%d", type->run);
    put(p, type->space ? " *" : precedes_name && p->spelling->syntax->close ? " " : NULL);
}

static void fill(Printer *p, const char *pattern, const Hole *holes) {
    for (const char *at; pattern && (at = strchr(pattern, '$'));) {
        text_add_bytes(&p->text, pattern, (size_t)(at - pattern));
        const Hole *hole = holes;
        int braces = at[1] == '{';
        while (hole->word && !string_starts_with(at + 1 + braces, hole->word))
            hole++;
        ensure(hole->word);
        if (hole->text)
            put(p, hole->text);
        else if (hole->value)
            put_value(p, hole->value, hole->place);
        else if (hole->type)
            put_type(p, hole->type, hole->precedes_name);
        else
            put_number(p, hole->number);
        pattern = at + 1 + strlen(hole->word) + 2 * braces;
    }
    put(p, pattern);
}

static void put_index(Printer *p, Expr e);

static void put_operands(Printer *p, const Atom *atom, const char *between, const char *after) {
    put_index(p, atom->a);
    put(p, between);
    put_index(p, atom->b);
    put(p, after);
}

static void put_atom(Printer *p, const Atom *atom) {
    static const char *const functions[] = {[ATOM_DIV] = "floor_div",
                                            [ATOM_MOD] = "floor_mod",
                                            [ATOM_MIN] = "minimum",
                                            [ATOM_MAX] = "maximum"};
    const char *type = element_name(p, IR_INDEX);
    if (atom->kind <= ATOM_VARIABLE) {
        text_add(&p->text, "%c%d", atom->kind == ATOM_SYMBOL ? 's' : 'i',
                 atom->id - (atom->kind == ATOM_SYMBOL ? p->first_symbol : 0));
    } else if (atom->kind == ATOM_SCALE) {
        text_add(&p->text, "(%s)((f64)(", type);
        put_index(p, atom->a);
        put(p, ") * ");
        text_add_real(&p->text, atom_factor(atom));
        put(p, ")");
    } else if (atom->kind > ATOM_MOD || expr_low(atom->a) < 0 || expr_low(atom->b) < 0) {
        text_add(&p->text, "%s_%s(", functions[atom->kind], type);
        put_operands(p, atom, ", ", ")");
    } else {
        bool may_be_zero = expr_low(atom->b) == 0; /* which gives zero */
        if (may_be_zero) {
            put(p, "((");
            put_index(p, atom->b);
            put(p, ") == 0 ? 0 : ");
        }
        bool is_narrow = p->has_narrow_indices ||
                         (expr_high(atom->a) <= INT32_MAX && expr_high(atom->b) <= INT32_MAX);
        text_add(&p->text, "(%s)((%s)(", type, is_narrow ? "u32" : "u64");
        put_operands(p, atom, atom->kind == ATOM_DIV ? ") / (" : ") % (",
                     may_be_zero ? ")))" : "))");
    }
}

static void put_index(Printer *p, Expr e) {
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        put(p, i ? " + " : NULL);
        if (term->coefficient != 1)
            text_add(&p->text, "%" PRId64 " * ", term->coefficient);
        for (int j = 0; j < term->degree; j++) {
            put(p, j ? " * " : NULL);
            put_atom(p, term->factors[j]);
        }
    }
    if (e.constant || !e.terms)
        text_add(&p->text, "%s%" PRId64, e.terms ? " + " : "", e.constant);
}

static void put_constant(Printer *p, Value value) {
    Scalar x = value->constant;
    text_add(&p->text, "(%s)", element_name(p, value->type.element));
    if (value->type.element != IR_F32 && value->type.element != IR_F64) {
        if (x.integer == INT64_MIN)
            put(p, "0x8000000000000000");
        else
            put_number(p, x.integer);
    } else if (isfinite(x.real)) {
        size_t start = p->text.length;
        text_add_real(&p->text, x.real);
        put(p, strpbrk(p->text.chars + start, ".e") ? NULL : ".0");
    } else {
        put(p, signbit(x.real) ? "-" : NULL);
        put(p, isnan(x.real) ? p->spelling->nan : p->spelling->infinity);
    }
}

/* Its sign is NULL if the value is spelled in another way. */
static Infix infix_of(const Printer *p, Value value) {
    static const Infix machine_ops[] = {
        {" * ", BINDS_PRODUCT},   {" / ", BINDS_PRODUCT},   {" % ", BINDS_PRODUCT},
        {" + ", BINDS_SUM},       {" - ", BINDS_SUM},       {" << ", BINDS_SHIFT},
        {" >> ", BINDS_SHIFT},    {" < ", BINDS_ORDER},     {" >= ", BINDS_ORDER},
        {" == ", BINDS_EQUALITY}, {" != ", BINDS_EQUALITY}, {" & ", BINDS_BIT_AND},
        {" ^ ", BINDS_BIT_XOR},   {" && ", BINDS_AND},      {" || ", BINDS_OR},
        {NULL, BINDS_MOST}};
    const Infix none = machine_ops[IR_MIN];
    if (value->kind != VALUE_APPLY)
        return value->kind == VALUE_OPERATOR ? machine_ops[value->machine_op] : none;
    bool is_exact = is_float(value->dtype) || p->spelling->integers_wrap;
    switch (value->op) {
    case OP_add: return is_exact ? machine_ops[IR_ADD] : none;
    case OP_sub: return is_exact ? machine_ops[IR_SUB] : none;
    case OP_mul: return is_exact ? machine_ops[IR_MUL] : none;
    case OP_neg: return is_exact ? (Infix){"-", BINDS_PREFIX} : none;
    case OP_div: return is_float(value->dtype) ? machine_ops[IR_DIV] : none;
    case OP_shift_left: return value->type.vector ? machine_ops[IR_SHIFT_LEFT] : none;
    case OP_shift_right: return value->type.vector ? machine_ops[IR_SHIFT_RIGHT] : none;
    case OP_bit_not: return (Infix){"~", BINDS_PREFIX};
    case OP_bit_and: return machine_ops[IR_BIT_AND];
    case OP_bit_or: return (Infix){" | ", BINDS_BIT_OR};
    case OP_bit_xor: return machine_ops[IR_BIT_XOR];
    case OP_eq: return machine_ops[IR_EQ];
    case OP_ne: return machine_ops[IR_NE];
    case OP_lt: return machine_ops[IR_LT];
    case OP_le: return (Infix){" <= ", BINDS_ORDER};
    default: return none;
    }
}

static bool makes_mask(Value value) {
    return value->kind == VALUE_APPLY && op_info[value->op].class == CLASS_COMPARISON;
}

static Precedence precedence_of(const Printer *p, Value value) {
    if (value->kind == VALUE_INDEX) {
        Expr e = value->index;
        int parts = expr_term_count(e) + (e.constant || !e.terms);
        return parts > 1 ? BINDS_SUM : e.terms && !expr_atom(e) ? BINDS_PRODUCT : BINDS_PREFIX;
    }
    if (value->kind == VALUE_CONSTANT || value->kind == VALUE_CAST || makes_mask(value))
        return BINDS_PREFIX;
    if (value->kind == VALUE_APPLY && value->op == OP_where && !value->type.vector)
        return BINDS_LEAST;
    return infix_of(p, value).precedence;
}

static void put_list(Printer *p, Value value, const char *open, const char *close) {
    put(p, open);
    for (int i = 0; i < value->count; i++) {
        put(p, i ? ", " : NULL);
        put_value(p, value->operands[i], BINDS_LEAST);
    }
    put(p, close);
}

static void put_call(Printer *p, Value value, const char *prefix, const char *name,
                     const char *type) {
    put(p, prefix);
    put(p, name);
    put(p, type ? "_" : NULL);
    put(p, type);
    put_list(p, value, "(", ")");
}

static void put_infix(Printer *p, Value value, Infix infix) {
    const Syntax *syntax = p->spelling->syntax;
    /* Few readers know that C compares before it masks. */
    bool is_bitwise = infix.precedence >= BINDS_BIT_OR && infix.precedence <= BINDS_BIT_AND;
    FILL(p,
         value->count == 1    ? "$sign$right"
         : !makes_mask(value) ? "$left$sign$right"
         : value->type.vector ? syntax->vector_mask
                              : syntax->mask,
         {"left", .value = value->operands[0], infix.precedence}, {"sign", .text = infix.sign},
         {"right", .value = value->operands[value->count - 1],
          is_bitwise ? BINDS_SHIFT : infix.precedence + 1});
}

static void put_function_of_op(Printer *p, Value value) {
    const Spelling *spelling = p->spelling;
    Op op = value->op;
    const char *type = dtype_info[register_dtype(value->dtype)].short_name;
    if (op == OP_where && !value->type.vector) {
        FILL(p, "$condition ? $yes : $no", {"condition", .value = value->operands[0], BINDS_OR},
             {"yes", .value = value->operands[1]}, {"no", .value = value->operands[2]});
    } else if (op == OP_where) {
        put_call(p, value, NULL, "select", type);
    } else if (value->type.vector || !is_float(value->dtype) || op == OP_maximum ||
               op == OP_minimum) {
        put_call(p, value, value->type.vector ? "v" : NULL, op_info[op].name, type);
    } else if (op == OP_lgamma && spelling->log_gamma) {
        put_call(p, value, NULL, spelling->log_gamma, NULL);
    } else {
        put(p, spelling->math_prefix);
        put(p, op == OP_abs ? "fabs" : op_info[op].name);
        put(p, value->dtype == F64 ? spelling->f64_suffix : spelling->f32_suffix);
        put_list(p, value, "(", ")");
    }
}

static void put_element(Printer *p, Value whole, Value index) {
    const ValueType *type = &whole->type;
    put_value(p, whole, BINDS_MOST);
    put(p, type->run && !type->space && !type->extents[0] ? ".e[" : "[");
    put_value(p, index, BINDS_LEAST);
    put(p, "]");
}

static void put_bare_value(Printer *p, Value value) {
    const Syntax *syntax = p->spelling->syntax;
    Infix infix = infix_of(p, value);
    if (infix.sign) {
        put_infix(p, value, infix);
        return;
    }
    switch (value->kind) {
    case VALUE_VARIABLE:
        put(p, value->name);
        if (value->number >= 0)
            put_number(p, value->number);
        break;
    case VALUE_CONSTANT: put_constant(p, value); break;
    case VALUE_INDEX: put_index(p, value->index); break;
    case VALUE_THREAD: put(p, p->spelling->thread); break;
    case VALUE_BLOCK: put(p, p->spelling->block); break;
    case VALUE_OPERATOR:
        put_call(p, value, NULL, "minimum", element_name(p, value->type.element));
        break;
    case VALUE_APPLY: put_function_of_op(p, value); break;
    case VALUE_CALL:
        put_call(p, value, NULL, value->name,
                 value->dtype == ANY_DTYPE ? NULL : dtype_info[value->dtype].short_name);
        break;
    case VALUE_CAST:
        FILL(p, value->type.vector ? syntax->vector_cast : syntax->cast,
             {"type", .type = &value->type}, {"value", .value = value->operands[0], BINDS_PREFIX});
        break;
    case VALUE_ELEMENT: put_element(p, value->operands[0], value->operands[1]); break;
    case VALUE_LIST: put_list(p, value, value->count ? "{" : "{0", "}"); break;
    }
}

static void put_value(Printer *p, Value value, Precedence place) {
    bool is_enclosed = precedence_of(p, value) < place;
    put(p, is_enclosed ? "(" : NULL);
    put_bare_value(p, value);
    put(p, is_enclosed ? ")" : NULL);
}

static void start_line(Printer *p, int depth) {
    put(p, "\n");
    for (int i = 0; i < depth; i++)
        put(p, "  ");
}

static void put_declaration(Printer *p, Value variable, Value initial) {
    const Syntax *syntax = p->spelling->syntax;
    const char *extents = "";
    for (int i = 0; i < MAX_ARRAY_RANK && variable->type.extents[i]; i++)
        extents = string_format(p->text.arena, "%s[%d]", extents, variable->type.extents[i]);
    FILL(p, initial ? syntax->definition : syntax->declaration, {"name", .value = variable},
         {"type", .type = &variable->type, true}, {"value", .value = initial},
         {"extents", .text = extents});
}

static void put_body(Printer *p, const Statement *statement, int depth);

static void put_statement(Printer *p, const Statement *statement, int depth) {
    const Spelling *spelling = p->spelling;
    const Syntax *syntax = spelling->syntax;
    const Value *x = statement->operands;
    const char *unroll = spelling->unroll[statement->unroll];
    start_line(p, depth);
    switch (statement->kind) {
    case STATEMENT_DECLARE: put_declaration(p, x[0], x[1]); break;
    case STATEMENT_ASSIGN:
        FILL(p, "$target = $value", {"target", .value = x[0]}, {"value", .value = x[1]});
        break;
    case STATEMENT_CALL: put_value(p, x[0], BINDS_LEAST); break;
    case STATEMENT_BLOCK: put(p, syntax->block); break;
    case STATEMENT_IF:
        FILL(p,
             statement->is_rare && spelling->rare_branch ? spelling->rare_branch : syntax->branch,
             {"condition", .value = x[0]});
        break;
    case STATEMENT_LOOP:
        FILL(p, syntax->loop, {"name", .value = x[0]}, {"type", .type = &x[0]->type, true},
             {"start", .value = x[1]}, {"end", .value = x[2], BINDS_SHIFT},
             {"stride", .value = x[3]}, {"unroll", .text = unroll ? unroll : ""});
        break;
    case STATEMENT_CONTINUE: put(p, "continue"); break;
    case STATEMENT_RETURN: put(p, "return"); break;
    case STATEMENT_BARRIER: put(p, spelling->barrier); break;
    case STATEMENT_FAULT:
        FILL(p, spelling->fault, {"site", .value = x[0]}, {"index", .value = x[1]},
             {"extent", .value = x[2]});
        break;
    }
    if (statement->kind >= STATEMENT_BLOCK && statement->kind <= STATEMENT_LOOP)
        put_body(p, statement, depth);
    else
        put(p, syntax->end);
}

static void put_body(Printer *p, const Statement *statement, int depth) {
    FOR_EACH (inner, statement->body)
        put_statement(p, *inner, depth + 1);
    if (p->spelling->syntax->close) {
        start_line(p, depth);
        put(p, p->spelling->syntax->close);
    }
}

/* Either among the parameters, or as the first statements. */
static void put_arguments(Printer *p, const Function *function, bool opens) {
    const Spelling *spelling = p->spelling;
    for (int i = 0; i < function->buffers.count; i++) {
        Value buffer = function->buffers.items[i];
        bool is_apart = buffer->type.read_only && spelling->read_only_buffer;
        if (opens && spelling->open_buffer)
            start_line(p, 1);
        FILL(p,
             opens      ? spelling->open_buffer
             : is_apart ? spelling->read_only_buffer
                        : spelling->buffer,
             {"type", .type = &buffer->type}, {"name", .value = buffer}, {"number", .number = i});
    }
    FOR_EACH (symbol, function->symbols) {
        if (opens)
            start_line(p, 1);
        FILL(p, opens ? spelling->open_size : spelling->size,
             {"type", .type = &IR_TYPE(INDEX), true},
             {"number", .number = *symbol - function->first_symbol});
    }
}

char *print_function(Arena *arena, const Function *function, Dialect dialect) {
    const Spelling *spelling = &dialects[dialect];
    Printer p = {text_start(arena), spelling, function->has_narrow_indices, function->first_symbol};
    Printer parameters = {text_start(arena), .spelling = spelling},
            occupancy = {text_start(arena), .spelling = spelling};
    put_arguments(&parameters, function, false);
    if (function->waves_per_eu)
        FILL(&occupancy, spelling->occupancy, {"waves", .number = function->waves_per_eu});
    FILL(&p, spelling->head, {"parameters", .text = parameters.text.chars},
         {"occupancy", .text = occupancy.text.chars}, {"iteration", .value = function->iteration},
         {"threads", .number = function->threads});
    if (function->shared_bytes) {
        start_line(&p, 1);
        FILL(&p, spelling->shared_array, {"bytes", .number = function->shared_bytes});
    }
    put_arguments(&p, function, true);
    put_body(&p, &function->block, 0);
    put(&p, "\n");
    return p.text.chars;
}

Text print_value(Arena *arena, Value value) {
    Printer p = {text_start(arena), .spelling = &dialects[DIALECT_LOOPS]};
    put_value(&p, value, BINDS_LEAST);
    return p.text;
}

static void put_macro(Printer *p, const char *name, const char *text) {
    text_add(&p->text, "#define %s %s\n", name, text ? text : "");
}

/* The fixed text is written in terms of the device's properties and the dialect's words. */
char *print_prelude(Arena *arena, const Device *device) {
    const Spelling *spelling = &dialects[device->dialect];
    Printer p = {text_start(arena), .spelling = spelling};
    if (!spelling->preludes[0])
        return p.text.chars;
    if (device->gpu) {
        text_add(&p.text, "#define WAVE %d\n", device->gpu->wave_width);
        put_macro(&p, "GLOBAL", spelling->spaces[SPACE_GLOBAL]);
        put_macro(&p, "BARRIER", spelling->barrier);
        put_macro(&p, "MATH_PREFIX", spelling->math_prefix);
        put_macro(&p, "F32_SUFFIX", spelling->f32_suffix);
        put_macro(&p, "F64_SUFFIX", spelling->f64_suffix);
    } else {
        text_add(&p.text, "#define LANES %d\n#define INT8_DEPTH %d\n#define BF16_DEPTH %d\n",
                 device->lanes, device->int8_depth, device->bf16_depth);
    }
    for (int i = 0; i < COUNT_OF(spelling->preludes); i++)
        put(&p, spelling->preludes[i]);
    return p.text.chars;
}
