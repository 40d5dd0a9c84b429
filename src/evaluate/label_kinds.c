/* Labels on which the default loss would run, and teach the model something else than was meant. */
#include "evaluate/data_checks.h"

#include "base/integer.h"

/* Masked language modelling leaves a tenth of its tokens as they are, so a few prove nothing. */
enum { FEWEST_TOKENS = 4 };
enum { MOST_SAMPLES = 256, MOST_BYTES = 16 << 20 };

static bool repeats_tokens(const Loss *loss, const Tensor *input, const Tensor *labels) {
    int64_t count = tensor_count(labels), counted = 0;
    if (is_float(input->dtype) || is_float(labels->dtype) || labels->rank < 2 ||
        tensor_count(input) != count)
        return false;
    bool varies = false; /* a mask of ones is no text */
    for (int64_t i = 0; i < count; i++) {
        double label = tensor_get(labels, i), token = tensor_get(input, i);
        if (label == (double)loss->ignore_index)
            continue;
        if (label != token)
            return false;
        counted++;
        varies |= token != tensor_get(input, 0);
    }
    return varies && counted >= FEWEST_TOKENS;
}

static bool are_probabilities(const Tensor *labels, int axis) {
    return labels->rank > 1 && labels->shape[axis] > 1 && find_improbable(labels, axis) < 0;
}

void require_plain_labels(const Loss *loss, int input_count, const Tensor *inputs,
                          const Tensor *labels) {
    if (loss->kind == LOSS_MSE &&
        (are_probabilities(labels, 1) || are_probabilities(labels, labels->rank - 1)))
        reject("the labels are floats that add up to 1, as one-hot or soft labels do. Give --loss "
               "cross-entropy (the option loss) if the model gives scores for classes, or --loss "
               "mse to fit its output to them");
    for (int i = 0; loss->kind == LOSS_CROSS_ENTROPY && i < input_count; i++)
        if (repeats_tokens(loss, &inputs[i], labels))
            reject(
                "the labels are the input's own tokens. Give --loss next-token (the option loss) "
                "to shift them by one, as Hugging Face does for a causal model, or --loss "
                "cross-entropy if the model is to copy its input");
}

void require_plain_label_column(Arena *arena, const Loss *loss, const Dataset *dataset) {
    if (dataset->pictures)
        return;
    Arena *scratch = arena_create(arena);
    int64_t bytes = 1;
    FOR_EACH (column, dataset->columns)
        bytes += tensor_bytes(&column->sample);
    int64_t rows = min_int(dataset->count, min_int(MOST_SAMPLES, ceil_div(MOST_BYTES, bytes)));
    Tensor *columns = dataset_shapes(scratch, dataset, rows);
    for (Tensor *column = columns; column < columns + dataset->columns.count; column++)
        *column = tensor_create(scratch, column->dtype, column->rank, column->shape);
    for (int64_t row = 0; row < rows; row++)
        dataset_read(scratch, dataset, row, (Augmentation){0}, 0, columns, row);
    Blame blame;
    blame_push(&blame, NULL, dataset->path);
    require_plain_labels(loss, dataset->input_count, columns, &columns[dataset->input_count]);
    blame_pop(&blame);
    arena_free(scratch);
}
