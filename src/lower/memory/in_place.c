/* An update is first lowered safely: into working memory, with a copy at the end of the run. */
#include "lower/memory/passes.h"

typedef struct {
    int first, last; /* kernels that touch it, the final copies aside; last is -1 if none does */
    Buffer *replacement;
} Use;

static Buffer *updated_by(const Kernel *kernel) {
    Buffer *target = kernel->copies_update ? kernel->stores.items[0]->access.buffer : NULL;
    return target && target->weight && target->weight->live ? target : NULL;
}

/* Whether each element's old value is read only where its new one is stored. */
static bool reads_only_own_element(const Kernel *kernel, const Buffer *state,
                                   const Buffer *waiting) {
    const Store *own = NULL;
    FOR_EACH (store, kernel->stores) {
        if ((*store)->access.buffer != waiting)
            continue;
        if (own)
            return false;
        own = *store;
    }
    FOR_EACH (formula, kernel->formulas) {
        const Access *load = &(*formula)->access;
        if (load->buffer == state &&
            (!own || load->lookup_count || !expr_same(load->offset, own->access.offset)))
            return false;
    }
    return kernel->kind == KERNEL_MAP && kernel->region->kind == REGION_RUN;
}

static Use *find_uses(Arena *scratch, const Lowered *lowered) {
    Use *uses = NEW_ARRAY(scratch, Use, lowered->buffers.count);
    for (int id = 0; id < lowered->buffers.count; id++)
        uses[id].last = -1;
    for (int i = 0; i < lowered->run.count; i++) {
        FOR_EACH (buffer, lowered->run.items[i]->buffers) {
            Use *use = &uses[(*buffer)->id];
            if (!lowered->run.items[i]->copies_update)
                *use = (Use){.first = use->last < 0 ? i : use->first, .last = i};
        }
    }
    return uses;
}

static void redirect(Access *access, const Use *uses) {
    if (access->buffer && uses[access->buffer->id].replacement)
        access->buffer = uses[access->buffer->id].replacement;
}

void update_in_place(Arena *arena, Lowered *lowered) {
    Arena *scratch = arena_create(arena);
    Use *uses = find_uses(scratch, lowered);
    Kernels kept = {0};
    FOR_EACH (item, lowered->run) {
        Buffer *state = updated_by(*item);
        const Buffer *waiting = state ? (*item)->stores.items[0]->value->access.buffer : NULL;
        int written = state ? uses[waiting->id].first : 0, read = state ? uses[state->id].last : 0;
        Kernel *writer = lowered->run.items[written];
        if (state && (read < written ||
                      (read == written && reads_only_own_element(writer, state, waiting)))) {
            uses[waiting->id].replacement = state;
            writer->overwrites |= read == written;
        } else {
            PUSH(arena, kept, *item);
        }
    }
    FOR_EACH (kernel, kept) {
        FOR_EACH (formula, (*kernel)->formulas)
            redirect(&(*formula)->access, uses);
        FOR_EACH (store, (*kernel)->stores)
            redirect(&(*store)->access, uses);
        Arena *lists = arena_create(scratch);
        kernel_find_uses(arena, lists, *kernel);
        arena_free(lists);
    }
    lowered->run = kept;
    arena_free(scratch);
}
