#include "quant/codes.h"

#include "graph/build.h"
#include "graph/signature.h"

#include <string.h>

void swap_axes(char *to, const char *from, int64_t outer, int64_t middle, int64_t inner) {
    for (int64_t i = 0; i < outer; i++)
        for (int64_t j = 0; j < middle; j++)
            memcpy(to + (j * outer + i) * inner, from + (i * middle + j) * inner, (size_t)inner);
}

StoredCodes codes_like(const Quantizer *quantizer, const QParams *qparams) {
    Tensor like = type_resolve(&own_node(quantizer, qparams->source)->type, NULL);
    int64_t count = tensor_count(&like);
    if (qparams->group)
        like = (Tensor){.rank = 2, .shape = {count / qparams->group, qparams->group}};
    like.dtype = I8;
    /* XNNPACK's lowering looks for a weight right behind its dequantize. */
    bool is_packed = qparams->bits == 4 && quantizer->options.preset == PRESET_X86;
    Tensor pairs = {I8, 2, .shape = {(count + 1) / 2, 1}};
    return (StoredCodes){is_packed ? pairs : like, like, is_packed};
}

StoredCodes codes_create(Arena *arena, const Quantizer *quantizer, const QParams *qparams) {
    StoredCodes codes = codes_like(quantizer, qparams);
    codes.bytes = tensor_create(arena, I8, codes.bytes.rank, codes.bytes.shape);
    return codes;
}

static bool is_transposed(const QParams *qparams) {
    return qparams->group && qparams->output_axis;
}

/* Neighbours share a byte, the first in its low half. */
void codes_store(Arena *arena, const QParams *qparams, const Tensor *codes, StoredCodes *stored) {
    Arena *scratch = arena_create(arena);
    int64_t count = tensor_count(codes);
    uint8_t *from = codes->data, *to = stored->bytes.data;
    if (is_transposed(qparams)) {
        from = NEW_ARRAY(scratch, uint8_t, count);
        swap_axes((char *)from, codes->data, codes->shape[0], codes->shape[1], 1);
    }
    if (!stored->is_packed)
        memcpy(to, from, (size_t)count);
    for (int64_t i = 0; stored->is_packed && i < count; i += 2)
        to[i / 2] = (uint8_t)((from[i] & 15) | (i + 1 < count ? from[i + 1] << 4 : 0));
    arena_free(scratch);
}

Tensor codes_load(Arena *arena, const QParams *qparams, const Tensor *weight,
                  const StoredCodes *stored) {
    Tensor codes = tensor_create(arena, I8, weight->rank, weight->shape);
    Arena *scratch = arena_create(arena);
    int64_t count = tensor_count(&codes);
    const uint8_t *from = stored->bytes.data;
    int8_t *to = is_transposed(qparams) ? NEW_ARRAY(scratch, int8_t, count) : codes.data;
    if (!stored->is_packed)
        memcpy(to, from, (size_t)count);
    for (int64_t i = 0; stored->is_packed && i < count; i++)
        to[i] = (int8_t)(((from[i / 2] >> i % 2 * 4 & 15) ^ 8) - 8);
    if (is_transposed(qparams))
        swap_axes(codes.data, (char *)to, codes.shape[1], codes.shape[0], 1);
    arena_free(scratch);
    return codes;
}

/* Shifting a signed byte down spreads its sign. */
Node *codes_unpacked(const StoredCodes *stored, Node *bytes) {
    const Tensor *like = &stored->like;
    if (!stored->is_packed)
        return bytes;
    Node *half = op_like(bytes, 4);
    Node *low = op_binary(OP_shift_right, op_binary(OP_shift_left, bytes, half), half);
    Node *codes = op_concat(2, (Node *[]){low, op_binary(OP_shift_right, bytes, half)}, 1);
    if (tensor_count(like) % 2)
        codes = op_slice(op_reshape(codes, SHAPE(shape_count(&codes->type.shape))), 0, fixed(0),
                         fixed(tensor_count(like)), 1);
    return op_reshape(codes, shape_fixed(like->rank, like->shape));
}
