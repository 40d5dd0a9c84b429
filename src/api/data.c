/* A caller's arrays and batches, as workflows, trainers and quantizers read them. */
#include "api/api.h"

/* Unsigned integers beyond a byte are read as the signed ones of their width, as in a file. */
static StoredArray view_array(const char *name, DLTensor given) {
    bool is_unsigned = given.dtype.code == kDLUInt && given.dtype.bits > 8;
    given.dtype.code = is_unsigned ? kDLInt : given.dtype.code;
    Blame blame;
    blame_push(&blame, "array", name);
    StoredArray array = {name, dlpack_view(&given), .is_unsigned = is_unsigned};
    blame_pop(&blame);
    return array;
}

StoredArrays view_arrays(Arena *arena, const taper_arrays *given) {
    if (given->count < 1)
        reject("there is no array");
    REQUIRE(given->tensors, "tensors");
    StoredArrays arrays = {0};
    for (int i = 0; i < given->count; i++) {
        const char *name = given->names && given->names[i] ? string_copy(arena, given->names[i])
                                                           : string_format(arena, "arr_%d", i);
        PUSH(arena, arrays, view_array(name, given->tensors[i]));
    }
    return arrays;
}

static int require_success(int result) {
    if (result < 0)
        fail_with(ERROR_STOPPED, "stopped, since a batch could not be had");
    return result;
}

static void start(void *context, int64_t epoch) {
    const taper_batches *batches = context;
    if (batches->start)
        require_success(batches->start(batches->context, epoch));
}

static bool next(void *context, Arena *arena, StoredArrays *arrays) {
    const taper_batches *batches = context;
    taper_arrays batch = {0};
    if (!require_success(batches->next(batches->context, &batch)))
        return false;
    *arrays = view_arrays(arena, &batch);
    return true;
}

const BatchReader *view_batches(Arena *arena, const taper_batches *given) {
    REQUIRE(given->next, "next");
    if (given->count < 0 || given->count > MAX_ELEMENTS)
        reject("the count of batches is out of range; 0 stands for an unknown one");
    BatchReader *reader = NEW(arena, BatchReader);
    *reader = (BatchReader){arena_copy(arena, given, 1, sizeof *given), given->count,
                            given->start != NULL, start, next};
    return reader;
}

Batch view_batch(Call *call, const taper_model *model, Admission *admission, const DLTensor *inputs,
                 int input_count, const DLTensor *labels, int label_count) {
    const Graph *graph = model->model->graph;
    if (input_count != graph->inputs.count)
        reject("expected %d inputs, got %d", graph->inputs.count, input_count);
    Arena *scratch = api_scratch(call);
    label_count = labels ? label_count : 0;
    Tensor *columns = NEW_ARRAY(scratch, Tensor, input_count + label_count);
    for (int i = 0; i < input_count + label_count; i++) {
        bool is_input = i < input_count;
        if (is_input)
            REQUIRE(inputs, "inputs");
        Blame blame;
        blame_push(&blame, is_input ? "input" : NULL,
                   is_input ? model->inputs[i].name : "the labels");
        columns[i] = dlpack_view(is_input ? &inputs[i] : &labels[i - input_count]);
        blame_pop(&blame);
    }
    /* Batches come one by one, so a short one is known by its coming after a full one. */
    if (!admission->has_begun)
        require_sizes(scratch, graph, input_count, columns, admission->resizes);
    else if (!admission->resizes)
        require_exported_sizes(scratch, graph, columns, false);
    admission->has_begun = true;
    return (Batch){input_count, label_count, columns, .targets = columns + input_count};
}
