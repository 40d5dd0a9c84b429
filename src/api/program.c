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

static Methods fit_methods(Arena *arena, const taper_model *model, const Options *options) {
    if (model->methods.each.count > 1) {
        if (options->input_shapes.count || options->resize)
            reject("the options 'input_shapes' and 'resize' are for one model, and there are %d",
                   model->methods.each.count);
        return model->methods;
    }
    Fit fit = fit_wanted_shapes(arena, options, model->model);
    Methods methods = method_alone(arena, model->model, fit.graph);
    methods.each.items[0].sizes = fit.sizes;
    return methods;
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
    const Options *read = options_for(arena, given->options, PROGRAM);
    CompileOptions options = options_to_compile(arena, read);
    options.writes_inputs = true;
    Methods methods = fit_methods(arena, given->model, read);
    methods_require_mode(arena, &methods, options.mode);
    program->is_specialized = methods.each.items[0].sizes;
    Builds builds = model_build_all(arena, &methods, &options);
    program->programs = programs_create(arena, &methods, builds);
    bool told_of_cache = false;
    for (int i = 0; i < builds.count; i++) {
        FOR_EACH (note, builds.items[i]->graph->notes)
            add_note(program, note->layer, note->text);
        const char *cache_note = program_cache_report(program->programs[i]).note;
        if (cache_note && !told_of_cache)
            add_note(program, "", cache_note);
        told_of_cache |= cache_note != NULL;
    }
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

DLDevice taper_program_device(const taper_program *program) {
    const Device *device = program ? program_device(program->programs[0]) : NULL;
    if (!device || !device->driver || !device->driver->calls->fence)
        return (DLDevice){kDLCPU, 0};
    return (DLDevice){device->dialect == DIALECT_CUDA ? kDLCUDA : kDLROCM, device->driver->number};
}

int taper_program_note_count(const taper_program *program) {
    return program ? program->notes.count : 0;
}

const char *taper_program_note(const taper_program *program, int index) {
    return index >= 0 && index < taper_program_note_count(program) ? program->notes.items[index]
                                                                   : NULL;
}
