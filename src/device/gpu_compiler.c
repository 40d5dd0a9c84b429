/* Compiles a GPU's source with NVRTC or hiprtc, neither of which needs a GPU or its driver. */
#include "device/driver.h"

#include "base/text.h"
#include "device/vendor_library.h"

#define ROWS "device/vendor/compilers.def"
#define TYPE(name, type, nvrtc, hiprtc) typedef type name;
#include "device/vendor/rows.h"

enum { SHOWN_BYTES = 2000, VERSIONS = 2 };

typedef struct {
    const char *what;
    int newest; /* the major version of the first name; that of the second is one less */
    const char *names[VERSIONS + 2];
    const char *home_variable, *home, *remedy;
} CompilerRow;

static const CompilerRow compilers[DIALECT_COUNT] = {
    [DIALECT_CUDA] = {"NVRTC",
                      13,
                      {"libnvrtc.so.13", "libnvrtc.so.12"},
                      "CUDA_HOME",
                      "/usr/local/cuda",
                      "install the CUDA toolkit, in a version no newer than the driver's, and set "
                      "CUDA_HOME to its folder"},
    [DIALECT_HIP] = {"hiprtc",
                     7,
                     {"libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"},
                     "ROCM_PATH",
                     "/opt/rocm",
                     "install ROCm 6 or later, or set ROCM_PATH to its folder"}};

typedef struct {
    const char *what;
    VendorLibrary library;
#define CALL(result, name, nvrtc, hiprtc, parameters) result(*name) parameters;
#include "device/vendor/rows.h"
    CompilerProgram program;
} Compiler;

static Compiler *open_compiler(Arena *arena, const Device *device) {
    const CompilerRow *row = &compilers[device->gpu->dialect];
    bool driver_is_older = device->driver && device->driver->major_version < row->newest;
    Compiler *compiler = NEW(arena, Compiler);
    compiler->what = row->what;
    compiler->library =
        vendor_library_open(arena, &(LibraryQuery){row->what, row->names + driver_is_older,
                                                   row->home_variable, row->home, row->remedy});
    bool is_nvrtc = device->gpu->dialect == DIALECT_CUDA;
#define CALL(result, name, nvrtc, hiprtc, parameters) \
    VENDOR_BIND(compiler->name, compiler->library, is_nvrtc ? #nvrtc : #hiprtc);
#include "device/vendor/rows.h"
    return compiler;
}

static void check(const Compiler *compiler, CompilerStatus status) {
    if (status)
        fail_with(ERROR_TOOLCHAIN, "%s failed: %s", compiler->what, compiler->describe(status));
}

static void destroy_program(void *argument) {
    Compiler *compiler = argument;
    compiler->destroy(&compiler->program);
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
    if (compilers[device->gpu->dialect].what)
        return NULL;
    if (!device->driver)
        unsupported("only its driver compiles for %s: %s", device->target, device->unavailable);
    return device->driver;
}

Bytes gpu_compile(Arena *arena, const Device *device, const char *source) {
    const Driver *driver = driver_that_compiles(device);
    if (driver)
        return driver->calls->compile(driver, arena, source, device->compiler_flags);
    Arena *scratch = arena_create(arena);
    Compiler *compiler = open_compiler(scratch, device);
    int flag_count = 0;
    while (device->compiler_flags[flag_count])
        flag_count++;
    check(compiler, compiler->create(&compiler->program, source, "kernels.cu", 0, NULL, NULL));
    arena_defer(scratch, destroy_program, compiler);
    CompilerStatus status =
        compiler->compile(compiler->program, flag_count, device->compiler_flags);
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
