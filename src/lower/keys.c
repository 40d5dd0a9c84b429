#include "lower/keys.h"

#include "base/sha256.h"
#include "graph/print.h"

#include <inttypes.h>

enum { KEY_DIGITS = 24 };

static char *key_of(Arena *arena, Text *text) {
    Sha256 hash = sha256_start();
    sha256_add_string(&hash, text->chars);
    arena_free(text->arena);
    return string_format(arena, "%.*s", KEY_DIGITS, sha256_finish(hash).hex);
}

/* A schedule is made for the example's size, and must serve the others. */
static void add_extent(Text *text, Expr extent) {
    text_add(text, " %" PRId64 "%s", expr_hint(extent), expr_is_fixed(extent) ? "" : "?");
}

char *layer_key(Arena *arena, const Node *layer, DType stored, bool is_frozen) {
    Text text = text_start(arena_create(arena));
    text_add(&text, "%s %s%s", op_info[layer->op].name, dtype_info[stored].short_name,
             is_frozen ? "" : " changing");
    attributes_print(&text, layer);
    for (int i = 0; i < layer->input_count && i < 2; i++) {
        const Node *input = layer->inputs[i];
        text_add(&text, " %s", dtype_info[dtype_of(input)].short_name);
        for (int axis = 0; axis < rank_of(input); axis++)
            add_extent(&text, extent_of(input, axis));
    }
    return key_of(arena, &text);
}

static void add_access(Text *text, const Access *access) {
    text_add(text, " %s%s ", dtype_info[access->buffer->dtype].short_name,
             access->buffer->kind == BUFFER_FROZEN ? " frozen" : "");
    expr_print(text, expr_plus(access->offset, -access->offset.constant));
}

char *kernel_key(Arena *arena, const Kernel *kernel) {
    Text text = text_start(arena_create(arena));
    text_add(&text, "%s %d %d", kernel_describe(text.arena, kernel), kernel->panel_width,
             kernel->region->parallel);
    for (int id = 0; id < kernel->variable_count; id++)
        add_extent(&text, kernel->extents[id]);
    FOR_EACH (formula, kernel->formulas)
        if ((*formula)->kind == FORMULA_LOAD)
            add_access(&text, &(*formula)->access);
        else if ((*formula)->takes_tf32)
            text_add(&text, " tf32");
    FOR_EACH (store, kernel->stores)
        add_access(&text, &(*store)->access);
    return key_of(arena, &text);
}
