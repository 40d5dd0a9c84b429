/* fuzz_seeds FOLDER writes the first inputs of the graph and checkpoint targets. */
#include "fuzz.h"

#include "graph/print.h"
#include "support/random_graphs.h"
#include "train/checkpoint.h"

#include <stdio.h>

enum { GRAPHS = 1500, MOST_BYTES = 3000 };

static void write_seeds(void *folder) {
    Arena *arena = arena_create(NULL);
    for (int seed = 0; seed < GRAPHS; seed++) {
        Arena *scratch = arena_create(arena);
        Text text = text_start(scratch);
        graph_print(&text, (seed % 4 == 3 ? random_graph_with_counts
                                          : random_graph)(scratch, (uint64_t)seed, false));
        if (text.length < MOST_BYTES)
            file_write(scratch, string_format(scratch, "%s/graph/%d", (char *)folder, seed),
                       text.chars, text.length);
        arena_free(scratch);
    }
    const char *path = string_format(arena, "%s/checkpoint/sound", (char *)folder);
    ensure(taper_trainer_checkpoint(fuzz_trainer(), path) == TAPER_OK);
    Checkpoint checkpoint = checkpoint_read(arena, path);
    FOR_EACH (property, checkpoint.properties)
        if (string_equal(property->key, "checksum")) /* with room for any other */
            property->value = string_format(arena, "%010u", checkpoint_checksum(&checkpoint));
    safetensors_write(arena, path, checkpoint.tensors, checkpoint.properties);
    arena_free(arena);
}

int main(int argc, char **argv) {
    Error error = {.message = "Usage: fuzz_seeds FOLDER"};
    if (argc == 2 && attempt(write_seeds, argv[1], &error))
        return 0;
    fprintf(stderr, "%s\n", error.message);
    return 1;
}
