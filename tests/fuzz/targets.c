#include "fuzz.h"

#include "base/checksum.h"
#include "base/json_edit.h"
#include "compile/tunables.h"
#include "data/array_file.h"
#include "data/arrays.h"
#include "data/picture.h"
#include "graph/expr_parse.h"
#include "graph/print.h"
#include "pt2/importer.h"
#include "pt2/origin.h"
#include "pt2/pickle.h"
#include "pt2/pt2.h"
#include "support/graph_parse.h"
#include "train/checkpoint.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SMALL = 1 << 16, SUM_DIGITS = 10 };

static void close_file(void *file) {
    close(*(int *)file);
}

/* The path of a file in memory. */
static const char *as_file(Arena *arena, Bytes bytes) {
    int *file = NEW(arena, int);
    *file = memfd_create("input", MFD_CLOEXEC);
    ensure(*file >= 0);
    arena_defer(arena, close_file, file);
    ensure(write(*file, bytes.data, bytes.size) == (ssize_t)bytes.size);
    return string_format(arena, "/proc/self/fd/%d", *file);
}

/* Shows a sanitizer every byte that the tensor claims. */
static void touch(const Tensor *tensor) {
    volatile uint64_t hash = hash_bytes(tensor->data, (size_t)tensor_bytes(tensor));
    (void)hash;
}

/* A whole .pt2 file, or else only the JSON of a program that has no weights. */
static void fuzz_archive(Arena *arena, Bytes input) {
    Model *model = NEW(arena, Model);
    model->path = "program";
    if (input.data[0] == '{')
        program_import(arena, model, json_try_parse(arena, input.data, input.size));
    else
        model = pt2_load(arena, as_file(arena, input), NULL);
    FOR_EACH (weight, model->weights) {
        double count = 1;
        for (int axis = 0; axis < (*weight)->rank; axis++)
            count *= (double)(*weight)->shape[axis];
        if (count < SMALL)
            weight_read(arena, *weight);
    }
    model_require_complete(arena, model);
    exercise(arena, model->graph);
}

static void fuzz_pickle(Arena *arena, Bytes input) {
    StoredTensors tensors = pickle_read(arena, input, NULL);
    FOR_EACH (tensor, tensors)
        ensure(tensor->name && tensor->storage && tensor->dtype < DTYPE_COUNT &&
               tensor->geometry.rank >= 0 && tensor->geometry.rank <= MAX_RANK);
}

/* As a data set is read, a piece at a time. */
static void read_as_data(Arena *arena, const char *path) {
    ArrayFile *file = array_file_open(arena, path);
    for (int i = 0; i < file->arrays.count; i++) {
        const StoredArray *array = array_file_take(file, file->arrays.items[i].name);
        int64_t count = array ? tensor_count(&array->tensor) : 0;
        DType dtype = count && is_float(array->tensor.dtype) ? F32 : I64;
        if (count && count < SMALL)
            array_read(arena, array, 0, count, dtype, NEW_ARRAY(arena, int64_t, count));
    }
}

static void read_both_ways(Arena *arena, Bytes input, TensorList (*parse)(Arena *, Bytes)) {
    const char *path = as_file(arena, input);
    if (input.size % 2)
        read_as_data(arena, path);
    TensorList tensors = parse(arena, input);
    FOR_EACH (named, tensors)
        touch(&named->tensor);
    read_as_data(arena, path);
}

static void fuzz_numpy(Arena *arena, Bytes input) {
    if (input.data[0] == 'P') {
        read_both_ways(arena, input, npz_parse);
    } else {
        Tensor tensor = npy_parse(arena, input);
        touch(&tensor);
    }
}

static void fuzz_safetensors(Arena *arena, Bytes input) {
    read_both_ways(arena, input, safetensors_parse);
}

/* A size as SymPy writes it, or a guard as Python does, of the input x: f32[s0, s1]. */
static void fuzz_sizes(Arena *arena, Bytes input) {
    static const char *const names[] = {"s0", "s1"};
    Graph *graph = graph_create(arena);
    Importer importer = {
        .arena = arena, .scratch = arena, .graph = graph, .symbols = map_start(arena)};
    Shape shape =
        SHAPE(graph_add_symbol(graph, 1, INT64_MAX, 6), graph_add_symbol(graph, 0, 99, 3));
    for (int i = 0; i < COUNT_OF(names); i++)
        map_put(&importer.symbols, names[i], &shape.dim[i]);
    Map inputs = map_start(arena);
    map_put(&inputs, "x", graph_add_input(graph, "x", (Type){F32, 0, shape}));

    Json *text = json_of_text(arena, input.data), *guards = json_empty_array(arena);
    json_append(guards, text);
    guards_import(&importer, guards, &inputs);
    Expr size;
    sizes_read(&importer, json_pair(arena, "as_expr", json_pair(arena, "expr_str", text)), &size);
    if (graph->guards.count)
        size = graph->guards.items[0].value;
    /* Checks are left out on the strength of the bounds. */
    for (int i = 0; i < 64; i++) {
        int64_t value = expr_evaluate(size, (int64_t[]){1 + i / 8 * (i / 8), i % 8 * 14});
        ensure(expr_low(size) <= value && value <= expr_high(size));
    }
    Text printed = text_start(arena);
    expr_print(&printed, size);
    graph_parse_extent(graph, printed.chars);
}

static void fuzz_graph(Arena *arena, Bytes input) {
    exercise(arena, graph_parse(arena, input.data));
}

taper_trainer *fuzz_trainer(void) {
    static taper_trainer *trainer;
    if (trainer)
        return trainer;
    taper_model *model;
    taper_options *options;
    ensure(!taper_model_load(TEST_ROOT "/fixtures/torch-2.14.pt2", &model));
    ensure(!taper_options_create(&options) && !taper_options_set(options, "loss", "mse"));
    ensure(!taper_trainer_create(model, options, &trainer));
    taper_options_free(options);
    taper_model_free(model);
    return trainer;
}

/* With its checksum made right, as a forger would. */
static void fuzz_checkpoint(Arena *arena, Bytes input) {
    Bytes copy = {arena_copy(arena, input.data, input.size + 1, 1), input.size};
    Checkpoint checkpoint = {0};
    checkpoint.tensors = safetensors_parse_all(arena, copy, &checkpoint.properties);
    const char *sum = string_format(arena, "%010u", checkpoint_checksum(&checkpoint));
    static const char key[] = "\"checksum\":\"";
    char *digits = memmem(input.data, input.size, key, strlen(key));
    if (digits && strspn(digits + strlen(key), "0123456789") == SUM_DIGITS)
        memcpy(digits + strlen(key), sum, SUM_DIGITS);
    if (taper_trainer_resume(fuzz_trainer(), as_file(arena, input)) == TAPER_ERROR_INTERNAL)
        fail_with(ERROR_INTERNAL, "%s", taper_last_error());
}

/* A line that ends in a space gets its seal. The first entry then sets every kernel's knobs. */
static void fuzz_tuning(Arena *arena, Bytes input) {
    static const char model[] = "%0 = input \"x\" f32[2, 16, 9, 9]\n"
                                "%1 = weight \"w\" f32[24, 16, 3, 3]\n"
                                "%2 = conv(%0, %1)\n"
                                "%3 = sum(%2) axes=[3]\n"
                                "output \"y\" %3\n";
    Text sealed = text_start(arena);
    for (const char *line = input.data, *end; *line; line = end + (*end != '\0')) {
        end = strchrnul(line, '\n');
        text_add_bytes(&sealed, line, (size_t)(end - line));
        if (end > line && end[-1] == ' ')
            text_add(&sealed, "%08x", checksum_add(0, line, (size_t)(end - line - 1)));
        text_add(&sealed, "\n");
    }
    const char *target = strstr(input.data, "gfx942") ? "gfx942" : "x86-64-v4";
    TuningPlace place = {as_file(arena, (Bytes){sealed.chars, sealed.length}), NULL,
                         device_find(arena, NULL, target), 2};
    Tunings tunings = tunings_read(arena, &place, true);
    if (!tunings.entries.count)
        return;
    const Graph *graph = graph_parse(arena, model);
    Map settings = map_start(arena);
    CompileOptions options = {place.device, place.threads, .settings = &settings};
    for (int round = 0; round < 2; round++) {
        const Build *build = build_create(arena, graph, &options);
        FOR_EACH (tunable, build->tunables)
            map_put(&settings, (*tunable)->key, &tunings.entries.items[0].setting);
    }
}

static void fuzz_picture(Arena *arena, Bytes input) {
    Tensor batch = tensor_create(arena, F32, 4, (int64_t[]){1, 3, 5, 4});
    picture_store(arena, picture_decode(arena, input), &(PictureLayout){4, 5, 3, .std = {1, 1, 1}},
                  &batch, 0);
}

const FuzzTarget fuzz_targets[] = {
    {"archive", fuzz_archive},       {"pickle", fuzz_pickle},
    {"numpy", fuzz_numpy},           {"safetensors", fuzz_safetensors},
    {"sizes", fuzz_sizes},           {"graph", fuzz_graph},
    {"checkpoint", fuzz_checkpoint}, {"tuning", fuzz_tuning},
    {"picture", fuzz_picture},       {0},
};

typedef struct {
    const FuzzTarget *target;
    Arena *arena;
    Bytes input;
} Execution;

static void execute(void *argument) {
    Execution *execution = argument;
    execution->arena = arena_create(NULL);
    Bytes own = {arena_alloc(execution->arena, execution->input.size + 1, 1),
                 execution->input.size};
    if (own.size)
        memcpy(own.data, execution->input.data, own.size);
    execution->target->run(execution->arena, own);
}

bool fuzz_survives(const FuzzTarget *target, const void *data, size_t size, Error *error) {
    Execution execution = {target, NULL, {(char *)data, size}};
    attempt(execute, &execution, error);
    arena_free(execution.arena);
    return error->kind != ERROR_INTERNAL && error->kind != ERROR_TOOLCHAIN;
}
