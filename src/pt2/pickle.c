#include "pt2/pickle.h"

#include "base/limits.h"
#include "base/map.h"
#include "base/text.h"

#include <string.h>

typedef enum {
    OTHER,
    INTEGER,
    STRING,
    GLOBAL,
    SEQUENCE,
    DICTIONARY,
    STORAGE,
    TENSOR,
    SUBCLASS
} Kind;

typedef enum {
    ORDERED_DICT,
    MAKE_TENSOR,
    MAKE_PARAMETER,
    MAKE_WITH_TYPE,
    MAKE_WRAPPER,
    TYPE,
    STORAGE_TYPE,
    COMPLEX_STORAGE_TYPE,
    SETTING, /* a dtype, an enum or the like, whose bearing the graph already shows */
} Role;

enum { MOST_ATTRIBUTES = 64 }; /* of a subclass, which a short pickle could name again and again */

static const struct {
    const char *name;
    Role role;
    DType dtype;
} globals[] = {
    {"collections.OrderedDict", ORDERED_DICT, 0},
    {"torch._utils._rebuild_tensor_v2", MAKE_TENSOR, 0},
    {"torch._utils._rebuild_parameter", MAKE_PARAMETER, 0},
    {"torch._utils._rebuild_parameter_with_state", MAKE_PARAMETER, 0},
    {"torch._tensor._rebuild_from_type_v2", MAKE_WITH_TYPE, 0},
    {"torch._utils._rebuild_wrapper_subclass", MAKE_WRAPPER, 0},
    {"torch.serialization._get_layout", SETTING, 0},
    {"torch.Tensor", TYPE, 0},
    {"torch.BoolStorage", STORAGE_TYPE, BOOL},
    {"torch.ByteStorage", STORAGE_TYPE, U8},
    {"torch.CharStorage", STORAGE_TYPE, I8},
    {"torch.ShortStorage", STORAGE_TYPE, I16},
    {"torch.IntStorage", STORAGE_TYPE, I32},
    {"torch.LongStorage", STORAGE_TYPE, I64},
    {"torch.HalfStorage", STORAGE_TYPE, F16},
    {"torch.BFloat16Storage", STORAGE_TYPE, BF16},
    {"torch.FloatStorage", STORAGE_TYPE, F32},
    {"torch.DoubleStorage", STORAGE_TYPE, F64},
    {"torch.ComplexFloatStorage", COMPLEX_STORAGE_TYPE, F32},
    {"torch.ComplexDoubleStorage", COMPLEX_STORAGE_TYPE, F64},
};

typedef struct Object {
    Kind kind;
    Role role;       /* of a global, and of a storage's type */
    int64_t integer; /* for a storage and its type, the dtype */
    const char *string;
    LIST(struct Object *) items; /* a dictionary's or subclass's keys and values take turns */
    StoredTensor *tensor;
} Object;

typedef struct {
    Arena *arena;
    const unsigned char *at, *end;
    LIST(Object *) stack;
    LIST(int) marks;
    Map memo;
    int values;
} Machine;

static _Noreturn void malformed(void) {
    damaged("its pickle of weights is malformed");
}

static const unsigned char *take_bytes(Machine *machine, uint64_t count) {
    if (count > (uint64_t)(machine->end - machine->at))
        malformed();
    machine->at += count;
    return machine->at - count;
}

static uint64_t take_unsigned(Machine *machine, uint64_t width) {
    const unsigned char *bytes = take_bytes(machine, width);
    if (width > 8)
        malformed();
    uint64_t value = 0;
    for (uint64_t i = 0; i < width; i++)
        value |= (uint64_t)bytes[i] << (8 * i);
    return value;
}

static int64_t take_signed(Machine *machine, uint64_t width) {
    uint64_t value = take_unsigned(machine, width);
    uint64_t sign = width ? (uint64_t)1 << (8 * width - 1) : 0;
    return (int64_t)((value ^ sign) - sign);
}

static const char *take_string(Machine *machine, uint64_t length) {
    const unsigned char *bytes = take_bytes(machine, length);
    return memcpy(arena_alloc(machine->arena, length + 1, 1), bytes, length);
}

static const char *take_line(Machine *machine) {
    const unsigned char *newline = memchr(machine->at, '\n', (size_t)(machine->end - machine->at));
    if (!newline)
        malformed();
    const char *line = take_string(machine, (uint64_t)(newline - machine->at));
    machine->at++;
    return line;
}

static void count_value(Machine *machine) {
    if (++machine->values > MAX_PARSED_VALUES)
        unsupported("its pickle has more than %d values, which is the limit", MAX_PARSED_VALUES);
}

static Object *push(Machine *machine, Object *object) {
    count_value(machine);
    PUSH(machine->arena, machine->stack, object);
    return object;
}

static Object *push_new(Machine *machine, Kind kind) {
    Object *object = push(machine, NEW(machine->arena, Object));
    object->kind = kind;
    return object;
}

static Object *top(const Machine *machine) {
    if (!machine->stack.count)
        malformed();
    return machine->stack.items[machine->stack.count - 1];
}

static Object *pop(Machine *machine) {
    Object *object = top(machine);
    machine->stack.count--;
    return object;
}

static Object *expect(Object *object, Kind kind) {
    if (object->kind != kind)
        malformed();
    return object;
}

static Object *item(Object *sequence, int index, Kind kind) {
    if (index >= expect(sequence, SEQUENCE)->items.count)
        malformed();
    return expect(sequence->items.items[index], kind);
}

static int count_since_mark(Machine *machine) {
    if (!machine->marks.count)
        malformed();
    return machine->stack.count - machine->marks.items[--machine->marks.count];
}

/* Moves the top `count` objects into the container below them, or into a new tuple. */
static void collect(Machine *machine, int count, Kind kind, bool is_new) {
    int first = machine->stack.count - count;
    if (count < 0 || first < !is_new || (kind == DICTIONARY && count % 2))
        malformed();
    Object *container = is_new ? push_new(machine, kind) : machine->stack.items[first - 1];
    expect(container, kind);
    for (int i = 0; i < count; i++)
        PUSH(machine->arena, container->items, machine->stack.items[first + i]);
    machine->stack.count = first;
    if (is_new)
        push(machine, container);
}

static bool is_torchaos(const char *name) {
    return string_starts_with(name, "torchao.");
}

/* One of torchao's classes, or a name such as torch.int4, torch.device and torch.Size. */
static bool is_setting(const char *module, const char *name, const char *whole) {
    static const char *const starts[] = {"int",  "uint",   "float", "bfloat",
                                         "bool", "device", "Size"};
    for (int i = 0; string_equal(module, "torch") && i < COUNT_OF(starts); i++)
        if (string_starts_with(name, starts[i]))
            return true;
    return is_torchaos(whole);
}

static void push_global(Machine *machine, const char *module, const char *name) {
    const char *whole = string_format(machine->arena, "%.100s.%.100s", module, name);
    Object *global = push_new(machine, GLOBAL);
    global->string = whole;
    global->role = SETTING;
    for (int i = 0; i < COUNT_OF(globals); i++)
        if (string_equal(whole, globals[i].name)) {
            global->role = globals[i].role;
            global->integer = globals[i].dtype;
            return;
        }
    if (string_equal(whole, "torch._utils._rebuild_tensor_v3"))
        unsupported("it has a tensor of 8-bit floats, or of another dtype that is not supported");
    if (!is_setting(module, name, whole))
        unsupported("its pickled weights name '%s', and taper reads only plain tensors and "
                    "torchao's from a pickle",
                    whole);
}

static Role role_of(Object *global) {
    return expect(global, GLOBAL)->role;
}

/* The identifier is ("storage", type, key, device, count). */
static void push_storage(Machine *machine, Object *identifier) {
    Object *type = item(identifier, 1, GLOBAL), *storage = push_new(machine, STORAGE);
    if (role_of(type) != STORAGE_TYPE && role_of(type) != COMPLEX_STORAGE_TYPE)
        malformed();
    storage->role = type->role;
    storage->integer = type->integer;
    storage->string = item(identifier, 2, STRING)->string;
}

/* The arguments are (storage, offset, sizes, strides, requires_grad, hooks, [flags]). */
static StoredTensor make_tensor(Object *arguments) {
    Object *storage = item(arguments, 0, STORAGE), *sizes = item(arguments, 2, SEQUENCE);
    if (sizes->items.count > MAX_RANK)
        unsupported("a weight has more than %d dimensions", MAX_RANK);
    if (arguments->items.count > 6 && arguments->items.items[6]->items.count)
        unsupported("a weight is a lazily negated or conjugated view of its storage");
    StoredTensor tensor = {
        .storage = storage->string,
        .dtype = (DType)storage->integer,
        .geometry = {.rank = sizes->items.count, .offset = item(arguments, 1, INTEGER)->integer}};
    for (int i = 0; i < tensor.geometry.rank; i++) {
        tensor.geometry.sizes[i] = item(sizes, i, INTEGER)->integer;
        tensor.geometry.strides[i] = item(item(arguments, 3, SEQUENCE), i, INTEGER)->integer;
    }
    if (storage->role == COMPLEX_STORAGE_TYPE)
        tensor.geometry = geometry_in_pairs(tensor.geometry);
    return tensor;
}

/* The arguments are (function, class, its arguments, attributes). */
static void push_subclass(Machine *machine, Object *arguments) {
    const char *class = item(arguments, 1, GLOBAL)->string;
    if (!is_torchaos(class))
        malformed();
    const Object *attributes = item(arguments, 3, DICTIONARY);
    if (attributes->items.count > 2 * MOST_ATTRIBUTES)
        unsupported("a %s has more than %d attributes", class, MOST_ATTRIBUTES);
    Object *subclass = push_new(machine, SUBCLASS);
    for (int i = 0; i < attributes->items.count; i += 2) {
        Object *value = attributes->items.items[i + 1];
        if (value->kind == SUBCLASS)
            unsupported("a %s holds another tensor subclass; export the model after torchao's "
                        "unwrap_tensor_subclass",
                        class);
        if (value->kind != TENSOR)
            continue;
        PUSH(machine->arena, subclass->items, expect(attributes->items.items[i], STRING));
        PUSH(machine->arena, subclass->items, value);
    }
}

/* What Python would call, with these arguments. */
static void push_result(Machine *machine, Object *function, Object *arguments) {
    if (role_of(function) == MAKE_WITH_TYPE) { /* a tensor with Python attributes */
        function = item(arguments, 0, GLOBAL);
        if (role_of(function) == MAKE_WRAPPER) {
            push_subclass(machine, arguments);
            return;
        }
        if (role_of(item(arguments, 1, GLOBAL)) != TYPE)
            unsupported("it has a %s, which is not supported", item(arguments, 1, GLOBAL)->string);
        arguments = item(arguments, 2, SEQUENCE);
    }
    Role role = role_of(function);
    if (role == SETTING) {
        push_new(machine, OTHER);
        return;
    }
    if (role == ORDERED_DICT && !arguments->items.count) {
        push_new(machine, DICTIONARY);
        return;
    }
    if (role != MAKE_TENSOR && role != MAKE_PARAMETER)
        malformed();
    StoredTensor tensor =
        role == MAKE_TENSOR ? make_tensor(arguments) : *item(arguments, 0, TENSOR)->tensor;
    tensor.is_parameter = role == MAKE_PARAMETER;
    tensor.requires_grad = tensor.is_parameter && item(arguments, 1, INTEGER)->integer;
    push_new(machine, TENSOR)->tensor = arena_copy(machine->arena, &tensor, 1, sizeof tensor);
}

static void remember(Machine *machine, uint64_t key) {
    *map_slot(&machine->memo, &key, sizeof key) = top(machine);
}

static void recall(Machine *machine, uint64_t key) {
    Object *object = map_find(&machine->memo, &key, sizeof key);
    if (!object)
        malformed();
    push(machine, object);
}

static void push_integer(Machine *machine, int64_t value) {
    push_new(machine, INTEGER)->integer = value;
}

static void push_string(Machine *machine, int length_bytes) {
    const char *string = take_string(machine, take_unsigned(machine, (uint64_t)length_bytes));
    push_new(machine, STRING)->string = string;
}

/* The comments give each opcode's name in Python's pickletools. */
static void step(Machine *machine, int opcode) {
    switch (opcode) {
    case 0x80: take_bytes(machine, 1); break;                                   /* PROTO */
    case 0x95: take_bytes(machine, 8); break;                                   /* FRAME */
    case 'N': push_new(machine, OTHER); break;                                  /* NONE */
    case 0x88: push_integer(machine, 1); break;                                 /* NEWTRUE */
    case 0x89: push_integer(machine, 0); break;                                 /* NEWFALSE */
    case 'K': push_integer(machine, (int64_t)take_unsigned(machine, 1)); break; /* BININT1 */
    case 'M': push_integer(machine, (int64_t)take_unsigned(machine, 2)); break; /* BININT2 */
    case 'J': push_integer(machine, take_signed(machine, 4)); break;            /* BININT */
    case 0x8a:                                                                  /* LONG1 */
        push_integer(machine, take_signed(machine, take_unsigned(machine, 1)));
        break;
    case 'G': /* BINFLOAT */
        take_bytes(machine, 8);
        push_new(machine, OTHER);
        break;
    case 0x8c: push_string(machine, 1); break; /* SHORT_BINUNICODE */
    case 'X': push_string(machine, 4); break;  /* BINUNICODE */
    case '(': PUSH(machine->arena, machine->marks, machine->stack.count); break; /* MARK */
    case ']':                                                                    /* EMPTY_LIST */
    case ')': push_new(machine, SEQUENCE); break;                                /* EMPTY_TUPLE */
    case '}': push_new(machine, DICTIONARY); break;                              /* EMPTY_DICT */
    case 0x85: /* TUPLE1 to TUPLE3 */
    case 0x86:
    case 0x87: collect(machine, opcode - 0x84, SEQUENCE, true); break;
    case 't': collect(machine, count_since_mark(machine), SEQUENCE, true); break;    /* TUPLE */
    case 'a': collect(machine, 1, SEQUENCE, false); break;                           /* APPEND */
    case 'e': collect(machine, count_since_mark(machine), SEQUENCE, false); break;   /* APPENDS */
    case 's': collect(machine, 2, DICTIONARY, false); break;                         /* SETITEM */
    case 'u': collect(machine, count_since_mark(machine), DICTIONARY, false); break; /* SETITEMS */
    case 'q': remember(machine, take_unsigned(machine, 1)); break;                   /* BINPUT */
    case 'r': remember(machine, take_unsigned(machine, 4)); break; /* LONG_BINPUT */
    case 0x94: remember(machine, machine->memo.count); break;      /* MEMOIZE */
    case 'h': recall(machine, take_unsigned(machine, 1)); break;   /* BINGET */
    case 'j': recall(machine, take_unsigned(machine, 4)); break;   /* LONG_BINGET */
    case 'Q': push_storage(machine, pop(machine)); break;          /* BINPERSID */
    case 'b': pop(machine); break; /* BUILD, which sets attributes that have no bearing here */
    case 'c': {                    /* GLOBAL */
        const char *module = take_line(machine);
        push_global(machine, module, take_line(machine));
        break;
    }
    case 0x93: { /* STACK_GLOBAL */
        const char *name = expect(pop(machine), STRING)->string;
        push_global(machine, expect(pop(machine), STRING)->string, name);
        break;
    }
    case 0x81:  /* NEWOBJ */
    case 'R': { /* REDUCE */
        Object *arguments = expect(pop(machine), SEQUENCE);
        push_result(machine, pop(machine), arguments);
        break;
    }
    default:
        unsupported("its pickled weights use the opcode 0x%02x, and taper reads only plain tensors "
                    "and torchao's from a pickle",
                    opcode);
    }
}

static void list_entry(Machine *machine, StoredTensors *tensors, const char *name, const char *part,
                       const Object *value) {
    for (int i = 0; value->kind == SUBCLASS && i < value->items.count; i += 2)
        list_entry(machine, tensors, name, value->items.items[i]->string,
                   value->items.items[i + 1]);
    if (value->kind != TENSOR)
        return;
    count_value(machine);
    StoredTensor tensor = *value->tensor;
    tensor.name = name;
    tensor.part = part;
    PUSH(machine->arena, *tensors, tensor);
}

static bool holds_values(const Object *object) {
    return object->kind == TENSOR || object->kind == SUBCLASS;
}

StoredTensors pickle_read(Arena *arena, Bytes pickle, const char *name) {
    const unsigned char *bytes = (const unsigned char *)pickle.data;
    Machine machine = {arena, bytes, bytes + pickle.size, .memo = map_start(arena)};
    for (int opcode; (opcode = *take_bytes(&machine, 1)) != '.';)
        step(&machine, opcode);
    StoredTensors tensors = {0};
    if (name) {
        if (!holds_values(top(&machine)))
            malformed();
        list_entry(&machine, &tensors, name, NULL, top(&machine));
        return tensors;
    }
    const Object *table = expect(top(&machine), DICTIONARY);
    for (int i = 0; i < table->items.count; i += 2)
        if (holds_values(table->items.items[i + 1]))
            list_entry(&machine, &tensors, expect(table->items.items[i], STRING)->string, NULL,
                       table->items.items[i + 1]);
    return tensors;
}
