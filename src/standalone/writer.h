/* What the parts of standalone_write share. */
#ifndef TAPER_STANDALONE_WRITER_H
#define TAPER_STANDALONE_WRITER_H

#include "cache/toolchain.h"
#include "compile/plan.h"
#include "standalone/shipped/bundle.h"
#include "standalone/standalone.h"

typedef struct {
    const char *path;     /* without ".c" */
    const Device *device; /* if it holds kernels */
} SourceFile;

/* One method's build for one target, and where its frozen buffers come from. */
typedef struct {
    const Build *build;
    bool can_prepack;      /* its kernels run on this machine */
    bool *is_ahead;        /* by buffer id: a load does not prepare it, or prepare from it */
    StoredWeight *stored;  /* by buffer id */
    CachedKernel *kernels; /* of which those that prepare are loaded, if it prepacks */
} Part;

static inline bool is_prepacked(const Part *part, const Buffer *buffer) {
    return buffer->kept && !buffer->weight && part->is_ahead[buffer->id];
}

typedef struct {
    Arena *arena;
    const StandaloneOptions *options;
    const Methods *methods;
    Standalone result;
    const char *work;  /* where the folder is put together */
    Arena *work_arena; /* with which that goes away */
    LIST(SourceFile) sources;
    LIST(Part) parts; /* each variant's methods */
    Map stored;       /* how each Weight is stored, by its address */
    const char *weights_path, *stamp;
} Writer;

static inline Part *writer_part(const Writer *writer, int variant, int method) {
    return &writer->parts.items[variant * writer->methods->each.count + method];
}

/* A method's, whose ports are the same for all targets. */
static inline const Graph *writer_graph(const Writer *writer, int method) {
    return writer->result.variants.items[0].items[method]->graph;
}

/* The files of taper's own that every library is built from. The last has a NULL path. */
typedef struct {
    const char *path, *text; /* the path is under src/ */
} ShippedFile;
extern const ShippedFile shipped_files[];

/* folder.c. Paths are relative to the folder. */
void writer_open(Writer *writer);
/* The file's path for now. Its parents are made. */
const char *writer_path(Writer *writer, const char *path);
void writer_add(Writer *writer, const char *path, const char *text);
/* A C file that the library is built from. */
void writer_add_source(Writer *writer, const char *stem, const Device *device, const char *text);
void writer_add_link(Writer *writer, const char *path, const char *target);
/* Rejects a folder in which one of the result's files would replace a stranger's. */
void writer_check_room(const Writer *writer);
/* Moves the result's files into place, in order. */
void writer_close(Writer *writer);

/* prepacking.c */
/* Lists the parts, and chooses their buffers that are prepared ahead. */
void plan_prepacking(Writer *writer);
bool variant_prepacks(const Writer *writer, int variant);
/* For such a variant: routine_prepare of each method. */
const Prepared *prepack_variant(Arena *arena, const Writer *writer, int variant);
/* Once the weights are written: the routine, less the work that has been done ahead. */
const Routine *routine_to_ship(Arena *arena, const Part *part);

/* weights.c */
/* What the weight takes in the file, if it is there. */
int64_t weight_stored_bytes(Writer *writer, const Weight *weight);
void write_weights(Writer *writer);

/* tables.c */
void write_variant(Writer *writer, int index);
void write_bundle(Writer *writer);
/* A C string that holds the text, made safe to print. */
const char *c_string(Arena *arena, const char *text);

/* interface.c */
void write_shipped_files(Writer *writer);
/* The shipped file, with the library's name in place of "model" in its names. */
const char *shipped_text(const Writer *writer, const char *path);
/* Replaces the line that holds `hole`. */
const char *fill_hole(Arena *arena, const char *text, const char *hole, const char *filling);
/* Defines the header's functions that describe the methods, inputs and outputs. */
void print_ports(const Writer *writer, Text *text);

/* linking.c */
void write_makefile(Writer *writer);
void link_libraries(Writer *writer);

#endif
