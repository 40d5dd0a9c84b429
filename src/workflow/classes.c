#include "workflow/classes.h"

#include "base/integer.h"
#include "data/labels.h"
#include "graph/counts.h"
#include "graph/signature.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { DEFAULT_TOP = 5 };

typedef struct {
    int64_t index;
    double score, probability;
} Class;

int64_t class_count(const Tensor *scores) {
    if (!is_float(scores->dtype) || !scores->rank)
        return 0;
    for (int i = 2; i < scores->rank; i++)
        if (scores->shape[i] != 1)
            return 0;
    int64_t classes = scores->shape[scores->rank > 1];
    return classes > 1 ? classes : 0;
}

int64_t class_count_of(const Graph *graph, const Tensor *scores) {
    bool are_scores = graph->outputs.count && !is_sized_by_data(graph->outputs.items->node);
    return are_scores ? class_count(scores) : 0;
}

const char **classes_read_labels(const Job *job, int64_t classes) {
    Bytes bytes = file_read(job->arena, job->options.labels);
    Blame blame;
    blame_push(&blame, NULL, job->options.labels);
    const char **labels = labels_parse(job->arena, bytes, classes);
    blame_pop(&blame);
    return labels;
}

Ranking classes_plan(const Job *job, const Graph *graph, const Inputs *inputs) {
    const Options *options = &job->options;
    bool asked = options->top || options->labels;
    if (!asked && !inputs->picture_count)
        return (Ranking){0};
    Tensor scores = {0};
    if (graph->outputs.count)
        scores = type_resolve(&graph->outputs.items[0].node->type, inputs->sizes);
    Ranking ranking = {.classes = class_count_of(graph, &scores)};
    if (asked && scores.rank && is_sized_by_data(graph->outputs.items->node))
        reject("--top and --labels rank classes, and the size of the model's first output depends "
               "on data");
    if (asked && !ranking.classes)
        reject("--top and --labels need a first output of floats in [rows, classes], with two "
               "classes or more, and the model gives %s",
               graph->outputs.count ? tensor_describe(job->arena, &scores) : "none");
    ranking.top = (int)min_int(options->top ? options->top : DEFAULT_TOP, ranking.classes);
    if (options->labels)
        ranking.labels = classes_read_labels(job, ranking.classes);
    else if (job->model->metadata.class_count == ranking.classes)
        ranking.labels = job->model->metadata.class_names;
    return ranking;
}

/* Greatest first. NaN is greater than all, as in torch.topk, and ties keep their order. */
static int compare_classes(const void *left, const void *right) {
    const Class *a = left, *b = right;
    if (!isnan(a->score) != !isnan(b->score))
        return isnan(a->score) ? -1 : 1;
    int order = (a->score < b->score) - (a->score > b->score);
    return order ? order : (a->index > b->index) - (a->index < b->index);
}

static void rank_row(const Tensor *scores, int64_t row, int64_t count, Class *classes) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        double score = tensor_get(scores, row * count + i);
        classes[i] = (Class){i, score, score};
        sum += score;
    }
    qsort(classes, (size_t)count, sizeof *classes, compare_classes);
    double rounding = is_half(scores->dtype) ? 1e-2 : 1e-4;
    if (classes[count - 1].score >= 0 && fabs(sum - 1) <= rounding)
        return; /* already a distribution */
    sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += classes[i].probability = exp(classes[i].score - classes[0].score);
    for (int64_t i = 0; i < count; i++)
        classes[i].probability /= sum;
}

static void report_json(Text *json, const Ranking *ranking, const char *file, const Class *top) {
    json_open(json, NULL, '{');
    json_add_string(json, "file", file);
    json_open(json, "classes", '[');
    for (const Class *class = top; class < top + ranking->top; class ++) {
        json_open(json, NULL, '{');
        json_add_integer(json, "index", class->index);
        json_add_string(json, "label", ranking->labels ? ranking->labels[class->index] : NULL);
        json_add_real(json, "probability", class->probability);
        json_add_real(json, "score", class->score);
        json_close(json, '}');
    }
    json_close(json, ']');
    json_close(json, '}');
}

static void report_text(Text *text, const Ranking *ranking, const char *title, const Class *top) {
    Table table = {text->arena, .alignments = "rll"};
    for (const Class *class = top; class < top + ranking->top; class ++) {
        table_add(&table, "%6.2f%%", 100 * class->probability);
        table_add(&table, "class %" PRId64, class->index);
        table_add(&table, "%s", ranking->labels ? ranking->labels[class->index] : "");
    }
    text_add(text, "\n%s\n", string_printable(text->arena, title));
    table_print(text, &table, 2);
}

void classes_report(Job *job, const Ranking *ranking, const Inputs *inputs, const Tensor *scores) {
    if (!ranking->top)
        return;
    int64_t rows = tensor_count(scores) / ranking->classes;
    bool by_file = inputs->picture_count && rows % inputs->picture_count == 0;
    Class *classes = NEW_ARRAY(job->arena, Class, ranking->classes);
    json_open(&job->json, "top", '[');
    for (int64_t row = 0; row < rows; row++) {
        const char *file =
            by_file ? job->options.inputs.items[row / (rows / inputs->picture_count)] : NULL;
        rank_row(scores, row, ranking->classes, classes);
        report_json(&job->json, ranking, file, classes);
        report_text(&job->text, ranking,
                    file ? file : string_format(job->arena, "row %" PRId64, row), classes);
    }
    json_close(&job->json, ']');
}
