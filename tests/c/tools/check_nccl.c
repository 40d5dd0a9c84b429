/* Makes each of taper's calls of NCCL or RCCL on a real GPU, as the only rank, for the GPU check.
 * Usage: check_nccl cuda|hip */
#include "support/support.h"

#include "base/clock.h"
#include "device/nccl.h"

#include <stdio.h>

enum { NUMBERS = 1000, SECONDS_TO_WAIT = 10 };

static const char *kind;

static void check_all_reduce(Arena *arena, const Driver *driver, const Nccl *nccl, DType dtype,
                             bool adds) {
    Tensor given = tensor_create(arena, dtype, 1, (int64_t[]){NUMBERS});
    Tensor result = tensor_create(arena, dtype, 1, given.shape);
    for (int i = 0; i < NUMBERS; i++)
        tensor_set(&given, i, 1.0 / (i + 3) - adds);
    int64_t bytes = tensor_bytes(&given);
    DeviceAddress from = {device_allocate(driver, arena, 2 * bytes, "the check"), 0};
    DeviceAddress to = {from.block, bytes};
    Queue *queue = nccl_queue(nccl);
    Event *fence = driver->calls->fence(driver, arena);
    driver->calls->upload(driver, queue, from, given.data, bytes);
    nccl_all_reduce(nccl, &given, adds, from, to);
    driver->calls->mark(driver, queue, fence);
    for (double start = clock_seconds(); !driver->calls->has_passed(driver, fence);)
        assert_true(clock_seconds() - start < SECONDS_TO_WAIT);
    nccl_check(nccl);
    driver->calls->download(driver, queue, result.data, to, bytes);
    driver->calls->finish(driver, queue);
    assert_memory_equal(result.data, given.data, bytes);
}

TEST(one_rank_gets_back_what_it_gives) {
    const Driver *driver = device_find(arena, kind, NULL)->driver;
    for (int aborts = 0; aborts < 2; aborts++) {
        Arena *scratch = arena_create(arena);
        Nccl *nccl = nccl_load(scratch, driver);
        assert_true(nccl_bus_address(nccl)[0]);
        nccl_connect(nccl, nccl_invitation(nccl), 0, 1);
        for (int form = 0; form < 4; form++)
            check_all_reduce(scratch, driver, nccl, form / 2 ? F64 : F32, form % 2);
        if (aborts)
            nccl_abort(nccl);
        arena_free(scratch);
    }
}

int main(int count, char **arguments) {
    if (count != 2) {
        fputs("Usage: check_nccl cuda|hip\n", stderr);
        return 2;
    }
    kind = arguments[1];
    const struct CMUnitTest tests[] = {cmocka_unit_test(one_rank_gets_back_what_it_gives)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
