/* Usage: runner MODEL THREADS CONTEXT TOKENS seconds|logits
 * The one loop that drives both engines. TOKENS is a file of int32. Each line of the input, "NEW
 * START COUNT STEP", feeds COUNT of them, STEP at a time, to a cache that NEW first empties. It
 * writes each step's time or logits as float32. */
#include "engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_TOKENS = 1 << 20 };

_Noreturn void stop(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int main(int argc, char **argv) {
    static int32_t tokens[MOST_TOKENS];
    static float seconds[MOST_TOKENS];
    FILE *file = argc == 6 ? fopen(argv[4], "rb") : NULL;
    if (!file)
        stop("usage: runner MODEL THREADS CONTEXT TOKENS seconds|logits");
    int known = (int)fread(tokens, sizeof *tokens, MOST_TOKENS, file);
    int vocabulary = engine_open(argv[1], atoi(argv[2]), atoi(argv[3]));
    int is_timed = strcmp(argv[5], "seconds") == 0, start, count, step, is_new;
    while (scanf("%d %d %d %d", &is_new, &start, &count, &step) == 4) {
        if (start < 0 || count < 1 || step < 1 || count > known - start)
            stop("there are not so many tokens");
        if (is_new)
            engine_forget();
        size_t steps = 0;
        for (int done = 0; done < count; done += step) {
            double before = now();
            const float *logits =
                engine_feed(tokens + start + done, step < count - done ? step : count - done);
            seconds[steps++] = (float)(now() - before);
            if (!is_timed)
                fwrite(logits, sizeof *logits, (size_t)vocabulary, stdout);
        }
        if (is_timed) /* only now, so that the reader sleeps while the engine runs */
            fwrite(seconds, sizeof *seconds, steps, stdout);
        fflush(stdout);
    }
    return 0;
}
