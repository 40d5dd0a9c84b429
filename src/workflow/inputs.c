#include "workflow/inputs.h"

#include "data/array_file.h"
#include "data/arrays.h"
#include "data/format.h"
#include "data/matching.h"
#include "graph/signature.h"
#include "workflow/pictures.h"

enum { NAMES_LISTED = 12 };

typedef struct {
    const Job *job;
    const Graph *graph;
    Inputs inputs;
    const char **paths; /* the file that each input came from */
    bool saw_picture;
} Loader;

static _Noreturn void reject_count(const Loader *loader) {
    Arena *arena = loader->job->arena;
    const Graph *graph = loader->graph;
    Text wanted = text_start(arena);
    for (int i = 0; i < graph->inputs.count && i < NAMES_LISTED; i++)
        text_add(&wanted, "%s'%.100s' %s", i ? ", " : " (",
                 string_printable(arena, graph->inputs.items[i].name),
                 type_describe(arena, &graph->inputs.items[i].node->type));
    if (graph->inputs.count)
        text_add(&wanted, "%s)", graph->inputs.count > NAMES_LISTED ? ", ..." : "");
    int given = loader->job->options.inputs.count;
    const char *fixed_note =
        graph->constants.count && given > graph->inputs.count
            ? string_format(arena, "; the export has fixed the argument '%.100s'",
                            graph->constants.items[0].name)
            : "";
    reject("it takes %d input%s%s, and %d file%s given%s", graph->inputs.count,
           plural(graph->inputs.count), wanted.chars, given, given == 1 ? " was" : "s were",
           fixed_note);
}

static void take_array(Loader *loader, int index, const char *path, const StoredArray *array) {
    Arena *arena = loader->job->arena;
    const Port *input = &loader->graph->inputs.items[index];
    loader->paths[index] = path;
    if (input_is_number(input->node)) {
        loader->inputs.tensors[index] = match_number(arena, input, array);
        return;
    }
    const char *note = match_dtype(arena, input, array);
    loader->inputs.tensors[index] =
        note ? array_as(arena, array, dtype_of(input->node)) : array->tensor;
    if (note)
        job_note(loader->job, "%s: %s", path, note);
}

static void take_arrays(Loader *loader, const char *path, StoredArrays arrays) {
    Arena *arena = loader->job->arena;
    bool *used = NEW_ARRAY(arena, bool, arrays.count);
    for (int i = 0; i < loader->graph->inputs.count; i++) {
        const StoredArray *array = match_array(arena, loader->graph, i, arrays);
        take_array(loader, i, path, array);
        used[array - arrays.items] = true;
    }
    for (int i = 0; i < arrays.count; i++) {
        const Constant *constant = match_constant(loader->graph, arrays.items[i].name);
        if (constant && !used[i])
            require_constant(arena, constant, &arrays.items[i]);
        used[i] |= constant != NULL;
    }
    const char *unused = list_arrays_named(arena, arrays, used);
    if (unused[0])
        job_note(loader->job, "%s: the model has no input for %s", path, unused);
}

static void take_by_name(Loader *loader, const char *path, TensorList tensors) {
    StoredArrays arrays = {0};
    FOR_EACH (named, tensors)
        PUSH(loader->job->arena, arrays,
             (StoredArray){.name = named->name, .tensor = named->tensor});
    take_arrays(loader, path, arrays);
}

static void take_picture(Loader *loader, int index, Picture picture) {
    const Job *job = loader->job;
    Inputs *inputs = &loader->inputs;
    PictureSlots slots = pictures_plan(job, &loader->graph->inputs.items[index]);
    inputs->tensors[index] = slots.tensor;
    loader->saw_picture = true;
    pictures_fill(job->arena, picture, &slots.layout, &slots.tensor, 0, slots.batch);
    if (loader->graph->inputs.count == 1) {
        inputs->picture_count = job->workflow == WORKFLOW_run ? job->options.inputs.count : 1;
        inputs->batch = slots.batch;
        inputs->layout = slots.layout;
    }
}

/* Returns whether the file held all the inputs, by name. */
static bool load_file(Loader *loader, int index, const char *path) {
    const Job *job = loader->job;
    Arena *file = arena_create(job->arena); /* stays only if tensors point into it */
    Bytes bytes = file_read(file, path);
    FileFormat format = format_of(bytes);
    bool by_name = format == FORMAT_NPZ || format == FORMAT_SAFETENSORS;
    if (!by_name && format != FORMAT_UNKNOWN && !loader->graph->inputs.count)
        reject_count(loader);
    Blame blame;
    blame_push(&blame, NULL, path);
    if (by_name && job->options.inputs.count > 1)
        reject("a file that holds inputs by name must be the only one");
    loader->paths[index] = path;
    switch (format) {
    case FORMAT_NPY:
        take_array(loader, index, path, &(StoredArray){.tensor = npy_parse(file, bytes)});
        break;
    case FORMAT_SAFETENSORS: take_by_name(loader, path, safetensors_parse(file, bytes)); break;
    case FORMAT_NPZ:
        take_by_name(loader, path, npz_parse(job->arena, bytes));
        arena_free(file);
        break;
    case FORMAT_UNKNOWN:
        reject("it is %s", bytes.size
                               ? "not a .npy, .npz or .safetensors file, nor a " PICTURE_FORMATS
                                 " picture"
                               : "empty");
    default: take_picture(loader, index, picture_decode(file, bytes)); arena_free(file);
    }
    blame_pop(&blame);
    return by_name;
}

/* Fills the batch from `slot` on, with the pictures from `first + slot` on. */
static void load_pictures(const Job *job, const Inputs *inputs, int64_t first, int64_t slot) {
    for (; slot < inputs->batch && first + slot < inputs->picture_count; slot++) {
        const char *path = job->options.inputs.items[first + slot];
        Arena *file = arena_create(job->arena);
        Bytes bytes = file_read(file, path);
        Blame blame;
        blame_push(&blame, NULL, path);
        bool last = first + slot + 1 == inputs->picture_count;
        pictures_fill(file, picture_decode(file, bytes), &inputs->layout, inputs->tensors, slot,
                      last ? inputs->batch : slot + 1);
        blame_pop(&blame);
        arena_free(file);
    }
}

void inputs_load_batch(const Job *job, const Inputs *inputs, int64_t first) {
    load_pictures(job, inputs, first, 0);
}

static void load_one_each(Loader *loader) {
    const Job *job = loader->job;
    const Graph *graph = loader->graph;
    const char *const *paths = job->options.inputs.items;
    const int *files = match_files(job->arena, graph, paths);
    for (int i = 0; i < graph->inputs.count; i++) {
        load_file(loader, i, paths[files[i]]);
        if (files[i] != i)
            job_note(job, "%s is the input '%s', by its name", paths[files[i]],
                     graph->inputs.items[i].name);
    }
}

static void load_files(Loader *loader) {
    const Options *options = &loader->job->options;
    int wanted = loader->graph->inputs.count, given = options->inputs.count;
    if (options->example.name) {
        Blame blame;
        blame_push(&blame, NULL, options->example.name);
        take_arrays(loader, options->example.name, options->example.arrays);
        blame_pop(&blame);
        return;
    }
    if (given == wanted && wanted > 1) {
        load_one_each(loader);
        return;
    }
    if (given && load_file(loader, 0, options->inputs.items[0]))
        return;
    if (given != (loader->inputs.picture_count ? loader->inputs.picture_count : wanted))
        reject_count(loader);
    load_pictures(loader->job, &loader->inputs, 0, 1);
}

static bool plainly_fits(const Tensor *tensor, const Type *type) {
    bool fits = tensor->dtype == type->dtype && tensor->rank == type->shape.rank;
    for (int i = 0; fits && i < tensor->rank; i++) {
        Expr extent = type->shape.dim[i];
        fits = expr_low(extent) <= tensor->shape[i] && tensor->shape[i] <= expr_high(extent);
    }
    return fits;
}

/* The file to name if the inputs are refused; or all of them, where none is wrong by itself. */
static const char *suspect_files(const Loader *loader) {
    Text all = text_start(loader->job->arena);
    for (int i = 0; i < loader->graph->inputs.count; i++) {
        if (!plainly_fits(&loader->inputs.tensors[i], &loader->graph->inputs.items[i].node->type))
            return loader->paths[i];
        if (!i || loader->paths[i] != loader->paths[i - 1])
            text_add(&all, "%s%s", i ? ", " : "", loader->paths[i]);
    }
    return all.chars;
}

static bool divides_integers(const Graph *graph) {
    FOR_EACH (each, graph->nodes) {
        const Node *node = *each;
        if ((node->op == OP_div || node->op == OP_fmod) && !is_float(dtype_of(node)))
            return true;
    }
    return false;
}

/* Floats lie in [-1, 1). Integers are 0 or 1, which are valid as indices and as masks. */
Tensor *inputs_make_up(Arena *arena, const Graph *graph) {
    Tensor *tensors = NEW_ARRAY(arena, Tensor, graph->inputs.count);
    uint64_t state = 1;
    bool only_ones = divides_integers(graph);
    for (int i = 0; i < graph->inputs.count; i++) {
        Tensor type = type_resolve(&graph->inputs.items[i].node->type, NULL);
        tensors[i] = tensor_create(arena, type.dtype, type.rank, type.shape);
        for (int64_t at = 0, count = tensor_count(&type); at < count; at++) {
            state = state * 6364136223846793005U + 1442695040888963407U; /* Knuth's generator */
            double real = (double)(state >> 40) * 0x1p-23 - 1;
            tensor_set(&tensors[i], at, is_float(type.dtype) ? real : only_ones || !at || real < 0);
        }
    }
    return tensors;
}

Inputs inputs_load(const Job *job) {
    const Graph *graph = job->model->graph;
    Arena *arena = job->arena;
    Loader loader = {job, graph, .paths = NEW_ARRAY(arena, const char *, graph->inputs.count + 1)};
    Inputs *inputs = &loader.inputs;
    inputs->graph = graph;
    inputs->tensors = NEW_ARRAY(arena, Tensor, graph->inputs.count);
    inputs->sizes = example_sizes(arena, graph);
    if (job->options.inputs.count || job->options.example.name || job->workflow == WORKFLOW_run) {
        load_files(&loader);
        Blame blame;
        blame_push(&blame, NULL, suspect_files(&loader));
        Fit fit =
            fit_model(arena, job->model, graph->inputs.count, inputs->tensors, job->options.resize);
        blame_pop(&blame);
        inputs->graph = fit.graph;
        inputs->sizes = fit.sizes;
    } else {
        inputs->tensors = inputs_make_up(arena, graph);
        inputs->graph = graph_without_assertions(arena, graph);
        if (graph->inputs.count)
            job_note(job, "no input was given, so made-up ones of the example's sizes are used");
    }
    Preprocessing given = preprocessing(&job->options);
    const char *flag = preprocess_flag(&given);
    if (flag && !loader.saw_picture)
        reject("%s applies to pictures, and no input is one; arrays are taken as they are", flag);
    return *inputs;
}
