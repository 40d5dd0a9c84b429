#include "standalone/writer.h"

#include "passes/fit.h"
#include "passes/passes.h"
#include "program/manifest.h"

#include <string.h>
#include <strings.h>

enum { LONGEST_NAME = 64 };

static const char default_name[] = "model";

void standalone_check_name(const char *name) {
    if (!manifest_is_name(name) || strlen(name) > LONGEST_NAME)
        reject("the name '%.100s' cannot start C names: it must be a letter and then up to %d "
               "letters, digits and underscores",
               name, LONGEST_NAME - 1);
    if (strcasecmp(name, "taper") == 0)
        reject("the name '%s' is taken by taper's own library", name);
}

static void check_targets(const DeviceList *targets) {
    const Device *first = targets->items[0];
    FOR_EACH (target, *targets) {
        if ((*target)->gpu)
            unsupported("a standalone library is for CPU targets, and %s is not one",
                        (*target)->target);
        if ((*target)->architecture != first->architecture)
            reject("one library cannot hold both %s and %s, whose processors differ in kind",
                   first->target, (*target)->target);
    }
}

static const Build *build_for(const Writer *writer, const Graph *graph, const Device *device) {
    CompileOptions options = writer->options->compile;
    options.device = device;
    options.writes_inputs = true;
    return build_create(writer->arena, graph, &options);
}

static bool have_same_kernels(const Build *a, const Build *b) {
    bool same = a->sources.count == b->sources.count;
    for (int i = 0; same && i < a->sources.count; i++)
        same = string_equal(a->sources.items[i], b->sources.items[i]);
    return same;
}

static bool is_asked_for(const Writer *writer, const Device *device) {
    FOR_EACH (target, writer->options->targets)
        if ((*target)->place == device->place)
            return true;
    return false;
}

/* A target's companion comes along unasked, if the model has any use for its instructions. */
static void build_targets(Writer *writer, const Graph *graph) {
    Arena *arena = writer->arena;
    FOR_EACH (target, writer->options->targets) {
        const Build *build = build_for(writer, graph, *target);
        const char *name = (*target)->companion;
        const Device *companion = name ? device_of_target(arena, name) : NULL;
        if (companion && !is_asked_for(writer, companion)) {
            const Build *better = build_for(writer, graph, companion);
            if (!have_same_kernels(build, better))
                PUSH(arena, writer->result.builds, better);
        }
        PUSH(arena, writer->result.builds, build);
    }
}

/* Whatever the name, the header and libraries are found under the default one too. */
static void list_files(Writer *writer) {
    static const char *const named[][2] = {{"", ".h"}, {"lib", ".so"}, {"lib", ".a"}};
    static const char *const others[] = {"example.c", "Makefile", "src", MANIFEST_FILE};
    Arena *arena = writer->arena;
    const char *name = writer->options->name;
    for (int i = 0; i < COUNT_OF(named); i++) {
        const char *file = string_format(arena, "%s%s%s", named[i][0], name, named[i][1]);
        const char *link = string_format(arena, "%s%s%s", named[i][0], default_name, named[i][1]);
        PUSH(arena, writer->result.files, file);
        if (string_equal(file, link))
            continue;
        PUSH(arena, writer->result.files, link);
        writer_add_link(writer, link, file);
    }
    if (!writer->result.embeds)
        PUSH(arena, writer->result.files, writer->weights_path);
    for (int i = 0; i < COUNT_OF(others); i++)
        PUSH(arena, writer->result.files, others[i]);
}

/* Only `taper run` fills up a folder's batch, and only with pictures. */
static bool mixes_pictures(Arena *arena, const Graph *graph, Mode mode) {
    const Node *input = graph->inputs.count == 1 ? graph->inputs.items[0].node : NULL;
    if (!input || rank_of(input) != 4 || expr_hint(extent_of(input, 0)) < 2)
        return false;
    return !mode_keeps_rows_apart(arena, graph, example_sizes(arena, graph), mode);
}

static void write_manifest(Writer *writer, const Model *model) {
    Arena *arena = writer->arena;
    const CompileOptions *compile = &writer->options->compile;
    const Graph *graph = writer->result.builds.items[0]->graph;
    Manifest manifest = {.name = writer->options->name,
                         .weights = writer->result.embeds ? NULL : writer->weights_path,
                         .autocast = compile->autocast,
                         .mode = compile->mode ? compile->mode : MODE_EVAL,
                         .seed = compile->seed,
                         .graph = (Graph *)graph,
                         .has_state = graph_has_state(arena, graph),
                         .mixes_rows = mixes_pictures(arena, model->graph, compile->mode),
                         .metadata = model->metadata};
    FOR_EACH (build, writer->result.builds)
        PUSH(arena, manifest.targets,
             (ManifestTarget){(*build)->options.device->target, (*build)->weight_bytes,
                              (*build)->arena_bytes});
    FOR_EACH (file, writer->result.files)
        PUSH(arena, manifest.files, *file);
    writer_add(writer, MANIFEST_FILE, manifest_print(arena, &manifest));
}

Standalone standalone_write(Arena *arena, const Model *model, const StandaloneOptions *options) {
    standalone_check_name(options->name);
    check_targets(&options->targets);
    toolchain_command_for(arena, options->targets.items[0]); /* fails before any work is done */
    Writer writer = {arena, options, .stored = map_start(arena)};
    build_targets(&writer, model->graph);
    writer_open(&writer);
    write_weights(&writer);
    list_files(&writer);
    writer_check_room(&writer);
    for (int i = 0; i < writer.result.builds.count; i++)
        write_variant(&writer, i);
    write_bundle(&writer);
    write_shipped_files(&writer);
    write_makefile(&writer);
    write_manifest(&writer, model);
    link_libraries(&writer);
    writer_close(&writer);
    return writer.result;
}
