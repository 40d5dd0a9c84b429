/* Usage: drive FOLDER CALLERS [OPTION VALUE]...
 * Runs a standalone library on FOLDER/in0, in1, ... and writes FOLDER/out0, out1, ..., all as bare
 * elements. Each caller is a thread that makes instances of its own, and all must get the same. */
#include "model.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_PORTS = 64, MOST_CALLERS = 8, ROUNDS = 3 };

typedef struct {
    pthread_t thread;
    int rounds;
    void *outputs[MOST_PORTS];
} Caller;

static model_program *program;
static void *inputs[MOST_PORTS];

static void expect(int holds, const char *problem) {
    if (!holds) {
        fprintf(stderr, "%s\n", problem);
        exit(1);
    }
}

static void check(model_status status) {
    expect(status == MODEL_OK, model_last_error());
}

static size_t bytes_of(const model_port *port) {
    size_t bytes = (size_t)port->element_bytes;
    for (int axis = 0; axis < port->ndim; axis++)
        bytes *= (size_t)port->example_shape[axis];
    return bytes;
}

static FILE *open_array(const char *folder, const char *side, int index, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s%d", folder, side, index);
    FILE *file = fopen(path, mode);
    expect(file != NULL, path);
    return file;
}

static void *call(void *argument) {
    Caller *caller = argument;
    for (int i = 0; model_output(i); i++)
        caller->outputs[i] = malloc(bytes_of(model_output(i)) + 1);
    for (int round = 0; round < caller->rounds; round++) {
        model_instance *instance;
        check(model_instance_create(program, &instance));
        check(model_instance_run(instance, (const void *const *)inputs, caller->outputs));
        model_instance_free(instance);
    }
    return NULL;
}

int main(int argc, char **argv) {
    static Caller callers[MOST_CALLERS];
    int count = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 0;
    expect(count >= 1 && count <= MOST_CALLERS, "usage: drive FOLDER CALLERS [OPTION VALUE]...");
    check(model_program_create((const char *const *)argv + 3, &program));
    puts(model_program_target(program));
    for (int i = 0; model_input(i); i++) {
        size_t bytes = bytes_of(model_input(i));
        FILE *file = open_array(argv[1], "in", i, "rb");
        inputs[i] = malloc(bytes + 1);
        expect(fread(inputs[i], 1, bytes + 1, file) == bytes, "an input has the wrong size");
        fclose(file);
    }
    for (Caller *caller = callers; caller < callers + count; caller++) {
        caller->rounds = count > 1 ? ROUNDS : 1;
        expect(pthread_create(&caller->thread, NULL, call, caller) == 0, "no thread");
    }
    for (Caller *caller = callers; caller < callers + count; caller++)
        pthread_join(caller->thread, NULL);
    for (int i = 0; model_output(i); i++) {
        size_t bytes = bytes_of(model_output(i));
        for (Caller *caller = callers; caller < callers + count; caller++)
            expect(memcmp(caller->outputs[i], callers->outputs[i], bytes) == 0, "callers differ");
        FILE *file = open_array(argv[1], "out", i, "wb");
        expect(fwrite(callers->outputs[i], 1, bytes, file) == bytes && !fclose(file), "no room");
    }
    model_program_free(program);
    return 0;
}
