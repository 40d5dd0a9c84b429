#include "standalone/writer.h"

#include "base/integer.h"
#include "compile/loans.h"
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

static Builds build_for(const Writer *writer, const Device *device) {
    CompileOptions options = writer->options->compile;
    options.device = device;
    options.writes_inputs = true;
    return methods_build(writer->arena, writer->methods, &options);
}

static bool have_same_kernels(Builds first, Builds second) {
    bool same = true;
    for (int method = 0; same && method < first.count; method++) {
        const Build *a = first.items[method], *b = second.items[method];
        same = a->sources.count == b->sources.count;
        for (int i = 0; same && i < a->sources.count; i++)
            same = string_equal(a->sources.items[i], b->sources.items[i]);
    }
    return same;
}

static bool is_asked_for(const Writer *writer, const Device *device) {
    FOR_EACH (target, writer->options->targets)
        if ((*target)->place == device->place)
            return true;
    return false;
}

/* A target's companion comes along unasked, if the model has any use for its instructions. */
static void build_targets(Writer *writer) {
    Arena *arena = writer->arena;
    FOR_EACH (target, writer->options->targets) {
        Builds builds = build_for(writer, *target);
        const char *name = (*target)->companion;
        const Device *companion = name ? device_of_target(arena, name) : NULL;
        if (companion && !is_asked_for(writer, companion)) {
            Builds better = build_for(writer, companion);
            if (!have_same_kernels(builds, better))
                PUSH(arena, writer->result.variants, better);
        }
        PUSH(arena, writer->result.variants, builds);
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

static ManifestTarget describe_target(const Builds *variant) {
    ManifestTarget target = {.name = variant_device(variant)->target};
    FOR_EACH (build, *variant) {
        target.weight_bytes += (*build)->weight_bytes;
        target.arena_bytes = max_int(target.arena_bytes, (*build)->arena_bytes);
    }
    return target;
}

static void write_manifest(Writer *writer) {
    Arena *arena = writer->arena;
    const CompileOptions *compile = &writer->options->compile;
    Manifest manifest = {.name = writer->options->name,
                         .weights = writer->result.embeds ? NULL : writer->weights_path,
                         .autocast = compile->autocast,
                         .mode = compile->mode ? compile->mode : MODE_EVAL,
                         .seed = compile->seed,
                         .metadata = writer->methods->each.items[0].model->metadata};
    FOR_EACH (variant, writer->result.variants)
        PUSH(arena, manifest.targets, describe_target(variant));
    FOR_EACH (method, writer->methods->each)
        manifest.draws |= graph_draws(arena, method->graph);
    FOR_EACH (file, writer->result.files)
        PUSH(arena, manifest.files, *file);
    Manifests manifests = {0};
    FOR_EACH (method, writer->methods->each) {
        manifest.method = method->model->name;
        manifest.graph = (Graph *)writer_graph(writer, manifests.count);
        manifest.has_state = method->shares_state || graph_has_state(arena, manifest.graph);
        manifest.mixes_rows = mixes_pictures(arena, method->model->graph, compile->mode);
        PUSH(arena, manifests, manifest);
    }
    writer_add(writer, MANIFEST_FILE, manifest_print(arena, manifests));
}

Standalone standalone_write(Arena *arena, const Methods *methods,
                            const StandaloneOptions *options) {
    standalone_check_name(options->name);
    check_targets(&options->targets);
    toolchain_command_for(arena, options->targets.items[0]); /* fails before any work is done */
    Writer writer = {arena, options, methods, .stored = map_start(arena)};
    build_targets(&writer);
    methods_compare_twins(arena, methods);
    writer_open(&writer);
    plan_prepacking(&writer);
    write_weights(&writer);
    list_files(&writer);
    writer_check_room(&writer);
    for (int i = 0; i < writer.result.variants.count; i++)
        write_variant(&writer, i);
    write_bundle(&writer);
    write_shipped_files(&writer);
    write_makefile(&writer);
    write_manifest(&writer);
    link_libraries(&writer);
    writer_close(&writer);
    return writer.result;
}
