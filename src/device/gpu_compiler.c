/* Compiles a GPU's source with NVRTC or hiprtc, neither of which needs a GPU or its driver. */
#include "device/driver.h"

#include "base/text.h"
#include "device/vendor_library.h"

#define ROWS "device/vendor/compilers.def"
#define TYPE(name, type, nvrtc, hiprtc) typedef type name;
#include "device/vendor/rows.h"

enum { SHOWN_BYTES = 2000 };

typedef struct {
    const char *what;
    VendorLibrary library;
#define CALL(result, name, nvrtc, hiprtc, parameters) result(*name) parameters;
#include "device/vendor/rows.h"
    CompilerProgram program;
} Compiler;

static void check(const Compiler *compiler, CompilerStatus status) {
    if (status)
        fail_with(ERROR_TOOLCHAIN, "%s failed: %s", compiler->what, compiler->describe(status));
}

/* NVRTC opens its second library by bare name, which finds nothing outside the loader's path. */
static void open_builtins(Arena *arena, const Compiler *compiler) {
    int major = 0, minor = 0;
    check(compiler, compiler->version(&major, &minor));
    vendor_library_open_beside(arena, compiler->library,
                               string_format(arena, "libnvrtc-builtins.so.%d.%d", major, minor));
}

static Compiler *open_compiler(Arena *arena, const Device *device) {
    const RuntimeCompiler *row = device->gpu->platform->compiler;
    bool driver_is_older = device->driver && device->driver->major_version < row->newest;
    Compiler *compiler = NEW(arena, Compiler);
    compiler->what = row->what;
    compiler->library =
        vendor_library_open(arena, &(LibraryQuery){row->what, row->names + driver_is_older,
                                                   row->home_variable, row->home, row->remedy});
#define CALL(result, name, nvrtc, hiprtc, parameters) \
    VENDOR_BIND(compiler->name, compiler->library, row->is_nvrtc ? #nvrtc : #hiprtc);
#include "device/vendor/rows.h"
    if (row->is_nvrtc)
        open_builtins(arena, compiler);
    if (device->gpu->is_virtual) {
        VENDOR_BIND(compiler->binary_size, compiler->library, "nvrtcGetPTXSize");
        VENDOR_BIND(compiler->binary, compiler->library, "nvrtcGetPTX");
    }
    return compiler;
}

static void destroy_program(void *argument) {
    Compiler *compiler = argument;
    if (compiler->program)
        compiler->destroy(&compiler->program);
    compiler->program = NULL;
}

static const char *log_of(Arena *arena, const Compiler *compiler) {
    size_t bytes = 0;
    check(compiler, compiler->log_size(compiler->program, &bytes));
    char *log = arena_alloc(arena, bytes + 1, 1);
    if (bytes)
        check(compiler, compiler->log(compiler->program, log));
    return log;
}

static const Driver *driver_that_compiles(const Device *device) {
    if (device->gpu->platform->compiler)
        return NULL;
    if (!device->driver)
        unsupported("only its driver compiles for %s: %s", device->target, device->unavailable);
    return device->driver;
}

/* The program replaces the compiler's last one. `extra` may be NULL. */
static CompilerStatus compile(Arena *arena, Compiler *compiler, const char *source,
                              const char *const *flags, const char *extra) {
    LIST(const char *) all = {0};
    for (; *flags; flags++)
        PUSH(arena, all, *flags);
    if (extra)
        PUSH(arena, all, extra);
    destroy_program(compiler);
    check(compiler, compiler->create(&compiler->program, source, "kernels.cu", 0, NULL, NULL));
    return compiler->compile(compiler->program, all.count, all.items);
}

/* hiprtc crashes on an architecture that it does not know, and does not tell its version. One that
 * came with a runtime that has found the GPU knows it. */
static void require_known_target(Arena *arena, Compiler *compiler, const Device *device) {
    int oldest = device->gpu->oldest_clang;
    if (!oldest || device->driver)
        return;
    const char *probe = string_format(arena, "#if __clang_major__ < %d\n#error\n#endif\n", oldest);
    if (compile(arena, compiler, probe, (const char *const[]){NULL}, "--offload-arch=gfx90a"))
        unsupported("%s (%s) is too old for %s, which needs one with Clang %d or later",
                    compiler->what, compiler->library.name, device->target, oldest);
}

Bytes gpu_compile(Arena *arena, const Device *device, const char *source) {
    const Driver *driver = driver_that_compiles(device);
    if (driver)
        return driver->calls->compile(driver, arena, source, device->compiler_flags);
    Arena *scratch = arena_create(arena);
    Compiler *compiler = open_compiler(scratch, device);
    arena_defer(scratch, destroy_program, compiler);
    require_known_target(scratch, compiler, device);
    const char *shortcut = device->gpu->platform->compiler->shortcut;
    CompilerStatus status = compile(scratch, compiler, source, device->compiler_flags, shortcut);
    if (status && shortcut)
        status = compile(scratch, compiler, source, device->compiler_flags, NULL);
    if (status)
        fail_with(ERROR_TOOLCHAIN, "%s (%s) cannot compile for %s: %s\n%.*s", compiler->what,
                  compiler->library.name, device->target, compiler->describe(status), SHOWN_BYTES,
                  log_of(scratch, compiler));
    Bytes binary = {0};
    check(compiler, compiler->binary_size(compiler->program, &binary.size));
    binary.data = arena_alloc(arena, binary.size + 1, 1);
    check(compiler, compiler->binary(compiler->program, binary.data));
    arena_free(scratch);
    return binary;
}

const char *gpu_compiler_name(Arena *arena, const Device *device) {
    return driver_that_compiles(device) ? "the driver's own"
                                        : open_compiler(arena, device)->library.name;
}
