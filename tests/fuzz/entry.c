/* What libFuzzer calls. $TAPER_FUZZ_TARGET names the target. */
#include "fuzz.h"

#include "base/environment.h"
#include "support/support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// NOLINTBEGIN(readability-identifier-naming)
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);
// NOLINTEND(readability-identifier-naming)

static const FuzzTarget *chosen_target(void) {
    const char *name = environment_value("TAPER_FUZZ_TARGET");
    for (const FuzzTarget *target = fuzz_targets; name && target->name; target++)
        if (string_equal(target->name, name))
            return target;
    fputs("TAPER_FUZZ_TARGET names no target\n", stderr);
    exit(2);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Error error;
    if (!fuzz_survives(chosen_target(), data, size, &error)) {
        fprintf(stderr, "SUMMARY: %s\n", error.message);
        abort();
    }
    return 0;
}

typedef struct {
    Arena *arena;
    Bytes input, result;
    uint64_t random;
} Mutation;

static void mutate(void *argument) {
    Mutation *mutation = argument;
    Arena *arena = mutation->arena = arena_create(NULL);
    Bytes input = {arena_alloc(arena, mutation->input.size + 1, 1), mutation->input.size};
    memcpy(input.data, mutation->input.data, input.size);
    uint64_t *random = &mutation->random;
    int64_t choice = random_int(random, 0, 15);
    if (input.data[0] == '{' && choice)
        mutation->result = mutate_json(arena, input, random, LLVMFuzzerMutate);
    else if (string_starts_with(input.data, "PK") && choice > 3)
        mutation->result = mutate_zip(arena, input, random, LLVMFuzzerMutate);
    else if (strlen(input.data) == input.size && choice > 5)
        mutation->result = mutate_numbers(arena, input, random);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    Mutation mutation = {.input = {(char *)data, size}, .random = seed};
    Error error;
    bool fits = attempt(mutate, &mutation, &error) && mutation.result.size &&
                mutation.result.size <= capacity;
    if (fits)
        memcpy(data, mutation.result.data, mutation.result.size);
    arena_free(mutation.arena);
    return fits ? mutation.result.size : LLVMFuzzerMutate(data, size, capacity);
}
