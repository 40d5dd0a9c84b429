/* Usage: caller INPUT OUTPUT SECONDS
 * Runs a standalone library with one input and one output, and prints when the first result was
 * there by the monotonic clock. It then times runs as `taper bench` does, and prints their median.
 */
#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { MOST_RUNS = 100000 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static size_t bytes_of(const model_port *port) {
    size_t bytes = (size_t)port->element_bytes;
    for (int axis = 0; axis < port->ndim; axis++)
        bytes *= (size_t)port->shape[axis];
    return bytes;
}

static void expect(int holds) {
    if (!holds) {
        fprintf(stderr, "failed: %s\n", model_last_error());
        exit(1);
    }
}

static int earlier(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    static double runs[MOST_RUNS];
    expect(argc == 4);
    size_t input_bytes = bytes_of(model_input(0)), output_bytes = bytes_of(model_output(0));
    void *input = malloc(input_bytes), *output = malloc(output_bytes);
    const void *inputs[] = {input};
    FILE *from = fopen(argv[1], "rb"), *to = fopen(argv[2], "wb");
    expect(from && to && fread(input, 1, input_bytes, from) == input_bytes);
    model_program *program;
    model_instance *instance = NULL;
    expect(!model_program_create(NULL, &program) && !model_instance_create(program, &instance) &&
           !model_instance_run(instance, inputs, &output));
    printf("%.6f\n", now());
    expect(fwrite(output, 1, output_bytes, to) == output_bytes && !fclose(to));

    for (double end = now() + 0.2; now() < end;)
        expect(!model_instance_run(instance, inputs, &output));
    int count = 0;
    for (double end = now() + atof(argv[3]); count < 3 || (count < MOST_RUNS && now() < end);) {
        double start = now();
        expect(!model_instance_run(instance, inputs, &output));
        runs[count++] = now() - start;
    }
    qsort(runs, (size_t)count, sizeof *runs, earlier);
    printf("%.6f\n", 1e3 * (runs[(count - 1) / 2] + runs[count / 2]) / 2);
    return 0;
}
