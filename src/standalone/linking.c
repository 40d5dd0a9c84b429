/* From the sources to the libraries: once by the Makefile's rules, written down for the user, and
 * once directly, so that taper needs no make. */
#include "standalone/writer.h"

#include <string.h>
#include <unistd.h>

static const char whole_object[] = "src/whole.o";
static const char libraries[] = "-lm -pthread";

static void add_words(Arena *arena, Words *words, const char *line) {
    char *rest = string_copy(arena, line);
    for (const char *word; (word = strsep(&rest, " "));)
        if (word[0])
            PUSH(arena, *words, word);
}

/* Kernels get the flags that they have in the cache. The rest must run on the oldest processor,
 * to say that it is too old. */
static const char *flags_of(const Writer *writer, const Device *kernels) {
    Text text = text_start(writer->arena);
    if (kernels) {
        Words flags = toolchain_flags(writer->arena, kernels);
        FOR_EACH (flag, flags)
            if (!string_equal(*flag, "-shared") && !string_equal(*flag, "-lm"))
                text_add(&text, "%s ", *flag);
    } else {
        text_add(&text,
                 "%s -O2 -fPIC -std=gnu11 -D_GNU_SOURCE -ffunction-sections -iquote . -iquote src ",
                 writer->options->targets.items[0]->architecture->baseline_flag);
    }
    text_add(&text, "-fvisibility=hidden");
    return text.chars;
}

static const char *shared_flags(const Writer *writer) {
    return string_format(writer->arena, "-Wl,-soname,lib%s.so -Wl,--gc-sections",
                         writer->options->name);
}

void write_makefile(Writer *writer) {
    Arena *arena = writer->arena;
    const char *prefix = writer->options->targets.items[0]->architecture->tool_prefix;
    Text text = text_start(arena);
    text_add(&text, "NAME = %s\n", writer->options->name);
    if (prefix[0])
        text_add(&text, "CC = %sgcc\nAR = %sar\n", prefix, prefix);
    text_add(&text, "OBJCOPY ?= %sobjcopy\nLIBS = %s\nSHARED_FLAGS = %s\nFLAGS = %s\n", prefix,
             libraries, shared_flags(writer), flags_of(writer, NULL));
    FOR_EACH (variant, writer->result.variants)
        text_add(&text, "src/%s/kernels%%.o: FLAGS = %s\n", variant_device(variant)->target,
                 flags_of(writer, variant_device(variant)));
    text_add(&text, "SOURCES = $(wildcard src/*.c src/*/*.c src/*/*/*.c)\n");
    writer_add(writer, "Makefile",
               fill_hole(arena, shipped_text(writer, "library.mk"), "$settings", text.chars));
}

/* No word of `line` has a space: they are flags, and paths of our own choosing. */
static ToolRun *tool_run_of(const Writer *writer, Words tool, const char *line,
                            const char *product) {
    Arena *arena = writer->arena;
    ToolRun *run = NEW(arena, ToolRun);
    FOR_EACH (word, tool)
        PUSH(arena, run->words, *word);
    add_words(arena, &run->words, line);
    run->folder = writer->work;
    run->product = product ? string_format(arena, "%s/%s", writer->work, product) : NULL;
    return run;
}

static void run_one(const Writer *writer, Words tool, const char *line, const char *product) {
    toolchain_run(writer->arena, writer->work, 1, 1, tool_run_of(writer, tool, line, product));
}

void link_libraries(Writer *writer) {
    Arena *arena = writer->arena;
    const Device *device = writer->options->targets.items[0];
    const char *name = writer->options->name;
    Words compiler = toolchain_command_for(arena, device), objects = {0};
    Words copier = toolchain_tool(arena, device, "objcopy");
    Words archiver = toolchain_tool(arena, device, "ar");
    LIST(ToolRun) compilations = {0};
    Text joining = text_start(arena);
    text_add(&joining, "-r -nostdlib -o %s", whole_object);
    FOR_EACH (source, writer->sources) {
        const char *object = string_format(arena, "%s.o", source->path);
        const char *line = string_format(arena, "%s -c %s.c -o %s",
                                         flags_of(writer, source->device), source->path, object);
        PUSH(arena, compilations, *tool_run_of(writer, compiler, line, object));
        PUSH(arena, objects, object);
        text_add(&joining, " %s", object);
    }
    toolchain_run(arena, writer->work, pool_default_threads(), compilations.count,
                  compilations.items);
    run_one(writer, compiler, joining.chars, whole_object);
    FOR_EACH (object, objects)
        unlink(writer_path(writer, *object));
    run_one(writer, copier, string_format(arena, "--localize-hidden %s", whole_object),
            whole_object);
    const char *shared = string_format(arena, "lib%s.so", name);
    run_one(writer, compiler,
            string_format(arena, "-shared -o %s %s %s %s", shared, whole_object,
                          shared_flags(writer), libraries),
            shared);
    run_one(writer, archiver, string_format(arena, "rcs lib%s.a %s", name, whole_object), NULL);
    unlink(writer_path(writer, whole_object));
}
