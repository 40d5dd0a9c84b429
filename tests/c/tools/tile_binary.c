/* tile_binary TARGET FILE FIELD=VALUE... compiles a large float16 matrix product with a schedule
 * that the arguments alter, so that a test can find each field's mark in the machine code. */
#include "base/file.h"
#include "device/driver.h"
#include "program/program.h"
#include "support/graph_parse.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    Arena *arena;
    char **arguments;
} Job;

static void set_fields(void *context, const Kernel *kernel, GpuSchedule *s) {
    (void)kernel;
    const struct {
        const char *name;
        int *value;
    } fields[] = {{"threads=", &s->threads},
                  {"vector=", &s->vector},
                  {"splits=", &s->splits},
                  {"rows=", &s->rows},
                  {"columns=", &s->columns},
                  {"depth=", &s->depth},
                  {"stages=", &s->stages},
                  {"waves_per_eu=", &s->waves_per_eu},
                  {"matrix_instr_nonkdim=", &s->matrix_instr_nonkdim},
                  {"kpack=", &s->kpack}};
    for (char **word = context; *word; word++)
        for (int i = 0; i < COUNT_OF(fields); i++)
            if (string_starts_with(*word, fields[i].name))
                *fields[i].value = (int)strtol(strchr(*word, '=') + 1, NULL, 10);
}

static void compile_product(void *argument) {
    Job *job = argument;
    Arena *arena = job->arena = arena_create(NULL);
    const Graph *graph = graph_parse(arena, "%0 = input \"a\" f16[1024, 1024]\n"
                                            "%1 = input \"b\" f16[1024, 1024]\n"
                                            "%2 = permute(%1) order=[1, 0]\n"
                                            "%3 = matmul(%0, %2)\n"
                                            "output \"y\" %3\n");
    CompileOptions options = {.device = device_find(arena, NULL, job->arguments[0]),
                              .threads = 1,
                              .adjust_gpu_schedule = set_fields,
                              .adjust_context = job->arguments + 2};
    Text source = build_whole_source(arena, build_create(arena, graph, &options));
    Bytes binary = gpu_compile(arena, options.device, source.chars);
    file_write(arena, job->arguments[1], binary.data, binary.size);
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("Usage: tile_binary TARGET FILE FIELD=VALUE...\n", stderr);
        return 2;
    }
    Job job = {NULL, argv + 1};
    Error error;
    bool wrote = attempt(compile_product, &job, &error);
    if (!wrote)
        fprintf(stderr, "%s\n", error.message);
    arena_free(job.arena);
    return !wrote;
}
