#include "data/matching.h"

#include "base/text.h"
#include "data/array_file.h"

#include <ctype.h>
#include <math.h>
#include <string.h>
#include <strings.h>

enum { NAMES_LISTED = 12 };

const char *list_arrays_named(Arena *arena, StoredArrays arrays, const bool *skipped) {
    Text text = text_start(arena);
    int listed = 0;
    for (int i = 0; i < arrays.count; i++)
        if (!(skipped && skipped[i]) && listed++ < NAMES_LISTED)
            text_add(&text, "%s'%.100s'", text.length ? ", " : "", arrays.items[i].name);
    text_add(&text, "%s", listed > NAMES_LISTED ? ", ..." : "");
    return text.chars;
}

const StoredArray *match_array(Arena *arena, const Graph *graph, int input, StoredArrays arrays) {
    const char *name = graph->inputs.items[input].name;
    bool alone = graph->inputs.count == 1;
    /* Beside other arrays `y` is the labels, even if the model's only input has that name. */
    const char *choices[] = {alone && string_equal(name, "y") ? NULL : name, alone ? "x" : NULL,
                             string_format(arena, "arr_%d", input),
                             alone && arrays.count == 1 ? arrays.items[0].name : NULL};
    for (int i = 0; i < COUNT_OF(choices); i++)
        FOR_EACH (array, arrays)
            if (choices[i] && string_equal(array->name, choices[i]))
                return array;
    reject("it has no array for the input '%.300s'%s; it holds %s", name,
           alone && !string_equal(name, "x") ? ", by that name or as 'x'" : "",
           arrays.count ? list_arrays_named(arena, arrays, NULL) : "none");
}

const char *match_dtype(Arena *arena, const Port *input, const StoredArray *array) {
    DType dtype = dtype_of(input->node);
    const char *described = array_describe(arena, array);
    const char *subject = array->name ? string_format(arena, "'%.300s'", array->name) : "it";
    /* Pixels, say, would need the scaling that only the user knows. */
    if (is_float(dtype) != is_float(array->tensor.dtype))
        reject("%s is %s, and the input '%.300s' is %s; convert it%s", subject, described,
               input->name, type_describe(arena, &input->node->type),
               is_float(dtype) ? ", and scale it as the model expects" : "");
    if (dtype == array->tensor.dtype && !array->is_unsigned)
        return NULL;
    return string_format(arena, "%s is %s, and is read as %s", subject, described,
                         dtype_info[dtype].name);
}

Tensor match_number(Arena *arena, const Port *input, const StoredArray *array) {
    if (is_float(array->tensor.dtype) || tensor_count(&array->tensor) != 1)
        reject("the input '%.300s' is a Python int, so it takes one integer, and not %s",
               input->name, array_describe(arena, array));
    int64_t value = *(const int64_t *)array_as(arena, array, I64).data;
    if (value < 0)
        reject("the input '%.300s' is a dynamic int, which may not be negative", input->name);
    return tensor_create(arena, I64, 2, (int64_t[]){value, 0});
}

const Constant *match_constant(const Graph *graph, const char *name) {
    FOR_EACH (constant, graph->constants)
        if (string_equal(constant->name, name))
            return constant;
    return NULL;
}

void require_constant(Arena *arena, const Constant *constant, const StoredArray *array) {
    const char *text = constant->value;
    bool is_true = string_equal(text, "true");
    char *end = NULL;
    double wanted = is_true || string_equal(text, "false") ? is_true : string_to_real(text, &end);
    bool is_same = !end || !*end;
    /* An array of float32 can come no closer to 0.1 than this. */
    if (is_float(array->tensor.dtype))
        wanted = scalar_convert((Scalar){.real = wanted}, F64, array->tensor.dtype).real;
    Tensor given = is_same ? array_as(arena, array, array->tensor.dtype) : array->tensor;
    for (int64_t i = 0, count = tensor_count(&given); is_same && i < count; i++)
        is_same =
            tensor_get(&given, i) == wanted || (isnan(tensor_get(&given, i)) && isnan(wanted));
    if (!is_same)
        reject("the export has fixed the argument '%.300s' at %.100s, and the array of that name "
               "differs; export the model again with that value, or with a tensor there",
               constant->name, string_equal(text, "null") ? "None" : text);
}

static const char *stem_of(Arena *arena, const char *path) {
    const char *slash = strrchr(path, '/'), *stem = slash ? slash + 1 : path;
    const char *dot = strrchr(stem, '.');
    return string_format(arena, "%.*s", (int)(dot ? (size_t)(dot - stem) : strlen(stem)), stem);
}

/* The input that the file is named after, or -1. Case counts only between inputs. */
static int input_named_by(const Graph *graph, const char *stem) {
    int found = -1;
    for (int i = 0; i < graph->inputs.count; i++) {
        const char *name = graph->inputs.items[i].name;
        if (string_equal(name, stem))
            return i;
        found = strcasecmp(name, stem) == 0 ? i : found;
    }
    return found;
}

static bool has_word(const char *stem, const char *word) {
    size_t length = strlen(word);
    for (const char *at = stem; *at; at++)
        if (strncasecmp(at, word, length) == 0 && (at == stem || !isalpha((unsigned char)at[-1])) &&
            !isalpha((unsigned char)at[length]))
            return true;
    return false;
}

/* The input that a name such as val_mask or mask_3 speaks of: -1 unless it is one alone. */
static int input_mentioned_by(const Graph *graph, const char *stem) {
    int found = -1, count = 0;
    for (int i = 0; i < graph->inputs.count; i++)
        if (has_word(stem, graph->inputs.items[i].name) && !count++)
            found = i;
    return count == 1 ? found : -1;
}

const int *match_files(Arena *arena, const Graph *graph, const char *const *paths) {
    int count = graph->inputs.count, claimed = 0;
    int *named = NEW_ARRAY(arena, int, count), *claims = NEW_ARRAY(arena, int, count);
    for (int i = 0; i < count; i++) {
        const char *stem = stem_of(arena, paths[i]);
        int exact = input_named_by(graph, stem);
        named[i] = exact >= 0 ? exact : input_mentioned_by(graph, stem);
        /* A mention may be chance, so it can refuse an order but not change one. */
        if (named[i] >= 0 && !claims[named[i]]++)
            claimed += exact >= 0;
    }
    int *files = NEW_ARRAY(arena, int, count);
    for (int i = 0; i < count; i++) {
        int input = claimed == count ? named[i] : i;
        /* A name that several files have, as left/x.npy and right/x.npy do, tells nothing. */
        if (named[i] >= 0 && named[i] != input && claims[named[i]] == 1)
            reject("%s is named after the input '%.300s', but is given in the place of '%.300s'; "
                   "reorder the files, or name each after its input",
                   paths[i], graph->inputs.items[named[i]].name, graph->inputs.items[i].name);
        files[input] = i;
    }
    return files;
}
