/* NumPy's .npy: a magic string, a Python dictionary that describes the array, and its data. */
#include "data/arrays.h"

#include "base/integer.h"
#include "base/text.h"
#include "data/array_file.h"
#include "data/format.h"

#include <inttypes.h>
#include <string.h>

enum { MAGIC_BYTES = 6, VERSION_BYTES = 2, HEADER_ALIGNMENT = 64 };

static const char *const type_codes[DTYPE_COUNT] = {
    [BOOL] = "b1", [U8] = "u1",  [I8] = "i1",  [I16] = "i2", [I32] = "i4",
    [I64] = "i8",  [F16] = "f2", [F32] = "f4", [F64] = "f8",
};

typedef struct {
    Arena *arena;
    const char *at; /* in the dictionary's text */
    StoredArray array;
} Header;

static _Noreturn void damaged_header(void) {
    reject("its .npy header is damaged");
}

static bool accept(Header *header, const char *token) {
    header->at += strspn(header->at, " \t\r\n");
    if (!string_starts_with(header->at, token))
        return false;
    header->at += strlen(token);
    return true;
}

static void expect(Header *header, const char *token) {
    if (!accept(header, token))
        damaged_header();
}

/* Steps over what follows an item of a tuple or dictionary, and says whether another comes. */
static bool more_items(Header *header, const char *closer) {
    if (accept(header, ","))
        return !accept(header, closer);
    expect(header, closer);
    return false;
}

static const char *parse_string(Header *header) {
    if (!accept(header, "'"))
        expect(header, "\"");
    const char *start = header->at, *end = strchr(start, start[-1]);
    if (!end || end - start > 100)
        damaged_header();
    header->at = end + 1;
    return string_format(header->arena, "%.*s", (int)(end - start), start);
}

static _Noreturn void reject_dtype(const char *spelled) {
    unsupported("its NumPy dtype '%s' is none of bool, the integers and float16 to float64",
                spelled);
}

static void parse_dtype(Header *header) {
    if (accept(header, "["))
        unsupported("it holds a structured array; save one plain array of numbers");
    const char *spelled = parse_string(header);
    const char *code = spelled + (spelled[0] && strchr("<>|=", spelled[0]));
    header->array.big_endian = spelled[0] == '>';
    header->array.is_unsigned = code[0] == 'u' && !string_equal(code, type_codes[U8]);
    if (header->array.is_unsigned)
        code = string_format(header->arena, "i%s", code + 1);
    for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        if (type_codes[dtype] && string_equal(code, type_codes[dtype])) {
            header->array.tensor.dtype = dtype;
            return;
        }
    }
    if (code[0] == 'O')
        unsupported("it holds pickled Python objects; save a plain array of numbers");
    reject_dtype(string_printable(header->arena, spelled));
}

static void parse_shape(Header *header) {
    Tensor *tensor = &header->array.tensor;
    tensor->rank = 0;
    expect(header, "(");
    for (bool more = !accept(header, ")"); more; more = more_items(header, ")")) {
        size_t digits = strspn(header->at, "0123456789");
        if (!digits)
            damaged_header();
        if (tensor->rank == MAX_RANK)
            unsupported("it has more than %d dimensions", MAX_RANK);
        int64_t extent = 0;
        while (digits--)
            extent = checked_add(checked_mul(extent, 10), *header->at++ - '0');
        accept(header, "L"); /* as Python 2 wrote it */
        tensor->shape[tensor->rank++] = extent;
    }
}

static void parse_dictionary(Header *header) {
    bool has_dtype = false, has_order = false, has_shape = false;
    expect(header, "{");
    do {
        const char *key = parse_string(header);
        expect(header, ":");
        if (string_equal(key, "descr")) {
            parse_dtype(header);
            has_dtype = true;
        } else if (string_equal(key, "shape")) {
            parse_shape(header);
            has_shape = true;
        } else if (string_equal(key, "fortran_order")) {
            header->array.column_major = accept(header, "True");
            has_order = header->array.column_major || accept(header, "False");
        } else {
            damaged_header();
        }
    } while (more_items(header, "}"));
    if (!has_dtype || !has_order || !has_shape)
        damaged_header();
}

static Tensor to_row_major(Arena *arena, const Tensor *columns) {
    Tensor rows = tensor_create(arena, columns->dtype, columns->rank, columns->shape);
    int64_t width = dtype_info[rows.dtype].bytes, count = tensor_count(&rows);
    for (int64_t to = 0; to < count; to++) {
        int64_t from = 0, rest = to;
        for (int axis = rows.rank - 1; axis >= 0; axis--) {
            from = from * rows.shape[axis] + rest % rows.shape[axis];
            rest /= rows.shape[axis];
        }
        memcpy((char *)rows.data + to * width, (char *)columns->data + from * width, (size_t)width);
    }
    return rows;
}

StoredArray npy_describe(Arena *arena, Bytes bytes) {
    if (format_of(bytes) != FORMAT_NPY)
        reject("it is not a .npy array");
    size_t start = MAGIC_BYTES + VERSION_BYTES;
    if (bytes.size < start + sizeof(uint32_t))
        reject("it is cut short within its .npy header");
    int version = (uint8_t)bytes.data[MAGIC_BYTES];
    if (version < 1 || version > 3)
        unsupported("it has version %d of the .npy format, and taper reads 1 to 3", version);
    int width = version == 1 ? 2 : 4;
    size_t length = stored_number(bytes.data + start, width, false);
    start += (size_t)width;
    if (length > bytes.size - start)
        reject("it is cut short within its .npy header");

    Text dictionary = text_start(arena);
    text_add_bytes(&dictionary, bytes.data + start, length);
    Header header = {.arena = arena, .at = dictionary.chars};
    parse_dictionary(&header);
    header.array.offset = (int64_t)(start + length);
    return header.array;
}

void npy_attach(Arena *arena, StoredArray *array, Bytes whole) {
    Bytes data = {whole.data + array->offset, whole.size - (size_t)array->offset};
    stored_attach(arena, &array->tensor, data, array->big_endian);
    if (array->column_major)
        array->tensor = to_row_major(arena, &array->tensor);
}

Tensor npy_parse(Arena *arena, Bytes bytes) {
    StoredArray array = npy_describe(arena, bytes);
    npy_attach(arena, &array, bytes);
    return array.is_unsigned ? array_as(arena, &array, I64) : array.tensor;
}

Bytes npy_header(Arena *arena, const Tensor *tensor) {
    static const char opening[] = "\x93NUMPY\1\0??"; /* the length replaces the marks */
    enum { OPENING_BYTES = sizeof opening - 1 };
    ensure(type_codes[tensor->dtype]);
    Text text = text_start(arena);
    text_add_bytes(&text, opening, OPENING_BYTES);
    text_add(&text, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
             dtype_info[tensor->dtype].bytes == 1 ? '|' : '<', type_codes[tensor->dtype]);
    for (int i = 0; i < tensor->rank; i++)
        text_add(&text, "%" PRId64 ", ", tensor->shape[i]);
    text_add(&text, ")}");
    text_add(&text, "%*s\n", (int)(HEADER_ALIGNMENT - 1 - text.length % HEADER_ALIGNMENT), "");
    uint16_t length = (uint16_t)(text.length - OPENING_BYTES);
    memcpy(text.chars + OPENING_BYTES - sizeof length, &length, sizeof length);
    return (Bytes){text.chars, text.length};
}

Tensor npy_storable(Arena *arena, const Tensor *tensor) {
    return tensor->dtype == BF16 ? array_as(arena, &(StoredArray){.tensor = *tensor}, F32)
                                 : *tensor;
}

static void add_array(Arena *arena, Draft *draft, void *context) {
    Tensor tensor = npy_storable(arena, context);
    Bytes header = npy_header(arena, &tensor);
    draft_add(draft, header.data, header.size);
    draft_add(draft, tensor.data, (size_t)tensor_bytes(&tensor));
}

void npy_write(Arena *arena, const char *path, Tensor tensor) {
    file_write_with(arena, path, add_array, &tensor);
}
