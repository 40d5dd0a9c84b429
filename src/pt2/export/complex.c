/* Between a program's complex tensors and the graph's pairs. */
#include "pt2/export/spell.h"

enum { CONTIGUOUS_FORMAT = 1 };

static Item *as_complex(Item *item) {
    if (!item->type.shape.rank)
        damaged("a tensor that it takes for complex is not");
    item->is_complex = true;
    return item;
}

/* A caller may pass a lazy conjugate, which has no pairs. */
Item *spell_pairs_of(Listing *listing, Item *input) {
    Item *resolved =
        CALL(input->type, "aten.resolve_conj.default", TENSOR("self", as_complex(input)));
    return CALL(input->type, "aten.view_as_real.default", TENSOR("self", as_complex(resolved)));
}

/* PyTorch views only pairs that lie side by side, at an even offset. */
Item *spell_as_complex(Listing *listing, Item *pairs) {
    Arena *arena = listing->arena;
    Json *format = json_pair(arena, "as_memory_format", json_of_integer(arena, CONTIGUOUS_FORMAT));
    Item *dense = CALL(pairs->type, "aten.clone.default", TENSOR("self", pairs),
                       LITERAL("*memory_format", format));
    return as_complex(CALL(pairs->type, "aten.view_as_complex.default", TENSOR("self", dense)));
}
