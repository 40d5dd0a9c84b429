/* Stands in for NVRTC and hiprtc, by giving the source to clang++ after emulation.hpp. */
#include "stand_in/stand_in.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef EMULATED_HIP
#define VENDOR(nvrtc, hiprtc) hiprtc
#else
#define VENDOR(nvrtc, hiprtc) nvrtc
#endif

#define ROWS "device/vendor/compilers.def"
#define TYPE(name, type, nvrtc, hiprtc) typedef type name;
#define CALL(result, name, nvrtc, hiprtc, parameters) \
    static result rtc_##name parameters; \
    EXPORTED result VENDOR(nvrtc, hiprtc) \
    parameters __attribute__((alias("rtc_" #name)));
#include "device/vendor/rows.h"

enum { INVALID_OPTION = 5, COMPILATION_FAILED = 6 };

typedef struct {
    char *data;
    size_t bytes;
} Contents;

typedef struct {
    char *source;
    ImageHead head;
    Contents library, log;
} Compilation;

static const char *rtc_describe(CompilerStatus status) {
    return status == INVALID_OPTION ? "INVALID_OPTION" : "COMPILATION_FAILED";
}

static CompilerStatus rtc_version(int *major, int *minor) {
    *major = VENDOR(13, 9);
    *minor = 0;
    return SUCCESS;
}

static CompilerStatus rtc_create(CompilerProgram *program, const char *source, const char *name,
                                 int header_count, CompilerStrings headers,
                                 CompilerStrings header_names) {
    if (!name || header_count || headers || header_names)
        return INVALID_OPTION;
    Compilation *compilation = *program = must_allocate(sizeof *compilation);
    compilation->source = strdup(source);
    return SUCCESS;
}

static CompilerStatus rtc_destroy(CompilerProgram *program) {
    Compilation *compilation = *program;
    free(compilation->source);
    free(compilation->library.data);
    free(compilation->log.data);
    free(compilation);
    *program = NULL;
    return SUCCESS;
}

/* Removes the file, and frees its path. */
static Contents take_file(char *path) {
    Contents contents = {0};
    FILE *file = fopen(path, "re");
    if (file && fseek(file, 0, SEEK_END) == 0) {
        contents.bytes = (size_t)ftell(file);
        contents.data = must_allocate(contents.bytes);
        rewind(file);
        contents.bytes = fread(contents.data, 1, contents.bytes, file);
    }
    if (file)
        fclose(file);
    unlink(path);
    free(path);
    return contents;
}

static char *write_source(const char *source) {
    static const char opening[] = "#define KERNEL ";
    char *path = temporary_file(source, strlen(source));
    FILE *file = fopen(path, "ae");
    if (!file)
        abort();
    for (const char *at = source; (at = strstr(at, opening));) {
        at += strlen(opening);
        fprintf(file, "\nEMULATED_KERNEL(%.*s)", (int)strcspn(at, "\n"), at);
    }
    fclose(file);
    return path;
}

/* It optimizes as the vendors' compilers do, and what a GPU would fault on traps here too. */
static bool run_clang(const char *target, const char *source, const char *library,
                      const char *log) {
    bool counts = counts_wanted(); /* when each access must stay as it is written */
    char macro[TARGET_BYTES + 8];
    snprintf(macro, sizeof macro, "-D__%s__", target);
    const char *words[] = {"clang",
                           "-x",
                           "c++",
                           "-std=c++17",
                           "-w",
                           "-shared",
                           "-fPIC",
                           counts ? "-O0" : "-O2",
                           counts ? "-DEMULATED_COUNTS" : "-UEMULATED_COUNTS",
                           counts ? "-fsanitize-coverage=func,trace-loads,trace-stores" : "-w",
                           "-fno-sanitize-link-runtime",
                           "-fvisibility=hidden",
                           "-fno-exceptions",
                           "-fno-math-errno",
                           "-ffp-contract=off",
                           "-fsanitize=alignment,array-bounds",
                           "-fsanitize-trap=alignment,array-bounds",
#ifdef __x86_64__
                           "-march=haswell",
#endif
                           VENDOR("-DEMULATED_CUDA", "-DEMULATED_HIP"),
                           strncmp(target, "gfx11", 5) ? "-U__GFX11__" : "-D__GFX11__",
                           strncmp(target, "gfx12", 5) ? "-U__GFX12__" : "-D__GFX12__",
                           macro,
                           "-include",
                           EMULATION_HEADER,
                           source,
                           "-o",
                           library,
                           "-lm",
                           NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log, O_WRONLY, 0);
    pid_t process;
    int status = posix_spawnp(&process, words[0], &actions, NULL, (char *const *)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (status)
        complain(0, "cannot start clang: %s", strerror(status));
    return !status && waitpid(process, &status, 0) == process && !status;
}

static CompilerStatus rtc_compile(CompilerProgram program, int flag_count, CompilerStrings flags) {
    static const char option[] = VENDOR("--gpu-architecture=", "--offload-arch=");
    Compilation *compilation = program;
    ImageHead *head = &compilation->head;
    *head = (ImageHead){.magic = IMAGE_MAGIC};
    const char *refused = getenv("STAND_IN_REFUSES");
    for (int i = 0; i < flag_count; i++) {
        if (refused && strcmp(flags[i], refused) == 0)
            return COMPILATION_FAILED;
        if (strncmp(flags[i], option, strlen(option)) == 0)
            snprintf(head->target, sizeof head->target, "%s", flags[i] + strlen(option));
    }
    if (!head->target[0])
        return INVALID_OPTION;
    stand_in_log("compile %s\n%s\nend of source\n", head->target, compilation->source);
    char *source = write_source(compilation->source);
    char *library = temporary_file("", 0), *log = temporary_file("", 0);
    bool compiled = run_clang(head->target, source, library, log);
    unlink(source);
    free(source);
    compilation->library = take_file(library);
    compilation->log = take_file(log);
    head->bytes = compilation->library.bytes;
    return compiled ? SUCCESS : COMPILATION_FAILED;
}

static CompilerStatus rtc_log_size(CompilerProgram program, size_t *bytes) {
    *bytes = ((const Compilation *)program)->log.bytes;
    return SUCCESS;
}

static CompilerStatus rtc_log(CompilerProgram program, char *log) {
    const Compilation *compilation = program;
    memcpy(log, compilation->log.data, compilation->log.bytes);
    return SUCCESS;
}

static CompilerStatus rtc_binary_size(CompilerProgram program, size_t *bytes) {
    *bytes = sizeof(ImageHead) + ((const Compilation *)program)->library.bytes;
    return SUCCESS;
}

static CompilerStatus rtc_binary(CompilerProgram program, char *binary) {
    const Compilation *compilation = program;
    memcpy(binary, &compilation->head, sizeof(ImageHead));
    memcpy(binary + sizeof(ImageHead), compilation->library.data, compilation->library.bytes);
    return SUCCESS;
}

#ifndef EMULATED_HIP
EXPORTED CompilerStatus nvrtcGetPTXSize(CompilerProgram program, size_t *bytes)
    __attribute__((alias("rtc_binary_size")));
EXPORTED CompilerStatus nvrtcGetPTX(CompilerProgram program, char *binary)
    __attribute__((alias("rtc_binary")));
#endif
