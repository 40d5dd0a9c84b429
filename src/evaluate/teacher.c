#include "evaluate/teacher.h"

#include "evaluate/data_checks.h"
#include "passes/passes.h"
#include "program/runner.h"

/* A static export needs a program for full batches, and one for short ones. */
enum { MOST_PROGRAMS = 2 };

typedef struct {
    Arena *arena;
    Runner *runner;
} Compiled;

struct Teacher {
    Arena *arena;
    const Model *model;
    CompileOptions compile;
    bool resizes;
    int *sources; /* for each input, which of the student's it takes */
    Tensor *inputs;
    Compiled recent[MOST_PROGRAMS]; /* latest first */
};

static const char *list_inputs(Arena *arena, const Graph *graph) {
    Text text = text_start(arena);
    FOR_EACH (input, graph->inputs)
        text_add(&text, "%s'%.100s' %s", text.length ? ", " : "", input->name,
                 type_describe(arena, &input->node->type));
    return text.chars;
}

static int *match_inputs(Arena *arena, const Graph *own, const Graph *student) {
    int *sources = NEW_ARRAY(arena, int, own->inputs.count), named = 0, moved = 0;
    for (int i = 0; i < own->inputs.count; i++) {
        sources[i] = i;
        for (int j = 0; j < student->inputs.count; j++) {
            if (string_equal(own->inputs.items[i].name, student->inputs.items[j].name)) {
                sources[i] = j;
                named++;
                moved += i != j;
            }
        }
    }
    if (named < own->inputs.count && (moved || own->inputs.count != student->inputs.count))
        reject("its inputs must be the model's, by name or in order\nthe teacher takes %s\nthe "
               "model takes %s",
               list_inputs(arena, own), list_inputs(arena, student));
    return sources;
}

Teacher *teacher_create(Arena *arena, const Model *model, const Graph *student,
                        const CompileOptions *compile, bool resizes) {
    const Graph *graph = model->graph;
    Blame blame;
    blame_push(&blame, "the teacher", model->path);
    model_require_complete(arena, model);
    if (!graph->outputs.count)
        reject("it has no output");
    if (!compile->resets_state && (graph_has_state(arena, graph) || graph_draws(arena, graph)))
        unsupported("its results depend on its earlier batches; give --state reset");
    Teacher *teacher = NEW(arena, Teacher);
    *teacher = (Teacher){arena,
                         model,
                         *compile,
                         resizes,
                         match_inputs(arena, graph, student),
                         .inputs = NEW_ARRAY(arena, Tensor, graph->inputs.count)};
    teacher->compile.trains = false;
    teacher->compile.mode = MODE_EVAL;
    blame_pop(&blame);
    return teacher;
}

static void take_inputs(const Teacher *teacher, const Batch *batch) {
    for (int i = 0; i < teacher->model->graph->inputs.count; i++)
        teacher->inputs[i] = batch->inputs[teacher->sources[i]];
}

static Fit fit_teacher(Arena *arena, const Teacher *teacher) {
    const Graph *graph = teacher->model->graph;
    Blame blame;
    blame_push(&blame, "the teacher", teacher->model->path);
    require_exported_sizes(arena, graph, teacher->inputs, teacher->resizes);
    Fit fit = fit_rows(arena, graph, graph->inputs.count, teacher->inputs, false);
    blame_pop(&blame);
    return fit;
}

const Tensor *teacher_shapes(Arena *arena, const Teacher *teacher, const Batch *batch) {
    if (!teacher)
        return NULL;
    take_inputs(teacher, batch);
    Fit fit = fit_teacher(arena, teacher);
    return output_shapes(arena, fit.graph, fit.sizes);
}

static void find_program(Teacher *teacher) {
    Compiled *recent = teacher->recent;
    int count = teacher->model->graph->inputs.count;
    for (int turn = 0; turn < MOST_PROGRAMS; turn++) {
        if (recent->runner && runner_takes(recent->runner, count, teacher->inputs))
            return;
        Compiled other = recent[1];
        recent[1] = recent[0];
        recent[0] = other;
    }
    arena_free(recent[1].arena);
    recent[1] = recent[0];
    recent[0] = (Compiled){0};
    Arena *arena = recent->arena = arena_create(teacher->arena);
    recent->runner = runner_for(arena, fit_teacher(arena, teacher).graph, &teacher->compile);
}

const Tensor *teacher_run(Teacher *teacher, const Batch *batch) {
    if (!teacher)
        return NULL;
    take_inputs(teacher, batch);
    find_program(teacher);
    Blame blame;
    blame_push(&blame, "the teacher", teacher->model->path);
    const Tensor *outputs = runner_run(teacher->recent->runner, teacher->inputs);
    blame_pop(&blame);
    return outputs;
}

const Graph *teacher_graph(const Teacher *teacher) {
    return teacher && teacher->recent->runner ? runner_graph(teacher->recent->runner) : NULL;
}
