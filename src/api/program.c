#include "api/api.h"

#include "program/library.h"

const char *api_word_note(Arena *arena, const char *layer, const char *text) {
    const char *note = layer[0] ? string_format(arena, "layer '%s': %s", layer, text) : text;
    return string_printable(arena, note);
}

static void add_note(taper_program *program, const char *layer, const char *text) {
    Arena *arena = program->handle.arena;
    PUSH(arena, program->notes, api_word_note(arena, layer, text));
}

typedef struct {
    Call call;
    const taper_model *model;
    const taper_options *options;
    taper_program **result;
} Compile;

static void compile(void *argument) {
    Compile *given = argument;
    REQUIRE(given->model, "model");
    REQUIRE(given->result, "program");
    taper_program *program = api_create_handle(&given->call, sizeof *program);
    Arena *arena = program->handle.arena;
    handle_depend(&program->handle, &given->model->handle);
    program->model = given->model;
    const Model *model = given->model->model;
    const Options *read = options_for(arena, given->options, PROGRAM);
    CompileOptions options = options_to_compile(arena, read);
    Fit fit = fit_wanted_shapes(arena, read, model);
    options.sizes = fit.sizes;
    require_mode(arena, fit.graph, options.mode);
    program->is_specialized = options.sizes;
    options.writes_inputs = true;
    const Build *build = model_build(arena, model, fit.graph, &options);
    program->program = program_create(arena, build);
    FOR_EACH (note, build->graph->notes)
        add_note(program, note->layer, note->text);
    const char *cache_note = program_cache_report(program->program).note;
    if (cache_note)
        add_note(program, "", cache_note);
}

taper_status taper_program_create(const taper_model *model, const taper_options *options,
                                  taper_program **program) {
    Compile given = {{.file = model ? model->path : NULL}, model, options, program};
    taper_status status = api_call(&given.call, compile);
    if (program)
        *program = (taper_program *)given.call.created;
    return status;
}

void taper_program_free(taper_program *program) {
    handle_release(program);
}

int taper_program_note_count(const taper_program *program) {
    return program ? program->notes.count : 0;
}

const char *taper_program_note(const taper_program *program, int index) {
    return index >= 0 && index < taper_program_note_count(program) ? program->notes.items[index]
                                                                   : NULL;
}
