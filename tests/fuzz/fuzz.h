/* The fuzz targets: each takes any bytes, and may refuse them. docs/safety.md tells how to run
 * them. */
#ifndef TAPER_TESTS_FUZZ_H
#define TAPER_TESTS_FUZZ_H

#include "base/bytes.h"
#include "graph/model.h"
#include "taper.h"

typedef struct {
    const char *name;
    /* The input is the target's own, and has a zero after it. */
    void (*run)(Arena *arena, Bytes input);
} FuzzTarget;

/* Ends with one that has no name. */
extern const FuzzTarget fuzz_targets[];

/* False, with the finding in *error, if the input meets an internal error or gives code that
 * does not compile. */
bool fuzz_survives(const FuzzTarget *target, const void *data, size_t size, Error *error);

/* The one that checkpoints are restored to. */
taper_trainer *fuzz_trainer(void);

/* Builds a graph that was accepted. If it is small, runs it too, with every access checked. */
void exercise(Arena *arena, const Graph *graph);

/* These give a changed input, or none. They know the formats, so most of what they give is read to
 * its end. `blind` is libFuzzer's own mutation of bytes in place. */
typedef size_t Blind(uint8_t *data, size_t size, size_t capacity);
Bytes mutate_json(Arena *arena, Bytes input, uint64_t *random, Blind *blind);
Bytes mutate_zip(Arena *arena, Bytes input, uint64_t *random, Blind *blind);
Bytes mutate_numbers(Arena *arena, Bytes input, uint64_t *random);

#endif
