/* Runs the system's C compiler: $TAPER_CC, else $CC, else cc, gcc or clang. No shell is used. */
#ifndef TAPER_CACHE_TOOLCHAIN_H
#define TAPER_CACHE_TOOLCHAIN_H

#include "base/environment.h"
#include "device/device.h"

typedef LIST(const char *) Words;

/* One C file and the shared library to make of it. Both paths are absolute. */
typedef struct {
    const char *source, *library;
} Compilation;

/* The compiler's path, and any words that follow it in its variable. Fails if there is none. */
Words toolchain_command(Arena *arena);

/* The same for a CPU target: for another kind of processor, $TAPER_CC or else the cross GCC. */
Words toolchain_command_for(Arena *arena, const Device *device);
/* One of binutils, such as "ar", for that target. */
Words toolchain_tool(Arena *arena, const Device *device, const char *name);

/* Every flag that the device's code is compiled with. Needs no compiler. */
Words toolchain_flags(Arena *arena, const Device *device);

/* Runs up to `jobs` compilers at once, with their temporary files in `folder`. After a failure,
 * freeing `arena` waits for those that are still running. */
void toolchain_compile(Arena *arena, const Device *device, const char *folder, int jobs, int count,
                       const Compilation *compilations);

typedef struct {
    Words words;         /* the first is a path */
    const char *folder;  /* to run in, or NULL */
    const char *product; /* the absolute path of an ELF file that it must make, or NULL */
} ToolRun;

/* The same for any runs of the compiler or its tools. */
void toolchain_run(Arena *arena, const char *folder, int jobs, int count, const ToolRun *runs);

/* Whether it is an ELF file that has not been cut short. */
bool is_whole_elf(const char *path);

#endif
