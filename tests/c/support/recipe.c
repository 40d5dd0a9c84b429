#include "support/recipe.h"

#include "base/integer.h"
#include "base/map.h"

#include <math.h>
#include <string.h>

static Scalar random_value(const Recipe *recipe, int64_t index) {
    uint64_t bits = hash_mix(hash_mix(hash_mix(1, (uint64_t)recipe->seed), (uint64_t)index), 1);
    double fraction = (double)(bits >> 11) * 0x1p-53, span = recipe->high - recipe->low;
    double step = is_float(recipe->dtype) ? fraction * span : floor(fraction * (span + 1));
    return scalar_convert((Scalar){.real = recipe->low + step}, F64, recipe->dtype);
}

static void follow_recipe(const Storage *storage, void *destination) {
    const Recipe *recipe = storage->source;
    for (int64_t i = 0; i < recipe->count; i++)
        scalar_store(recipe->dtype, destination, i,
                     recipe->values ? recipe->values[i] : random_value(recipe, i));
}

Recipe recipe_for_weight(const Weight *weight) {
    int64_t last = weight->offset;
    bool empty = false;
    for (int axis = 0; axis < weight->rank; axis++) {
        empty |= weight->shape[axis] <= 0;
        last = checked_add(last,
                           checked_mul(max_int(weight->shape[axis], 1) - 1, weight->strides[axis]));
    }
    return (Recipe){.dtype = weight->dtype,
                    .count = empty ? 0 : checked_add(last, 1),
                    .seed = (int64_t)(hash_bytes(weight->name, strlen(weight->name)) >> 44),
                    .low = weight->dtype == BOOL || weight->dtype == U8 ? 0 : -1,
                    .high = 1};
}

Storage *storage_of_recipe(Arena *arena, const Recipe *recipe) {
    Storage *storage = NEW(arena, Storage);
    *storage = (Storage){.bytes = checked_mul(recipe->count, dtype_info[recipe->dtype].bytes),
                         .read = follow_recipe,
                         .source = arena_copy(arena, recipe, 1, sizeof *recipe)};
    return storage;
}
