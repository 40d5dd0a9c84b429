/* Makes a parallel loop of each group of kernels. */
#include "lower/memory/bands.h"

static void count_users(int *users, const Kernels *kernels, int change) {
    FOR_EACH (kernel, *kernels)
        FOR_EACH (buffer, (*kernel)->buffers)
            users[(*buffer)->id] += change;
}

/* What no other kernel touches shrinks to one band for each thread. */
static void make_loop(BandPlanner *planner, const Kernels *kernels, int *users) {
    Region *run = kernels->items[0]->region, *loop = NEW(planner->arena, Region);
    int64_t to_a_unit = count_bands(planner, kernels);
    *loop =
        (Region){REGION_LOOP,      run,
                 run->depth + 1,   .count = expr_times(slices_units(kernels->items[0]), to_a_unit),
                 .parallel = true, .splits_rest = to_a_unit == 1};
    count_users(users, kernels, -1);
    FOR_EACH (kernel, *kernels) {
        FOR_EACH (store, (*kernel)->stores) {
            Access *access = &(*store)->access;
            Buffer *buffer = access->buffer;
            access->reread = is_read_among(kernels, buffer);
            if (access->reread && buffer->kind == BUFFER_WORKING && !users[buffer->id]) {
                buffer->kind = BUFFER_LOCAL;
                buffer->count = slices_share(buffer->count, loop);
            }
        }
    }
    count_users(users, kernels, 1);
    FOR_EACH (kernel, *kernels)
        slices_take(planner->arena, planner->lowered->pool, *kernel, loop);
    reuse_locals(planner, kernels);
}

void run_in_bands(Arena *arena, Lowered *lowered, Target target) {
    BandPlanner planner = {arena, arena_create(arena), lowered, target.threads,
                           .cache_bytes = (double)target.device->l2_bytes};
    find_groups(&planner);
    recompute_in_groups(&planner);
    lowered->run.count = 0;
    FOR_EACH (group, planner.groups)
        FOR_EACH (kernel, group->kernels)
            PUSH(arena, lowered->run, *kernel);
    int *users = NEW_ARRAY(planner.scratch, int, lowered->buffers.count);
    count_users(users, &lowered->run, 1);
    FOR_EACH (group, planner.groups)
        if (group->loops)
            make_loop(&planner, &group->kernels, users);
    arena_free(planner.scratch);
}
