#include "program/library.h"

#include "cache/toolchain.h"
#include "compile/loans.h"
#include "graph/signature.h"
#include "program/manifest.h"
#include "pt2/pt2.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The start of model_port. */
typedef struct {
    const char *name, *dtype;
    int element_bytes, ndim;
    const int64_t *shape, *example_shape;
} LibraryPort;

struct Library {
    const Manifest *manifest;
    void *handle, *program;
    const char *(*last_error)(void);
    const LibraryPort *(*input)(int), *(*output)(int);
    int (*program_create)(const char *const *, void **);
    void (*program_free)(void *);
    int (*instance_create)(const void *, void **);
    void (*instance_free)(void *);
    int (*instance_bind)(void *, const int64_t *const *);
    const int64_t *(*instance_output_shape)(const void *, int);
    int (*instance_run)(void *, const void *const *, void *const *);
    int (*instance_reset)(void *);
    /* Only from version 2 on */
    const int64_t *(*instance_result_shape)(const void *, int);
    const LibraryPort *(*method_input)(int, int), *(*method_output)(int, int);
    int (*instance_select)(void *, int);
};

struct LibraryInstance {
    const Library *library;
    void *handle;
    const int64_t **shapes;
    const void **inputs;
    void **outputs;
};

static bool is_library_folder(const char *path) {
    struct stat status;
    int folder = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    bool has_manifest = folder >= 0 && fstatat(folder, MANIFEST_FILE, &status, 0) == 0;
    if (folder >= 0)
        close(folder);
    return has_manifest;
}

static Model *model_of(Arena *arena, const char *path, const Manifest *manifest) {
    Model *model = NEW(arena, Model);
    *model = (Model){string_copy(arena, path), "taper",
                     manifest->graph,          .metadata = manifest->metadata,
                     .manifest = manifest,     .name = manifest->method};
    return model;
}

Model *model_load_any(Arena *arena, const char *path, const char *name) {
    if (!is_library_folder(path))
        return pt2_load(arena, path, name);
    Manifests manifests = manifest_read(arena, path);
    if (manifests.count == 1 && name)
        reject("%s: this folder from 'taper compile' holds one model, so it takes no name", path);
    const char **names = NEW_ARRAY(arena, const char *, manifests.count);
    for (int i = 0; i < manifests.count; i++) {
        names[i] = manifests.items[i].method;
        if (manifests.count == 1 || string_equal(names[i], name ? name : USUAL_MODEL_NAME))
            return model_of(arena, path, &manifests.items[i]);
    }
    Blame blame;
    blame_push(&blame, NULL, path);
    reject_model_name(arena, name, manifests.count, names);
}

Models model_load_all(Arena *arena, const char *path) {
    if (!is_library_folder(path))
        return pt2_load_all(arena, path);
    Manifests manifests = manifest_read(arena, path);
    Models models = {0};
    FOR_EACH (manifest, manifests)
        PUSH(arena, models, model_of(arena, path, manifest));
    return models;
}

bool model_needs_name(Arena *arena, const char *path) {
    return !is_library_folder(path) && pt2_needs_name(arena, path);
}

/* The default device stands for the best of the library's that this machine runs. */
static const ManifestTarget *choose_target(Arena *arena, const Manifest *manifest,
                                           const Device **device) {
    Text names = text_start(arena);
    FOR_EACH (target, manifest->targets) {
        const Device *row = device_of_target(arena, target->name);
        if (row && !row->unavailable && !(*device)->gpu &&
            ((*device)->is_default || row->place == (*device)->place)) {
            *device = row;
            return target;
        }
        text_add(&names, "%s%.100s", names.length ? ", " : "", target->name);
    }
    if ((*device)->is_default)
        unsupported("it was compiled for %s, which this processor cannot run", names.chars);
    unsupported("it was compiled for %s, and not for %s", names.chars, (*device)->target);
}

Build *model_build(Arena *arena, const Model *model, const Graph *graph,
                   const CompileOptions *options) {
    const Manifest *manifest = model->manifest;
    if (!manifest)
        return build_create(arena, graph, options);
    if (options->sizes && graph->symbols.count && !graph->symbols.items[0].is_count)
        reject("it is compiled already, and cannot be specialized to other sizes");
    if (options->autocast && options->autocast != manifest->autocast)
        reject("it is compiled already, and not with autocast to %s",
               autocast_names[options->autocast]);
    if (options->mode && options->mode != manifest->mode)
        reject("it is compiled already, with --mode %s", mode_names[manifest->mode - MODE_EVAL]);
    if ((manifest->mode == MODE_EXPORTED || manifest->draws) && options->seed &&
        options->seed != manifest->seed)
        reject("it is compiled already, with --seed %" PRIu64, manifest->seed);
    if (options->tuning_file || options->avoids_winograd)
        reject("it is compiled already, so its schedules cannot be changed");
    Build *build = NEW(arena, Build);
    *build = (Build){{options->device, options->threads, .autocast = manifest->autocast},
                     .graph = graph,
                     .manifest = manifest};
    const ManifestTarget *target = choose_target(arena, manifest, &build->options.device);
    build->weight_bytes = target->weight_bytes;
    build->arena_bytes = target->arena_bytes;
    return build;
}

Builds model_build_all(Arena *arena, const Methods *methods, const CompileOptions *options) {
    if (!methods->each.items[0].model->manifest)
        return methods_build(arena, methods, options);
    Builds builds = {0};
    FOR_EACH (method, methods->each) {
        CompileOptions own = *options;
        own.sizes = method->sizes;
        PUSH(arena, builds, model_build(arena, method->model, method->graph, &own));
    }
    return builds;
}

static void close_library(void *handle) {
    dlclose(handle);
}

/* dlopen knows a loaded library by its path, and would hand back the old one after the folder was
 * compiled again. So the path spells out the file's number, in steps that lead nowhere. */
static void *open_library(Arena *arena, const Manifest *manifest) {
    const char *file = string_format(arena, "lib%s.so", manifest->name);
    struct stat status;
    if (stat(string_format(arena, "%s/%s", manifest->folder, file), &status) != 0)
        fail_with(ERROR_IO, "cannot open %s: %s", file, strerror(errno));
    Text path = text_start(arena);
    text_add(&path, "%s/", manifest->folder);
    for (uint64_t bits = status.st_ino; bits; bits >>= 1)
        text_add(&path, "%s", bits & 1 ? "./" : "/");
    text_add(&path, "%s", file);
    if (!is_whole_elf(path.chars))
        reject("%s is cut short, or is no library", file);
    void *handle = dlopen(path.chars, RTLD_NOW | RTLD_LOCAL);
    if (!handle) {
        const char *cause = dlerror();
        reject("cannot load %s%s", file,
               string_starts_with(cause, path.chars) ? cause + path.length
                                                     : string_format(arena, ": %s", cause));
    }
    arena_defer(arena, close_library, handle);
    return handle;
}

static void *find_function(Arena *arena, const Library *library, const char *suffix) {
    const char *name = string_format(arena, "%s_%s", library->manifest->name, suffix);
    void *function = dlsym(library->handle, name);
    if (!function)
        reject("its library has no function %s", name);
    return function;
}

static void check_status(const Library *library, int status) {
    static const ErrorKind kinds[] = {ERROR_NONE, ERROR_INVALID, ERROR_UNSUPPORTED, ERROR_IO,
                                      ERROR_MEMORY};
    if (status)
        fail_with(status > 0 && status < COUNT_OF(kinds) ? kinds[status] : ERROR_INTERNAL, "%s",
                  library->last_error());
}

static _Noreturn void reject_mismatch(void) {
    reject("its library does not match its " MANIFEST_FILE "; compile it again");
}

static const LibraryPort *find_port(const Library *library, bool is_input, int index) {
    if (!library->manifest->has_siblings)
        return (is_input ? library->input : library->output)(index);
    return (is_input ? library->method_input : library->method_output)(library->manifest->index,
                                                                       index);
}

static void check_ports(const Library *library, bool are_inputs, const Port *ports, int count) {
    for (int i = 0; i < count; i++) {
        const LibraryPort *port = find_port(library, are_inputs, i);
        if (!port || port->ndim != rank_of(ports[i].node) ||
            !string_equal(port->dtype, dtype_info[dtype_of(ports[i].node)].name))
            reject_mismatch();
    }
    if (find_port(library, are_inputs, count))
        reject_mismatch();
}

static void find_functions(Arena *arena, Library *library) {
    library->handle = open_library(arena, library->manifest);
#define FIND(name) library->name = (__typeof__(library->name))find_function(arena, library, #name)
    FIND(last_error);
    FIND(input);
    FIND(output);
    FIND(program_create);
    FIND(program_free);
    FIND(instance_create);
    FIND(instance_free);
    FIND(instance_bind);
    FIND(instance_output_shape);
    FIND(instance_run);
    FIND(instance_reset);
    if (!library->manifest->has_siblings)
        return;
    FIND(instance_result_shape);
    FIND(method_input);
    FIND(method_output);
    FIND(instance_select);
#undef FIND
}

Library *library_load(Arena *arena, const Build *build, const Library *first) {
    const Graph *graph = build->graph;
    const Manifest *manifest = build->manifest;
    Library *library = NEW(arena, Library);
    *library = first ? *first : (Library){0};
    library->manifest = manifest;
    if (!first)
        find_functions(arena, library);
    check_ports(library, true, graph->inputs.items, graph->inputs.count);
    check_ports(library, false, graph->outputs.items, graph->outputs.count);
    if (first)
        return library;
    const char *options[] = {
        "threads",
        string_format(arena, "%d", build->options.threads),
        "target",
        build->options.device->target,
        manifest->weights ? "weights" : NULL,
        manifest->weights ? string_format(arena, "%s/%s", manifest->folder, manifest->weights) : "",
        NULL};
    check_status(library, library->program_create(options, &library->program));
    arena_defer(arena, library->program_free, library->program);
    return library;
}

LibraryInstance *library_instance_create(Arena *arena, const Library *library,
                                         const LibraryInstance *first) {
    const Graph *graph = library->manifest->graph;
    LibraryInstance *instance = NEW(arena, LibraryInstance);
    *instance = (LibraryInstance){.library = library,
                                  .shapes = NEW_ARRAY(arena, const int64_t *, graph->inputs.count),
                                  .inputs = NEW_ARRAY(arena, const void *, graph->inputs.count),
                                  .outputs = NEW_ARRAY(arena, void *, graph->outputs.count)};
    if (first) {
        instance->handle = first->handle;
        return instance;
    }
    check_status(library, library->instance_create(library->program, &instance->handle));
    arena_defer(arena, library->instance_free, instance->handle);
    return instance;
}

static void select_method(const LibraryInstance *instance) {
    const Library *library = instance->library;
    if (library->manifest->has_siblings)
        check_status(library, library->instance_select(instance->handle, library->manifest->index));
}

void library_bind(LibraryInstance *instance, const Tensor *inputs, const int64_t *sizes) {
    const Library *library = instance->library;
    const Graph *graph = library->manifest->graph;
    for (int i = 0; i < graph->inputs.count; i++)
        instance->shapes[i] = inputs[i].shape;
    select_method(instance);
    check_status(library, library->instance_bind(instance->handle, instance->shapes));
    for (int i = 0; i < graph->outputs.count; i++) { /* the caller sizes them by the manifest */
        Tensor output = type_resolve(&graph->outputs.items[i].node->type, sizes);
        if (memcmp(output.shape, library->instance_output_shape(instance->handle, i),
                   (size_t)output.rank * sizeof *output.shape) != 0)
            reject_mismatch();
    }
}

void library_run(LibraryInstance *instance, const Tensor *inputs, const Tensor *outputs) {
    const Library *library = instance->library;
    for (int i = 0; i < library->manifest->graph->inputs.count; i++)
        instance->inputs[i] = inputs[i].data;
    for (int i = 0; i < library->manifest->graph->outputs.count; i++)
        instance->outputs[i] = outputs[i].data;
    select_method(instance);
    check_status(library,
                 library->instance_run(instance->handle, instance->inputs, instance->outputs));
}

void library_settle(const LibraryInstance *instance, int index, Tensor *output) {
    memcpy(output->shape, instance->library->instance_result_shape(instance->handle, index),
           (size_t)output->rank * sizeof *output->shape);
}

void library_reset(LibraryInstance *instance) {
    check_status(instance->library, instance->library->instance_reset(instance->handle));
}
